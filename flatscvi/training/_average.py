"""A running average of the weights.

Stopping early leaves the noise of a high learning rate in the weights. It costs little likelihood, but it shifts whole
populations' decoded means, which is most of a prediction's error.

Lightning's ``WeightAveraging`` doesn't fit. It copies the whole plan, with its loaders and their open files; it swaps
the average in only for Lightning's validation loop, which the plan replaces with a cheaper one; and it ends on the last
average, where we keep the best.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

SHARE = 0.05  # of the schedule, over which the weights are averaged
EVERY = 2  # steps


class WeightAverage:
    """An exponential average of a module's weights and batch-norm statistics, which starts from ``saved`` if given."""

    def __init__(self, module: nn.Module, total_steps: int, saved: list[Tensor] | None) -> None:
        self._live = [value for value in module.state_dict().values() if value.is_floating_point()]
        self._horizon = SHARE * total_steps
        self.values = [value.to(self._live[0].device, copy=True) for value in saved or self._live]

    def update(self, step: int) -> None:
        """Take in the present weights."""
        if step % EVERY == 0:
            rate = EVERY / max(EVERY, min(step / 4, self._horizon))
            for average, value in zip(self.values, self._live, strict=True):
                average.lerp_(value, rate)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average in the module for a while."""
        own = [value.clone() for value in self._live]
        self._load(self.values)
        yield
        self._load(own)

    def _load(self, values: list[Tensor]) -> None:
        for live, value in zip(self._live, values, strict=True):
            live.copy_(value)
