"""The negative binomial likelihood."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from flatscvi.likelihoods._batch import SparseBatch


@dataclass(frozen=True)
class NegativeBinomial:
    """Counts of variance μ + μ²/θ."""

    log_theta: Tensor  # genes, or cells × genes
    has_dispersion: ClassVar[bool] = True

    def negative_log_prob(self, logits: Tensor, batch: SparseBatch) -> Tensor:
        """Return −log p(x | μ = l · softmax(logits), θ) − log x!, summed over cells and genes."""
        return _NegativeBinomialLoss.apply(logits, self.log_theta, batch)

    def fisher_weights(self, mean: Tensor) -> Tensor:
        """Return θμ / (θ + μ)."""
        theta = self.log_theta.exp()
        return theta * mean / (theta + mean)

    def isometry(self, mean: Tensor) -> Tensor:
        """Return 2√θ asinh √(μ/θ)."""
        root_theta = self.log_theta.exp().sqrt()
        return 2 * root_theta * torch.asinh(mean.clamp_min(1e-30).sqrt() / root_theta)

    def sample(self, mean: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw counts."""
        return self.draw(mean, self.log_theta.exp().numpy(force=True), rng)

    @staticmethod
    def draw(mean: np.ndarray, theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw Poisson counts around gamma-distributed rates."""
        return rng.poisson(rng.gamma(theta, mean / theta))

    @staticmethod
    def for_scvi(px: Any) -> Any:
        """Return scvi-tools' own distribution."""
        return px


class _NegativeBinomialLoss(torch.autograd.Function):
    """With r = μ/θ, −log p − log x! = θ log(1 + r) + x log(1 + 1/r) − log Γ(x + θ) + log Γ(θ).

    Only θ log(1 + r) is left where x = 0, which is most entries. The gradient is written out, because autograd would
    pass over all cells × genes several times more:
    ∂/∂ log μ = (μ − x) / (1 + r), and ∂/∂ log θ = θ [log(1 + r) − ψ(x + θ) + ψ(θ)] − ∂/∂ log μ.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, log_theta: Tensor, batch: SparseBatch) -> Tensor:
        x, at = batch.counts, batch.places(logits.shape[1])
        theta_at = at if log_theta.ndim == 2 else batch.genes
        theta, proportions = log_theta.exp(), logits.softmax(dim=-1)
        mean = proportions * batch.library_size
        mean_x, theta_x = _take(mean, at), _take(theta, theta_at)
        one_plus_ratio = torch.addcmul(torch.ones_like(theta), mean, theta.reciprocal())
        by_log_mean = _put(mean, at, mean_x - x).div_(one_plus_ratio)

        # The digammas are summed through a dense matrix, because a GPU's scattered sums differ from run to run.
        shifted = x + theta_x
        digammas = _digamma(shifted).sub_(_take(_digamma(theta), theta_at))
        brackets = one_plus_ratio.log_().view(-1).scatter_add_(0, at, digammas.neg()).view_as(mean)
        weighted = theta * brackets.sum_to_size(theta.shape)
        by_log_theta = weighted - by_log_mean.sum_to_size(theta.shape)
        by_logits = by_log_mean.addcmul_(proportions, by_log_mean.sum(dim=-1, keepdim=True), value=-1)
        ctx.save_for_backward(by_logits, by_log_theta)

        at_counts = _take(torch.lgamma(theta), theta_at).sub_(shifted.lgamma_())
        at_counts.addcmul_(x, theta_x.div(mean_x.clamp_min_(1e-25)).log1p_()).addcmul_(theta_x, digammas)
        return weighted.sum() + at_counts.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        by_logits, by_log_theta = ctx.saved_tensors
        return by_logits * upstream, by_log_theta * upstream, None


def _take(values: Tensor, at: Tensor) -> Tensor:
    """Do as ``Tensor.take``, which is three times as slow on CPUs."""
    return values.reshape(-1).index_select(0, at)


def _put(matrix: Tensor, at: Tensor, values: Tensor) -> Tensor:
    """Do as ``Tensor.put_``, which has no deterministic kernel."""
    return matrix.view(-1).scatter_(0, at, values).view_as(matrix)


def _digamma(x: Tensor) -> Tensor:
    """Return ψ(x) to 2e-5 by its asymptotic series at x + 2. PyTorch's is not vectorised on CPUs."""
    shifted = x + 2
    inverse = shifted.reciprocal()
    square = inverse * inverse
    series = torch.addcmul(square, square, square, value=-0.1).add_(inverse, alpha=6)
    return shifted.log_().sub_(series, alpha=1 / 12).sub_(x.reciprocal()).sub_((x + 1).reciprocal_())
