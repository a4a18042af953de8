"""Count likelihoods."""

from typing import Any

import torch
from scvi.distributions import NegativeBinomial
from torch import Tensor

from flatscvi._scvi import SparseBatch


def negative_log_likelihood(logits: Tensor, log_theta: Tensor | None, batch: SparseBatch) -> Tensor:
    """Return −log p(x | μ = l · softmax(logits), θ), summed over cells and genes. No ``log_theta`` means Poisson."""
    if log_theta is None:
        log_mean = logits.log_softmax(dim=-1) + batch.library_size.log()
        at_counts = log_mean.flatten().index_select(0, batch.cells * logits.shape[1] + batch.genes)
        return batch.library_size.sum() - batch.counts @ at_counts + torch.lgamma(batch.counts + 1).sum()
    return _NegativeBinomialLoss.apply(logits, log_theta, batch)


class _NegativeBinomialLoss(torch.autograd.Function):
    """With r = μ/θ, −log p = (θ + x) log(1 + r) − x log r − log Γ(x + θ) + log Γ(θ) + log Γ(x + 1).

    Only θ log(1 + r) is left where x = 0, which is most entries. The gradient is written out, because autograd would
    pass over all cells × genes several times more:
    ∂/∂ log μ = (μ − x) / (1 + r), and ∂/∂ log θ = θ [log(1 + r) − ψ(x + θ) + ψ(θ)] − ∂/∂ log μ.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, log_theta: Tensor, batch: SparseBatch) -> Tensor:
        x, at = batch.counts, batch.cells * logits.shape[1] + batch.genes
        theta_at = at if log_theta.ndim == 2 else batch.genes
        theta, proportions = log_theta.exp(), logits.softmax(dim=-1)
        mean = proportions * batch.library_size
        ratio = mean / theta
        log_ratio_x = ratio.take(at).clamp_min_(1e-30).log_()
        log1p_ratio = ratio.log1p()
        zeros_term = (log1p_ratio if log_theta.ndim == 2 else log1p_ratio.sum(dim=0)) * theta
        shifted = x + theta.take(theta_at)
        gammas = torch.lgamma(x + 1) - torch.lgamma(shifted) + torch.lgamma(theta).take(theta_at)
        loss = zeros_term.sum() + (x * (log1p_ratio.take(at) - log_ratio_x) + gammas).sum()

        by_log_mean = mean.put_(at, mean.take(at) - x).div_(ratio.add_(1))
        # Summed through a dense matrix, because a GPU's scattered sums differ from run to run.
        digammas = ratio.zero_().put_(at, _digamma(shifted) - _digamma(theta).take(theta_at)).sum_to_size(theta.shape)
        by_log_theta = zeros_term - theta * digammas - by_log_mean.sum_to_size(theta.shape)
        by_logits = by_log_mean.addcmul_(proportions, by_log_mean.sum(dim=-1, keepdim=True), value=-1)
        ctx.save_for_backward(by_logits, by_log_theta)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        by_logits, by_log_theta = ctx.saved_tensors
        return by_logits * upstream, by_log_theta * upstream, None


def _digamma(x: Tensor) -> Tensor:
    """Return ψ(x) to 2e-5 by its asymptotic series at x + 2. PyTorch's is not vectorised on CPUs."""
    inverse = (x + 2).reciprocal_()
    square = inverse.square()
    return square * (square / 120 - 1 / 12) - inverse / 2 - inverse.log() - (2 * x + 1) / (x * (x + 1))


class Poisson(NegativeBinomial):
    """The Poisson likelihood behind the negative binomial's interface, which scvi-tools' accessors assume."""

    def __init__(self, mu: Tensor, theta: Tensor | None = None, scale: Tensor | None = None) -> None:
        super().__init__(mu=mu, theta=mu.new_tensor(torch.inf), scale=scale)

    @property
    def rate(self) -> Tensor:
        """The mean."""
        return self.mu

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log-probability, of fractional counts too."""
        return torch.xlogy(value, self.mu + 1e-30) - self.mu - torch.lgamma(value + 1)

    def sample(self, sample_shape: tuple = ()) -> Tensor:
        """Draw counts."""
        return torch.poisson(self.mu.expand(*sample_shape, *self.mu.shape))
