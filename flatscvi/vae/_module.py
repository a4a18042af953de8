"""The flat VAE on tensors."""

import math
from typing import Any

import numpy as np
import torch
from scvi import REGISTRY_KEYS
from scvi.module import VAE
from torch import Tensor, nn

from flatscvi.geometry import pullback_metric
from flatscvi.likelihoods import LIKELIHOODS, Likelihood, SparseBatch
from flatscvi.vae._decoder import Decoder

BATCH, LABELS = REGISTRY_KEYS.BATCH_KEY, REGISTRY_KEYS.LABELS_KEY
CATEGORICAL, CONTINUOUS = REGISTRY_KEYS.CAT_COVS_KEY, REGISTRY_KEYS.CONT_COVS_KEY
USUAL = "usual"  # among a mini-batch's covariates: the mean of the decoder's at each cell's time

THINNED_SHARE = 0.5  # of the cells, which the encoder sees at a lower depth in training
LEAST_KEPT = 0.05  # of their molecules

Covariates = dict[str, Tensor]


class FlatVAE(VAE):
    """scVI's VAE with a smooth decoder, a pullback metric, and flat coordinates z = s · u.

    scvi-tools' marginal likelihood and importance weights assume the prior N(0, I), so ``inference`` and
    ``generative`` work in u. The methods that this class adds take z.
    """

    def __init__(
        self,
        n_input: int,
        n_continuous_cov: int,
        n_cats_per_cov: list[int],
        deeply_inject_covariates: bool,
        flatness_weight: float,
        flatness: str,
        knows_time: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            n_input,
            n_continuous_cov=n_continuous_cov,
            n_cats_per_cov=n_cats_per_cov,
            deeply_inject_covariates=deeply_inject_covariates,
            **kwargs,
        )
        self.flatness_weight, self.flatness = flatness_weight, flatness
        self.likelihood_type: Any = LIKELIHOODS[self.gene_likelihood]
        d, n_hidden, n_layers = kwargs["n_latent"], kwargs["n_hidden"], kwargs["n_layers"]
        del self.l_encoder  # library sizes are observed
        self.scales_counts = True  # whether the encoder sees them at the reference library size
        self.decoder = Decoder(
            d + n_continuous_cov,
            n_input,
            [self.n_batch, *n_cats_per_cov],
            n_layers=n_layers,
            n_hidden=n_hidden,
            inject_covariates=deeply_inject_covariates,
            has_offsets=knows_time,
        )
        # Parameters that no loss reaches must not ask for gradients, or distributed training fails.
        nn.init.ones_(self.px_r).requires_grad_(self.likelihood_type.has_dispersion)
        self.log_alpha = nn.Parameter(torch.zeros(()), requires_grad=flatness_weight > 0)
        self.log_scale = nn.Parameter(torch.zeros(d), requires_grad=flatness_weight > 0 and flatness == "relative")

        self.register_buffer("library_size", torch.zeros(()))  # the reference; 0 until the data has been seen
        self.register_buffer("is_warm", torch.tensor(False))
        self.register_buffer("mean_metric", torch.eye(d))
        self.register_buffer("posterior_variance", torch.ones(d))  # in z, the mean over training cells
        self.register_buffer("covariate_mean", torch.zeros(n_continuous_cov))
        self.register_buffer("covariate_spread", torch.ones(n_continuous_cov))
        self.register_buffer("modal_categories", torch.zeros(2 + len(n_cats_per_cov), dtype=torch.int64))

    @property
    def scale(self) -> Tensor:
        """The per-axis scale s, of geometric mean 1."""
        return (self.log_scale - self.log_scale.mean()).exp()

    @property
    def is_frozen(self) -> bool:
        """Whether this is a reference whose weights query mapping has frozen."""
        return not self.decoder.output.weight.requires_grad

    @torch.no_grad()
    def initialise(self, batch: SparseBatch, covariates: Covariates) -> None:
        """Set the references and starting values, from a sample of the training cells and all their covariates."""
        self.library_size.copy_(batch.library_size.quantile(0.5))
        shares = batch.counts / batch.library_size[batch.cells, 0]
        totals = torch.zeros_like(self.decoder.output.bias).index_add_(0, batch.genes, shares)
        log_means = (totals + 0.1 / self.library_size).log()
        self.decoder.output.bias.copy_(log_means - log_means.mean())
        categories = torch.cat([covariates[key] for key in (BATCH, LABELS, CATEGORICAL) if key in covariates], dim=1)
        self.modal_categories.copy_(torch.stack([column.bincount().argmax() for column in categories.T]))
        if CONTINUOUS in covariates:
            spread, mean = torch.std_mean(covariates[CONTINUOUS], dim=0)
            self.covariate_mean.copy_(mean)
            self.covariate_spread.copy_(torch.where(spread > 0, spread, 1))
        self.match_alpha(torch.randn(64, self.n_latent, device=self.device), self.reference_covariates(64))

    @torch.no_grad()
    def match_alpha(self, z: Tensor, covariates: Covariates, n_points: int = 64) -> None:
        """Set α to the mean eigenvalue of the metric at the first of some points."""
        metric = self.metric(z[:n_points], {key: values[:n_points] for key, values in covariates.items()})
        self.log_alpha.copy_(metric.diagonal(dim1=1, dim2=2).mean().log())

    def reference_covariates(self, n_cells: int) -> Covariates:
        """Return the context of a bare z: the largest batch, modal categories and mean continuous covariates."""
        modal = self.modal_categories.expand(n_cells, -1)
        columns = {BATCH: modal[:, :1], LABELS: modal[:, 1:2], CATEGORICAL: modal[:, 2:]}
        columns[CONTINUOUS] = self.covariate_mean.expand(n_cells, -1)
        return {key: values for key, values in columns.items() if values.shape[1]}

    def _standardised(self, continuous: Tensor | None) -> Tensor | None:
        return None if continuous is None else (continuous - self.covariate_mean) / self.covariate_spread

    def with_covariates(self, values: Tensor, covariates: Covariates) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return a network's input, and its categories."""
        if CONTINUOUS in covariates:
            values = torch.cat([values, self._standardised(covariates[CONTINUOUS])], dim=-1)  # type: ignore[list-item]
        others = covariates[CATEGORICAL].split(1, dim=1) if CATEGORICAL in covariates else ()
        return values, (covariates[BATCH], *others)

    def covariate_inputs(self, covariates: Covariates) -> Tensor:
        """Return the covariates as the decoder's first layer sees them, cells × columns."""
        continuous, categories = self.with_covariates(self.px_r.new_empty(len(covariates[BATCH]), 0), covariates)
        return torch.cat([continuous, *self.decoder.one_hot(categories)], dim=1)

    def _to_reference(self, counts: Tensor) -> Tensor:
        """Return the factor by which the encoder scales each cell, so that a shallow one doesn't look different."""
        totals = counts.sum(dim=1, keepdim=True)
        return self.library_size / totals.clamp_min(1e-3) if self.scales_counts else torch.ones_like(totals)

    def _regular_inference(
        self, x: Tensor, batch_index: Tensor, cont_covs: Tensor | None = None, **kwargs: Any
    ) -> dict:
        x = x.to(self.px_r.dtype)
        factor = self._to_reference(x)
        outputs = super()._regular_inference(x * factor, batch_index, self._standardised(cont_covs), **kwargs)
        return outputs | {"library": x.sum(dim=1, keepdim=True).log().expand_as(outputs["library"])}

    def _cached_inference(self, qzm: Tensor, qzv: Tensor, **kwargs: Any) -> dict:
        return super()._cached_inference(qzm / self.scale, qzv / self.scale.square(), **kwargs)  # stored as z

    def generative(
        self,
        z: Tensor,
        library: Tensor,
        batch_index: Tensor,
        cont_covs: Tensor | None = None,
        transform_batch: Tensor | None = None,
        **kwargs: Any,
    ) -> dict:
        """Run scVI's generative model. Its ``z`` is our u."""
        continuous = self._standardised(None if cont_covs is None else cont_covs.to(self.device))
        outputs = super().generative(z, library, batch_index, continuous, transform_batch=transform_batch, **kwargs)
        return outputs | {"px": self.likelihood_type.for_scvi(outputs["px"])}

    def likelihood(self, covariates: Covariates) -> Likelihood:
        """Return the likelihood of cells with these covariates."""
        if not self.likelihood_type.has_dispersion:
            return self.likelihood_type()
        if self.dispersion == "gene":
            return self.likelihood_type(self.px_r)
        category = covariates[BATCH if self.dispersion == "gene-batch" else LABELS][:, 0]
        return self.likelihood_type(self.px_r.T[category])

    def draw(self, z: Tensor, covariates: Covariates, mean: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw counts around their means."""
        return self.likelihood(covariates).sample(mean, rng)

    def proportions(self, z: Tensor, covariates: Covariates) -> Tensor:
        """Return softmax ρ(z), cells × genes."""
        return self.decoder.logits(*self.with_covariates(z / self.scale, covariates)).softmax(dim=-1)

    def push(self, z: Tensor, covariates: Covariates, tangents: Tensor) -> tuple[Tensor, Tensor]:
        """Return ρ(z), and its derivatives along tangents in z."""
        scale = self.scale
        return self.decoder.push(*self.with_covariates(z / scale, covariates), tangents / scale)

    def mean_velocity(self, z: Tensor, covariates: Covariates, velocity: Tensor) -> Tensor:
        """Return dμ/dt, cells × genes, of points that move at ``velocity``, at the reference library size."""
        logits, derivatives = self.push(z, covariates, velocity[:, None])
        proportions, change = logits.softmax(dim=-1), derivatives[:, 0]
        return self.library_size * proportions * (change - (proportions * change).sum(dim=-1, keepdim=True))

    def isometry(self, z: Tensor, covariates: Covariates) -> Tensor:
        """Return points as φ(μ), cells × genes, where the metric's lengths are Euclidean."""
        return self.likelihood(covariates).isometry(self.library_size * self.proportions(z, covariates))

    def metric(self, z: Tensor, covariates: Covariates) -> Tensor:
        """Return the pullback metric (Eq. 16), cells × d × d, at the reference library size."""
        return self._metric_at(z / self.scale, covariates, self.library_size)

    def _metric_at(self, u: Tensor, covariates: Covariates, library_size: Tensor) -> Tensor:
        with torch.autocast(u.device.type, enabled=False):
            axes = self.scale.reciprocal().diag()
            logits, jacobian = self.decoder.push(*self.with_covariates(u, covariates), axes, covariates.get(USUAL))
            return pullback_metric(logits, jacobian, library_size, self.likelihood(covariates).fisher_weights)

    def _posterior(self, counts: Tensor, covariates: Covariates) -> tuple[Tensor, Tensor]:
        logged = (counts * self._to_reference(counts)).log1p_()
        inputs, categories = self.with_covariates(logged, covariates) if self.encode_covariates else (logged, ())
        encoder, dtype = self.z_encoder, logged.dtype
        hidden = encoder.encoder(inputs, *categories)
        return encoder.mean_encoder(hidden).to(dtype), encoder.var_encoder(hidden).to(dtype).exp() + encoder.var_eps

    def encode(self, counts: Tensor, covariates: Covariates) -> Tensor:
        """Return posterior means in z."""
        return self._posterior(counts, covariates)[0] * self.scale

    def _resequenced(self, batch: SparseBatch) -> Tensor:
        """Return the counts, with some cells thinned as if they had been sequenced less deeply in another's batch.

        The encoder sees these and must still explain all the counts, so it learns that neither is part of a state.
        """
        draw = torch.rand_like(batch.library_size[:, 0])
        log_kept = math.log(LEAST_KEPT) * (1 - draw / THINNED_SHARE).clamp_min(0)
        if not self.decoder.offsets:
            return torch.binomial(batch.counts, log_kept.exp()[batch.cells])
        own = self.decoder.offset(0.0, self.with_covariates(batch.library_size, batch.covariates)[1])
        log_kept = (log_kept[:, None] + own.roll(1, 0) - own).clamp_max(0) * (draw < THINNED_SHARE)[:, None]
        return torch.binomial(batch.counts, log_kept[batch.cells, batch.genes].exp())

    def sparse_elbo(self, batch: SparseBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean reconstruction loss, the mean KL divergence and a posterior sample of u.

        These are the terms of ``loss``, computed from the non-zero counts.
        """
        seen = self._resequenced(batch) if self.training else batch.counts
        mean, variance = self._posterior(batch.dense(seen, self.px_r.shape[0]), batch.covariates)
        u = mean + variance.sqrt() * torch.randn_like(mean)
        logits = self.decoder.logits(*self.with_covariates(u, batch.covariates), batch.covariates.get(USUAL))
        with torch.autocast(u.device.type, enabled=False):
            reconstruction = self.likelihood(batch.covariates).negative_log_prob(logits.to(u.dtype), batch)
        return reconstruction / len(u), (mean.square() + variance - variance.log() - 1).sum() / (2 * len(u)), u

    def flatness_penalty(self, u: Tensor, batch: SparseBatch, n_points: int) -> Tensor:
        """Return the penalty, before λ, at ``n_points`` places among the cells of a shuffled mini-batch."""
        n = min(n_points, len(u))
        covariates = {key: values[:n] for key, values in batch.covariates.items()}
        alpha, identity = self.log_alpha.exp(), torch.eye(self.n_latent, device=u.device)
        if self.flatness == "absolute":
            return (self._metric_at(u[:n], covariates, batch.library_size[:n]) - alpha * identity).square().sum() / n
        # Paths run between cells, so that is where the space must be flat.
        between = torch.lerp(u[:n], u.flip(0)[:n], torch.rand(n, 1, dtype=u.dtype, device=u.device))
        return (self._metric_at(between, covariates, self.library_size) / alpha - identity).square().sum() / n
