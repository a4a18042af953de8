"""What a likelihood must give."""

from typing import Any, ClassVar, Protocol

import numpy as np
from torch import Tensor

from flatscvi.likelihoods._batch import SparseBatch


class Likelihood(Protocol):
    """How counts scatter around their means μ, which are cells × genes."""

    has_dispersion: ClassVar[bool]  # whether it is made from log θ, or from nothing

    def negative_log_prob(self, logits: Tensor, batch: SparseBatch) -> Tensor:
        """Return −log p(x | μ = l · softmax(logits)) − log x!, summed over cells and genes."""

    def fisher_weights(self, mean: Tensor) -> Tensor:
        """Return the Fisher information about log μ."""

    def isometry(self, mean: Tensor) -> Tensor:
        """Return φ(μ), in which Fisher lengths are Euclidean."""

    def sample(self, mean: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw counts."""

    @staticmethod
    def for_scvi(px: Any) -> Any:
        """Return the distribution that scvi-tools' accessors get, given the one that its ``VAE`` made."""
