"""Integration of a field over part of one interval."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Field = Callable[[Tensor, Tensor], Tensor]  # (s, x) → dx/ds

CHUNK_CELLS = 2048
MAX_EVALUATIONS = 5000
_ADVICE = "Check that the points are in the latent space that the flow was trained on, or train the flow again."


def integrate(field: Field, x: Tensor, start: float, end: float, tolerance: float) -> Tensor:
    """Follow dx/ds = field(s, x) from ``start`` to ``end``, in either direction. It ends, or it raises."""
    if not len(x):
        return x
    return torch.cat([_integrate_chunk(field, chunk, start, end, tolerance) for chunk in x.split(CHUNK_CELLS)])


def _integrate_chunk(field: Field, x: Tensor, start: float, end: float, tolerance: float) -> Tensor:
    from torchdyn.numerics import Tsitouras45, odeint

    class WorstCell(Tsitouras45):
        """Reports every cell's error as the largest. torchdyn averages them, so still cells would hide a moving one."""

        def step(self, *args: Any, **kwargs: Any) -> tuple:
            slope, state, error, stages = super().step(*args, **kwargs)
            return slope, state, error.abs().amax(dim=0).expand_as(error), stages

    evaluations = 0

    # torchdyn is reliable only on the grid [0, 1], and its adaptive solvers loop for ever on NaN.
    def guarded(t: Tensor, state: Tensor) -> Tensor:
        nonlocal evaluations
        evaluations += 1
        if evaluations > MAX_EVALUATIONS or not t.isfinite():
            raise RuntimeError(f"The ODE diverged or is too stiff: it did not end in {evaluations} steps. {_ADVICE}")
        return (end - start) * field(start + (end - start) * t, state)

    _, path = odeint(guarded, x, torch.tensor([0.0, 1.0]).to(x), WorstCell(x.dtype), atol=tolerance, rtol=tolerance)
    if len(path) != 2 or not path[1].isfinite().all():
        raise RuntimeError(f"The ODE diverged. {_ADVICE}")
    return path[1]


def integrate_stochastic(
    field: Field,
    score: Field,
    x: Tensor,
    start: float,
    end: float,
    variance: float,
    n_steps: int,
    generator: torch.Generator,
) -> Tensor:
    """Follow dx = field ds + ½ variance · score |ds| + √variance dW by Euler-Maruyama steps, in either direction.

    With the score ∇ log p of the field's own populations, the drift cancels the noise's spreading of them.
    """
    step = (end - start) / n_steps
    spread = variance * abs(step)
    midpoints = start + step * (torch.arange(n_steps).to(x) + 0.5)
    ends = []
    for chunk in x.split(CHUNK_CELLS):
        for s in midpoints:
            noise = torch.randn(chunk.shape, generator=generator, device=x.device)
            chunk = chunk + step * field(s, chunk) + spread / 2 * score(s, chunk) + math.sqrt(spread) * noise
        ends.append(chunk)
    if not (x := torch.cat(ends)).isfinite().all():
        raise RuntimeError(f"The stochastic paths diverged. {_ADVICE}")
    return x
