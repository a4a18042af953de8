"""Shortest curves (Eq. 13), given a map ``embed`` from the latent space into a Euclidean one that keeps lengths."""

from collections.abc import Callable

import torch
from torch import Tensor


def _steps(embed: Callable[[Tensor], Tensor], curves: Tensor) -> Tensor:
    return embed(curves.flatten(0, 1)).unflatten(0, curves.shape[:2]).diff(dim=1)


def curve_length(embed: Callable[[Tensor], Tensor], curves: Tensor) -> Tensor:
    """Return the length of each curve (curves × points × d)."""
    return _steps(embed, curves).norm(dim=-1).sum(dim=-1)


def geodesic(
    embed: Callable[[Tensor], Tensor],
    metric: Callable[[Tensor], Tensor],
    start: Tensor,
    end: Tensor,
    n_points: int,
    max_steps: int = 300,
    tolerance: float = 1e-4,
) -> Tensor:
    """Return the shortest curve between each pair of points, as pairs × ``n_points`` × d.

    The curve's energy Σ‖Δφ‖² is minimised from the straight line. Its Hessian is close to (the path's Laplacian) ⊗
    (the metric at the midpoint), so steps are preconditioned by that. Each pair has its own step size and stops when
    its energy falls by less than ``tolerance``, so a curve doesn't depend on the other pairs.
    """
    fractions = torch.linspace(0, 1, n_points).to(start)[:, None]
    curves = torch.lerp(start[:, None], end[:, None], fractions)
    if n_points < 3:
        return curves
    differences = torch.eye(n_points).to(start).diff(dim=0)[:, 1:-1]
    smooth = torch.linalg.inv(2 * differences.T @ differences)
    inverse_metric = torch.linalg.pinv(metric((start + end) / 2), hermitian=True)

    def energy_and_direction(points: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            energy = _steps(embed, points.requires_grad_()).square().sum(dim=(1, 2))
            gradient = torch.autograd.grad(energy.sum(), points)[0][:, 1:-1]
        return energy.detach(), smooth @ gradient @ inverse_metric[pairs]

    active = torch.arange(len(curves), device=curves.device)
    energy, direction = energy_and_direction(curves.clone(), active)
    step = torch.ones_like(energy)
    for _ in range(max_steps):
        trial = curves[active]
        trial[:, 1:-1] -= step[active, None, None] * direction[active]
        new_energy, new_direction = energy_and_direction(trial, active)
        gain = energy[active] - new_energy
        better = gain > 0
        moved = active[better]
        curves[moved] = trial.detach()[better]
        energy[moved], direction[moved] = new_energy[better], new_direction[better]
        step[active] *= torch.where(better, 1.2, 0.4)
        active = active[~(gain.abs() <= tolerance * energy[active])]
        if not len(active):
            break
    return curves
