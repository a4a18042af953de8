"""Count likelihoods, each with its log-probability, Fisher weights, isometry and sampler."""

from flatscvi.likelihoods._batch import LOG_FACTORIALS, Batch, SparseBatch
from flatscvi.likelihoods._likelihood import Likelihood
from flatscvi.likelihoods._negative_binomial import NegativeBinomial
from flatscvi.likelihoods._poisson import Poisson

LIKELIHOODS: dict[str, type[Likelihood]] = {"nb": NegativeBinomial, "poisson": Poisson}  # by `gene_likelihood`

__all__ = ["LIKELIHOODS", "LOG_FACTORIALS", "Batch", "Likelihood", "NegativeBinomial", "Poisson", "SparseBatch"]
