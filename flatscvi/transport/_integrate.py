"""Integration of a field over part of one interval."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Field = Callable[[Tensor, Tensor], Tensor]  # (s, x) → dx/ds

CHUNK_CELLS = 2048
MAX_STEPS = 800
_ADVICE = "Check that the points are in the latent space that the flow was trained on, or train the flow again."


def integrate(field: Field, x: Tensor, start: float, end: float, tolerance: float) -> Tensor:
    """Follow dx/ds = field(s, x) from ``start`` to ``end``, in either direction. It ends, or it raises."""
    if not len(x):
        return x
    return torch.cat([_integrate_chunk(field, chunk, start, end, tolerance) for chunk in x.split(CHUNK_CELLS)])


def _integrate_chunk(field: Field, x: Tensor, start: float, end: float, tolerance: float) -> Tensor:
    """Take Tsitouras' steps, sized by the worst cell, from one over the whole way, which is often enough.

    torchdyn's own loop starts with tiny steps, lets still cells hide a moving one's error, and never ends on NaN.
    """
    from torchdyn.numerics import Tsitouras45

    def scaled(t: Tensor, state: Tensor) -> Tensor:
        return (end - start) * field(start + (end - start) * t, state)

    solver, done, step = Tsitouras45(x.dtype), 0.0, 1.0
    solver.sync_device_dtype(x, x.new_zeros(2))
    slope = scaled(x.new_zeros(1), x)
    for _ in range(MAX_STEPS):
        step = min(step, 1 - done)
        next_slope, moved, error, _ = solver.step(scaled, x, x.new_full((1,), done), x.new_full((1,), step), k1=slope)
        excess = (error.abs() / (1 + moved.abs())).amax(dim=0).square().mean().sqrt().item() / tolerance
        if not math.isfinite(excess):
            break
        if excess <= 1:
            x, slope, done = moved, next_slope, done + step
            if done > 1 - 1e-9:
                return x
        step *= min(5, max(0.2, 0.9 * (excess + 1e-9) ** -0.2))
    raise RuntimeError(f"The ODE diverged or is too stiff. {_ADVICE}")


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
