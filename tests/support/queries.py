"""New samples as other labs make them."""

import numpy as np
from scipy import sparse


def damaged(query, rng):
    """Lose 40% of the genes, shuffle the rest, and capture each with an efficiency whose log has an SD of 0.5."""
    query = query[:, rng.permutation(query.n_vars)[: int(0.6 * query.n_vars)]].copy()
    captured = np.minimum(1, np.exp(0.5 * (rng.normal(size=query.n_vars) - 2)))
    query.X = sparse.csr_matrix(rng.binomial(query.X.toarray().astype(int), captured).astype(np.float32))
    return query
