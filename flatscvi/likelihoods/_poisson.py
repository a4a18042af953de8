"""The Poisson likelihood."""

from typing import Any, ClassVar

import numpy as np
import torch
from scvi.distributions import NegativeBinomial
from torch import Tensor

from flatscvi.likelihoods._batch import SparseBatch


class Poisson:
    """Counts of variance μ."""

    has_dispersion: ClassVar[bool] = False

    def negative_log_prob(self, logits: Tensor, batch: SparseBatch) -> Tensor:
        """Return −log p(x | μ = l · softmax(logits)) − log x!, summed over cells and genes."""
        log_mean = logits.log_softmax(dim=-1) + batch.library_size.clamp_min(1e-30).log()
        at_counts = log_mean.flatten().index_select(0, batch.places(logits.shape[1]))
        return batch.library_size.sum() - batch.counts @ at_counts

    def fisher_weights(self, mean: Tensor) -> Tensor:
        """Return μ."""
        return mean

    def isometry(self, mean: Tensor) -> Tensor:
        """Return 2√μ."""
        return 2 * mean.clamp_min(1e-30).sqrt()

    def sample(self, mean: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw counts."""
        return rng.poisson(mean)

    @staticmethod
    def for_scvi(px: Any) -> Any:
        """Return the distribution with the attributes that scvi-tools' accessors read."""
        return _AsNegativeBinomial(px.mean, scale=px.scale)


class _AsNegativeBinomial(NegativeBinomial):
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
