"""Optimisation of the flat VAE."""

from typing import Any

import numpy as np
from torch import Tensor

from flatscvi._checks import whole
from flatscvi.likelihoods import Batch
from flatscvi.training import BATCH_SIZES, CellLoader, CellPlan
from flatscvi.vae._module import USUAL, FlatVAE

WARMUP_SHARE = 0.6  # a short warm-up discards the small differences between time points before they are learned
MAX_LOG_THETA = 9.0  # float32 can't evaluate the negative binomial far beyond, and it is Poisson by then
VALIDATION_POINTS = 32
RATES, METRIC_POINTS = (3e-3, 8e-3), (4, 8)  # for the default batch sizes
STRATUM = "stratum"


class FlatTrainingPlan(CellPlan):
    """Minimises −ELBO + λ · penalty (Eq. 18), and learns α with it.

    Parameters
    ----------
    module, cells
        What to train, and on which cells.
    lr
        Peak learning rate: by default 0.003 for batches of 128 cells, rising to 0.008 for 256. The dispersions, α
        and the axis scales learn ten times as fast.
    n_metric_points
        Points at which the metric is taken in each step: by default 4 for batches of 128 cells, rising to 8 for 256.
    **kwargs
        ``cuda_graphs``, and arguments of :class:`scvi.train.TrainingPlan`. Unless they set the KL warm-up, it takes the
        first 60% of the steps, and none if the module has been through one.
    """

    max_gradient_norm = 500.0
    rounds_products = True

    def __init__(
        self,
        module: FlatVAE,
        cells: CellLoader,
        *,
        lr: float | None = None,
        n_metric_points: int | None = None,
        **kwargs: Any,
    ) -> None:
        lr = float(np.interp(cells.batch_size, BATCH_SIZES, RATES)) if lr is None else lr
        # No decay by default: it blurs predictions, and would move the weights that query mapping has frozen.
        super().__init__(module, cells, lr=lr, **{"n_epochs_kl_warmup": None, "weight_decay": 0.0} | kwargs)
        if n_metric_points is None:
            n_metric_points = round(float(np.interp(cells.batch_size, BATCH_SIZES, METRIC_POINTS)))
        self.n_metric_points = whole("n_metric_points", n_metric_points)
        self._was_warm = bool(module.is_warm)
        self.register_buffer("usual", None, persistent=False)

    def compare_within(self, stratum: np.ndarray, usual: Tensor) -> None:
        """Learn the covariates' effects only from how a cell's differ from the ``usual`` ones of its stratum."""
        self.cells.annotate(STRATUM, stratum)
        self.usual = usual

    def parameter_groups(self, parameters: list[Tensor]) -> list[dict]:
        """Give the parameters that are logarithms, and have far to go, a higher learning rate."""
        fast = {id(p) for p in (self.module.log_alpha, self.module.log_scale, self.module.px_r)}
        groups = super().parameter_groups([p for p in parameters if id(p) not in fast])
        return [*groups, {"params": [p for p in parameters if id(p) in fast], "lr": 10 * self.lr, "weight_decay": 0.0}]

    def on_fit_start(self) -> None:
        """Fit the warm-up to the length of the run."""
        super().on_fit_start()
        if self.n_epochs_kl_warmup is not None:
            self.n_steps_kl_warmup = self.n_epochs_kl_warmup * self.steps_per_epoch(self.trainer.world_size)
        elif self.n_steps_kl_warmup is None:  # type: ignore[has-type]
            self.n_steps_kl_warmup = 0 if self._was_warm else int(WARMUP_SHARE * self.total_steps)

    @property
    def is_warm(self) -> bool:
        """Whether the KL term has its full weight."""
        return self.global_step >= self.n_steps_kl_warmup

    @property
    def _kl_weight(self) -> float:
        done = 1.0 if self.is_warm else self.global_step / self.n_steps_kl_warmup
        return self.min_kl_weight + done * (self.max_kl_weight - self.min_kl_weight)

    def terms(self, batch: Batch) -> dict[str, Tensor]:
        """Return −ELBO, its two parts, and the penalty before λ."""
        module = self.module
        module.px_r.data.clamp_(-MAX_LOG_THETA, MAX_LOG_THETA)
        if STRATUM in (covariates := batch[0].covariates):
            covariates = covariates | {USUAL: self.usual[covariates[STRATUM]]}
            batch = tuple(part._replace(covariates=covariates) for part in batch)
        reconstruction, kl, u = module.sparse_elbo(batch)
        terms = {"elbo": (reconstruction + kl).detach(), "reconstruction_loss": reconstruction, "kl_local": kl}
        if module.flatness_weight > 0:
            n_points = self.n_metric_points if self.training else VALIDATION_POINTS
            terms["flatness_penalty"] = module.flatness_penalty(u, batch, n_points)
        return terms

    def total(self, terms: dict[str, Tensor]) -> Tensor:
        """Return Eq. 18."""
        kl_weight = self._kl_weight if self.training else self.max_kl_weight
        loss = terms["reconstruction_loss"].add(terms["kl_local"], alpha=kl_weight)
        return loss.add(terms.get("flatness_penalty", 0.0), alpha=self.module.flatness_weight)

    def epoch_scalars(self) -> dict[str, float]:
        """Return the KL weight and α, and note in the module whether the warm-up is over."""
        self.module.is_warm.fill_(self.is_warm or self._was_warm)
        alpha = {"alpha": self.module.log_alpha.exp().item()} if self.module.flatness_weight > 0 else {}
        return {"kl_weight": self._kl_weight} | alpha
