"""The pullback of the Fisher metric through a softmax decoder."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def pullback_metric(
    logits: Tensor, jacobian: Tensor, library_size: Tensor, fisher_weights: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return Eq. 16 as M = Jᵀ diag(w) J, where J is the Jacobian of log μ and μ = l · softmax(ρ).

    Parameters
    ----------
    logits
        ρ, points × genes.
    jacobian
        ∂ρ/∂z, points × d × genes.
    library_size
        l, a scalar or points × 1.
    fisher_weights
        The likelihood's w as a function of μ.
    """
    proportions = logits.softmax(dim=-1)
    weights = fisher_weights(library_size * proportions)
    return _CentredGram.apply(jacobian, proportions.unsqueeze(1), weights.unsqueeze(1))


class _CentredGram(torch.autograd.Function):
    """C diag(w) Cᵀ, where C is J less its mean under p. Its symmetry halves the passes that autograd would make."""

    @staticmethod
    def forward(ctx: Any, jacobian: Tensor, proportions: Tensor, weights: Tensor) -> Tensor:
        centred = jacobian - (proportions @ jacobian.mT).mT
        ctx.save_for_backward(jacobian, centred, proportions, weights)
        return (centred * weights) @ centred.mT

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        jacobian, centred, proportions, weights = ctx.saved_tensors
        mixed = (upstream + upstream.mT) @ centred
        by_weights = (mixed * centred).sum(dim=1, keepdim=True) / 2
        by_centred = mixed.mul_(weights)
        by_mean = -by_centred.sum(dim=-1, keepdim=True)
        return by_centred.addcmul_(by_mean, proportions), by_mean.mT @ jacobian, by_weights


def _resolved(eigenvalues: Tensor) -> Tensor:
    """Raise those that are lost in the rounding of the largest."""
    limits = torch.finfo(eigenvalues.dtype)
    return eigenvalues.clamp_min(limits.eps * eigenvalues[..., -1:].abs() + limits.tiny)


def metric_statistics(metric: Tensor, mean_metric: Tensor, alpha: float) -> dict[str, Tensor]:
    """Return how far each metric (points × d × d) is from flat: Eq. 38, Eq. 39 and the condition number."""
    values, vectors = torch.linalg.eigh(mean_metric.to(metric))
    whiten = vectors / _resolved(values).sqrt()
    eigenvalues, relative = _resolved(torch.linalg.eigvalsh(torch.stack([metric, whiten.T @ metric @ whiten]))).double()
    return {
        "vor": relative.log().square().sum(dim=-1),
        "magnification_factor": (eigenvalues.log().sum(dim=-1) / 2).exp(),
        "relative_magnification_factor": ((eigenvalues / alpha).log().sum(dim=-1) / 2).exp(),
        "condition_number": eigenvalues[:, -1] / eigenvalues[:, 0],
    }
