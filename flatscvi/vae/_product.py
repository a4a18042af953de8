"""Independent modalities: their posteriors multiply, and so do their likelihoods."""

from typing import Any

import torch
from scvi.distributions import NegativeBinomial
from torch import Tensor


def product_of_experts(experts: list[tuple[Tensor, Tensor, Tensor]], hidden_share: float) -> tuple[Tensor, Tensor]:
    """Multiply Gaussians, each a mean, a variance and which cells have it. Some are hidden at random, but never all."""
    if len(experts) == 1:
        return experts[0][:2]
    mean, variance, has = map(torch.stack, zip(*experts, strict=True))
    if hidden_share:
        shown = has & (torch.rand(has.shape, device=has.device) >= hidden_share)
        has = torch.where(shown.any(dim=0), shown, has)
    precision = (has | ~has.any(dim=0)) / variance
    return (precision * mean).sum(dim=0) / precision.sum(dim=0), 1 / precision.sum(dim=0)


class SideBySide:
    """The modalities' likelihoods as scvi-tools' losses take them, given its one distribution of all the features."""

    def __init__(self, px: Any, types: list[Any], spans: list[slice]) -> None:
        self.mean, self._spans = px.mean, spans
        theta = getattr(px, "theta", torch.ones_like(px.mean))
        self.parts = [
            kind.for_scvi(NegativeBinomial(mu=px.mean[..., span], theta=theta[..., span], scale=px.scale[..., span]))
            for kind, span in zip(types, spans, strict=True)
        ]

    def log_prob(self, counts: Tensor) -> Tensor:
        """Return each count's log-probability."""
        return torch.cat(
            [part.log_prob(counts[..., span]) for part, span in zip(self.parts, self._spans, strict=True)], dim=-1
        )
