"""CUDA graphs. A training step is hundreds of tiny kernels, and launching them costs far more than their work."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

Terms = Callable[[Any], dict[str, Tensor]]


@contextmanager
def _without_collection() -> Iterator[None]:
    """Hold back the garbage collector: freeing an earlier model's graphs would break a recording."""
    resume = gc.enable if gc.isenabled() else gc.disable
    gc.disable()
    try:
        yield
    finally:
        resume()


def _first(batch: Any) -> Tensor:
    return _first(batch[0]) if isinstance(batch, tuple) else batch


class _Bound(nn.Module):
    """A function with the module whose weights it uses, so that ``functional_call`` can stand others in for them."""

    def __init__(self, module: nn.Module, function: Terms) -> None:
        super().__init__()
        self.module, self.forward = module, function


class Replay:
    """Records a function of a mini-batch, with its gradient, once for each size of batch, and replays it after that.

    The function must not read a tensor's value on the host, and each call overwrites the last one's result.
    """

    def __init__(self, module: nn.Module, function: Terms) -> None:
        self._bound = _Bound(module, function)
        self._weights = {name: weight for name, weight in self._bound.named_parameters() if weight.requires_grad}
        self._graphs: dict[int, Any] = {}

    def __call__(self, batch: tuple) -> dict[str, Tensor]:
        """Return ``function(batch)``. The length of the batch's first tensor must determine all its shapes."""
        if (size := len(_first(batch))) not in self._graphs:
            self._graphs[size] = self._record(batch)
        return self._graphs[size](self._weights, batch)

    def _record(self, batch: tuple) -> Any:
        # Recording fails if a weight is part of any earlier computation that is still alive. Aliases never are.
        arguments: Any = ({name: weight.detach().requires_grad_() for name, weight in self._weights.items()}, batch)

        def function(weights: dict[str, Tensor], batch: tuple) -> dict[str, Tensor]:
            return torch.func.functional_call(self._bound, weights, (batch,))

        # It also runs the function a few times. That must leave no trace, or a resumed run would differ.
        buffers = [buffer.clone() for buffer in self._bound.buffers()]
        with torch.random.fork_rng([_first(batch).device]), _without_collection():
            graph = torch.cuda.make_graphed_callables(function, arguments, 2, allow_unused_input=True)
        for buffer, saved in zip(self._bound.buffers(), buffers, strict=True):
            buffer.copy_(saved)
        return graph
