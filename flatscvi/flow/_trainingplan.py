"""Optimisation of the flow."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flatscvi._settings import Settings
from flatscvi.flow._module import FlowModule
from flatscvi.flow._pairs import FROM_SOURCE, Pairs
from flatscvi.training import Plan
from flatscvi.transport import hermite

STEPS_PER_EPOCH = 50
ROW_CELLS = 8  # pairs that share one interval and one time within a mini-batch, and so one set of biases
BIAS_RATE = 3  # over the weights' learning rate


def default_batch_size(n_segments: int) -> int:
    """Return a batch that grows with the intervals: much of a step's cost is fixed, so few large steps are quicker."""
    return int(np.clip(128 * n_segments**0.5, 256, 1024))


def default_epochs(n_segments: int, batch_size: int) -> int:
    """Return the default length of training: 6 epochs, and more where there are dozens of intervals."""
    return max(6, round(30_000 * n_segments**0.6 / (STEPS_PER_EPOCH * max(batch_size, 256))))


class FlowTrainingPlan(Plan):
    """Regresses the networks on paths through matched cells (OT-CFM, Eq. 9 to 11).

    Parameters
    ----------
    module, pairs, settings, batch_size
        What to train, on which pairs, with which saved settings, and how many pairs in a step.
    lr, weight_decay
        AdamW's peak learning rate and decay.
    **kwargs
        Arguments of :class:`scvi.train.TrainingPlan`.
    """

    betas = (0.8, 0.95)  # a short memory, for a schedule of a few hundred steps

    def __init__(
        self,
        module: FlowModule,
        pairs: Pairs,
        settings: Settings,
        batch_size: int,
        *,
        lr: float = 3e-2,
        weight_decay: float = 0.01,
        **kwargs: Any,
    ) -> None:
        module.growth_level.copy_(pairs.log_growth.logsumexp(dim=1) - math.log(pairs.log_growth.shape[1]))
        super().__init__(module, lr=lr, weight_decay=weight_decay, **kwargs)
        self.pairs, self.settings, self.n_rows = pairs, settings, math.ceil(batch_size / ROW_CELLS)

    def parameter_groups(self, parameters: list[Tensor]) -> list[dict]:
        """Let the biases, which alone tell the intervals apart, learn faster and not decay."""
        return [
            {"params": [p for p in parameters if p.ndim <= 2]},
            {"params": [p for p in parameters if p.ndim > 2], "lr": BIAS_RATE * self.lr, "weight_decay": 0.0},
        ]

    def on_fit_start(self) -> None:
        """Move the pairs to the device, once."""
        super().on_fit_start()
        self.pairs = Pairs(*(None if part is None else part.to(self.device) for part in self.pairs))  # type: ignore[arg-type]

    def steps_per_epoch(self, world_size: int) -> int:
        """Return a fixed number: pairs are drawn afresh at each step, so there is no natural pass."""
        return STEPS_PER_EPOCH

    def batches(self, rng: np.random.Generator) -> Iterator[tuple[Tensor, ...]]:
        """Draw a whole epoch's points on paths at once, and yield them step by step."""
        pairs, device = self.pairs, self.device
        n_segments, _, n_pairs = pairs.source.shape
        # Each step's rows are evenly spaced over all the intervals, which takes most of the noise out of its gradient.
        places = torch.arange(self.n_rows, device=device) + torch.rand(STEPS_PER_EPOCH, 1, device=device)
        clock = places * (n_segments / self.n_rows)
        segment, s = clock.long() % n_segments, clock.frac()
        pair = torch.randint(n_pairs, (*clock.shape, ROW_CELLS), device=device)
        side = (torch.rand(pair.shape, device=device) < s[..., None]).long()
        chosen = (segment[..., None], side, pair)
        slopes = None if pairs.slopes is None else pairs.slopes[chosen].unbind(-2)
        position, velocity = hermite(
            pairs.x[pairs.source[chosen]], pairs.x[pairs.target[chosen]], s[..., None, None], slopes
        )
        position += pairs.blur[chosen][..., None] * torch.randn_like(position)
        parents = pairs.x[pairs.source[segment[..., None], FROM_SOURCE, pair]]
        yield from zip(segment, s, position, velocity, parents, pairs.log_growth[segment[..., None], pair], strict=True)

    def terms(self, batch: tuple[Tensor, ...]) -> dict[str, Tensor]:
        """Return the networks' losses. They share no weights, so their sum needs no balancing."""
        segment, s, position, velocity, parents, log_growth = batch
        losses = self.module.loss(segment, s, position, velocity, self.settings.score_noise)
        if self.module.growth is not None:
            losses["growth_loss"] = self.module.growth_loss(segment, parents, log_growth)
        return losses
