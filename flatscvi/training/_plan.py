"""The training loop that all models share: schedule, history, stopping, best weights and resumption."""

import gc
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import scvi
import torch
from lightning.pytorch.callbacks import ProgressBar
from scvi.train import TrainingPlan
from torch import Tensor

from flatscvi.likelihoods import Batch
from flatscvi.training._average import WeightAverage
from flatscvi.training._loader import CellLoader
from flatscvi.training._replay import Replay


def fixed_seed() -> int:
    """Return the seed of choices that every process, and a resumed run, must make alike."""
    return scvi.settings.seed or 0


def _finite(weights: dict[str, Tensor]) -> bool:
    return all(value.isfinite().all() for value in weights.values())


@dataclass
class _Sized:
    make: Callable[[], Iterator]
    length: int

    def __iter__(self) -> Iterator:
        yield from self.make()  # a generator, so that `make` sees the epoch in which it is first read

    def __len__(self) -> int:
        return self.length


class Plan(TrainingPlan):
    """A training plan with a decaying learning rate, which logs once an epoch and never loses its good weights.

    A subclass gives ``steps_per_epoch``, ``batches`` and ``terms``. With a ``validation`` loader, the plan scores it
    after each epoch, and ends on the best averaged weights since the warm-up.
    """

    betas = (0.9, 0.999)
    max_gradient_norm = math.inf
    rounds_products = False  # whether it learns as well from matrix products of numbers rounded to bfloat16
    replayable = True  # whether `terms` can be recorded as a CUDA graph

    def __init__(
        self,
        module: torch.nn.Module,
        *,
        cuda_graphs: bool = False,
        compile: bool = False,
        compile_kwargs: dict | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(module, **{"optimizer": "Custom", "optimizer_creator": self._adamw, "eps": 1e-8} | kwargs)
        self.validation: Any = None
        self.monitor = "validation_loss"
        self.patience: float = math.inf  # in epochs
        self.min_delta = 0.0
        self.keep_best = False
        self.records_rate, self._cuda_graphs = False, cuda_graphs
        self._compile: Any = (
            ({"dynamic": True} | (compile_kwargs or {})) if compile else None
        )  # a sparse batch's size varies
        self.signature: Callable[[], str] = str  # of the data and settings, so that another run's checkpoint is refused
        # Everything that a checkpoint, or a spawned process, must hand on besides the weights.
        self.progress: dict[str, Any] = {"seed": int(torch.randint(2**31, ())), "history": {}, "diverged": False}
        self.progress |= {"best": math.inf, "best_epoch": -1, "weights": self._weights()}
        self._steps: list[Tensor] = []  # the loss and its terms, at each step of this epoch

    def steps_per_epoch(self, world_size: int) -> int:
        """Return the number of steps that each process takes in an epoch."""
        raise NotImplementedError

    def batches(self, rng: np.random.Generator) -> Iterator:
        """Yield this process's mini-batches for one epoch, on the device."""
        raise NotImplementedError

    def terms(self, batch: Any) -> dict[str, Tensor]:
        """Return the terms of the loss, which the history keeps."""
        raise NotImplementedError

    def total(self, terms: dict[str, Tensor]) -> Tensor:
        """Return the loss."""
        return torch.stack(list(terms.values())).sum()

    def parameter_groups(self, parameters: list[Tensor]) -> list[dict]:
        """Group the parameters for the optimiser. Only weight matrices decay."""
        return [
            {"params": [p for p in parameters if p.ndim > 1]},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]

    def epoch_scalars(self) -> dict[str, float]:
        """Return what else the history should hold for the epoch that has just ended."""
        return {}

    @property
    def is_warm(self) -> bool:
        """Whether the loss has reached its final form, so that epochs can be compared."""
        return True

    @property
    def total_steps(self) -> int:
        """The length of the schedule."""
        steps = self.trainer.max_epochs * self.steps_per_epoch(self.trainer.world_size)
        return min(steps, self.trainer.max_steps) if self.trainer.max_steps > 0 else steps

    def _adamw(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        groups = self.parameter_groups(list(parameters))
        # Lightning leaves a fused optimiser's gradients scaled, so it cannot clip them, and nor could we.
        fused = not (self.trainer.gradient_clip_val or self.trainer.precision == "16-mixed")
        return torch.optim.AdamW(groups, self.lr, self.betas, self.eps, self.weight_decay, fused=fused)

    def configure_optimizers(self) -> dict:
        """Let the learning rate rise briefly and then fall along a cosine."""
        config, total = super().configure_optimizers(), self.total_steps

        def factor(step: int) -> float:
            return min(1, (step + 1) / (0.02 * total)) * (0.51 + 0.49 * math.cos(math.pi * min(1, step / total)))

        if "lr_scheduler" not in config:
            scheduler = torch.optim.lr_scheduler.LambdaLR(config["optimizer"], factor)
            config["lr_scheduler"] = {"scheduler": scheduler, "interval": "step"}
        return config

    def train_dataloader(self) -> _Sized:
        """Serve epochs that depend only on the seed and their number, so that a resumed run continues exactly."""

        def epoch() -> Iterator:
            rng = np.random.default_rng([self.progress["seed"], self.current_epoch])
            torch.manual_seed(int(rng.integers(2**31)) + self.global_rank)
            return self.batches(rng)

        return _Sized(epoch, self.steps_per_epoch(self.trainer.world_size))

    def val_dataloader(self) -> list:
        """Leave Lightning's validation loop empty: ``on_train_epoch_end`` validates, at a fraction of its cost."""
        return []

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Return the batch, which was made on the device."""
        return batch

    def on_fit_start(self) -> None:
        """Leave evaluation mode, which an earlier ``train()`` or ``load()`` set, and agree on one seed."""
        self.train()
        self.progress["seed"] = self.trainer.strategy.broadcast(self.progress["seed"])

    def on_train_start(self) -> None:
        """Start the running average, and stop at once if the checkpoint is of a run that had stopped."""
        # A fused optimiser takes its moments to be laid out as their weights are, which a checkpoint's need not be.
        for weight, state in self.trainer.optimizers[0].state.items():
            state |= {key: torch.empty_like(weight).copy_(old) for key, old in state.items() if np.ndim(old) == 2}
        self._average = WeightAverage(self.module, self.total_steps, self.progress.get("average"))
        self.progress["average"] = self._average.values
        self._training_terms: Any = self.terms if self._compile is None else torch.compile(self.terms, **self._compile)
        if self._cuda_graphs:
            # A replay writes its gradients over the last ones; DDP and compilation need to see each operation; and
            # autocast would reach into the recorded backward pass, where the metric needs float32.
            alone = self.trainer.world_size == self.trainer.accumulate_grad_batches == 1 and self._compile is None
            if not (self.replayable and alone and self.device.type == "cuda" and self.trainer.precision == "32-true"):
                raise ValueError(
                    "`cuda_graphs` is for FlatSCVI and the flow, on one GPU in float32, without `compile` or "
                    "`accumulate_grad_batches`."
                )
            self._training_terms = Replay(self.module, self.terms)
        self.trainer.should_stop = self._out_of_patience(self.current_epoch - 1)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """Take one step. Its losses stay on the device until the epoch ends."""
        return self._record(self._training_terms(batch))

    def _record(self, terms: dict[str, Tensor]) -> Tensor:
        loss = self.total(terms)
        with torch.no_grad():
            self._steps.append(torch.stack([loss, *terms.values()]))
        self._names = list(terms)
        return loss

    def _take_means(self, part: str) -> dict[str, float]:
        means, self._steps = self.trainer.strategy.reduce(torch.stack(self._steps).float().mean(dim=0)), []
        return dict(zip([f"{part}_loss", *(f"{name}_{part}" for name in self._names)], means.tolist(), strict=True))

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Clip the gradient."""
        if self.max_gradient_norm < math.inf:
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None], foreach=True)
            if norm.is_cuda or norm > self.max_gradient_norm:  # it seldom is, but a GPU would wait for the answer
                torch.nn.utils.clip_grads_with_norm_(parameters, self.max_gradient_norm, norm, foreach=True)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        """Update the running average of the weights."""
        if self.keep_best:
            self._average.update(self.global_step)

    def _validate(self) -> dict[str, float]:
        # The same noise at every epoch, so that scores differ only because the weights do.
        with torch.no_grad(), torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(0)
            self.eval()
            for batch in self.validation.batches(np.random.default_rng(0), self.device):
                self._record(self.terms(self.trainer.precision_plugin.convert_input(batch)))
            self.train()
        return self._take_means("validation")

    def on_train_epoch_end(self) -> None:
        """Validate, record the epoch, keep the weights if they are good, and decide whether to stop."""
        if not self._steps:
            return
        scalars = self._take_means("train")
        with self._average.applied() if self.keep_best else nullcontext():
            scalars |= (self._validate() if self.validation else {}) | self.epoch_scalars()
            weights = self._weights()
        if self.records_rate:
            scalars["lr-AdamW"] = self.trainer.optimizers[0].param_groups[0]["lr"]
        if not (np.isfinite(list(scalars.values())).all() and _finite(weights)):
            self.progress["diverged"] = self.trainer.should_stop = True
            return
        for name, value in scalars.items():
            self.progress["history"].setdefault(name, []).append(value)
            self.log(name, value, prog_bar=name.endswith("_loss"))
        for callback in self.trainer.callbacks if self.validation else []:  # scvi.autotune waits for this
            if not isinstance(callback, ProgressBar):
                callback.on_validation_end(self.trainer, self)
        if not (self.keep_best and self.is_warm):
            self.progress["weights"] = weights
        elif self.monitor not in scalars:
            raise ValueError(f"`early_stopping_monitor` must be one of {list(scalars)}, not {self.monitor!r}.")
        elif scalars[self.monitor] < self.progress["best"] - self.min_delta:
            self.progress |= {"best": scalars[self.monitor], "best_epoch": self.current_epoch, "weights": weights}
        self.trainer.should_stop |= self._out_of_patience(self.current_epoch)

    def _out_of_patience(self, epoch: int) -> bool:
        return 0 <= self.progress["best_epoch"] <= epoch - self.patience

    def on_train_end(self) -> None:
        """Give every process the first one's weights: each has its own batch-norm statistics."""
        self.progress["weights"] = self.trainer.strategy.broadcast(self.progress["weights"])

    def _weights(self) -> dict[str, Tensor]:
        return {name: value.detach().to("cpu", copy=True) for name, value in self.module.state_dict().items()}

    def restore(self) -> None:
        """Put the best weights into the module, or else the last good ones, even from an interrupted epoch."""
        self._training_terms = None
        if self._cuda_graphs:
            gc.collect()  # graphs are in reference cycles, and hold GPU memory until they are collected
        if self._steps and self.progress["best_epoch"] < 0 and _finite(self._weights()):
            return
        self.module.load_state_dict(self.progress["weights"])

    def get_extra_state(self) -> dict:
        """Add the run's progress to checkpoints."""
        return self.progress

    def set_extra_state(self, state: dict) -> None:
        """Take up the run's progress from a checkpoint."""
        self.progress = state

    def on_save_checkpoint(self, checkpoint: dict) -> None:
        """Say which run this is."""
        checkpoint["signature"] = self.signature()

    def on_load_checkpoint(self, checkpoint: dict) -> None:
        """Refuse the checkpoint of another run."""
        if checkpoint.get("signature") != self.signature():
            raise ValueError(
                f"{self.trainer.ckpt_path} is from a run with other data or settings. Delete it, or use another folder."
            )


class CellPlan(Plan):
    """A plan whose epoch is a pass over cells."""

    def __init__(self, module: torch.nn.Module, cells: CellLoader, **kwargs: Any) -> None:
        super().__init__(module, **kwargs)
        self.cells = cells

    def steps_per_epoch(self, world_size: int) -> int:
        """Return the number of mini-batches in one process's share of the cells."""
        return self.cells.n_batches(world_size)

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Yield this process's share of the cells."""
        return self.cells.batches(rng, self.device, self.global_rank, self.trainer.world_size)
