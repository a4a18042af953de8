"""Predictions that need no model."""

from dataclasses import replace

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA

from flatscvi._counts import normalised, row_sums
from flatscvi.evaluation._folds import Target
from flatscvi.evaluation._scorer import N_CELLS, PCA_CELLS, Prediction, at_most, thin
from flatscvi.transport import draw_partners, solve_exact


def _observed(target: Target, rows: np.ndarray) -> Prediction:
    return Prediction(lambda depth, rng: thin(target.counts[rows], depth, rng))


def previous(target: Target, rng: np.random.Generator) -> Prediction:
    """Predict that nothing has changed since the time point before."""
    return _observed(target, at_most(target.earlier, N_CELLS, rng))


def mixture(target: Target, rng: np.random.Generator) -> Prediction:
    """Predict a mixture of the two neighbouring time points' cells, in shares weighted by nearness."""
    s = target.fraction
    n = min(N_CELLS, len(target.earlier) / (1 - s), len(target.later) / s)
    rows = [at_most(target.earlier, round(n * (1 - s)), rng), at_most(target.later, round(n * s), rng)]
    return _observed(target, rng.permutation(np.concatenate(rows)))


def even_mixture(target: Target, rng: np.random.Generator) -> Prediction:
    """Predict a mixture of the two neighbouring time points' cells, in equal shares."""
    return mixture(replace(target, fraction=0.5), rng)


def pca_ot(target: Target, rng: np.random.Generator) -> Prediction:
    """Pair the neighbours' cells by exact OT on 30 principal components, and pool each pair's molecules by nearness."""
    depth = float(np.median(row_sums(target.counts[target.training])))

    def logged(rows: np.ndarray) -> np.ndarray:
        return normalised(target.counts[rows], depth).log1p().toarray()

    training = logged(at_most(target.training, PCA_CELLS, rng))
    basis = PCA(min(30, *training.shape), svd_solver="randomized", random_state=0).fit(training)
    earlier, later = at_most(target.earlier, N_CELLS, rng), at_most(target.later, N_CELLS, rng)
    plan = solve_exact(cdist(basis.transform(logged(earlier)), basis.transform(logged(later)), "sqeuclidean")).plan
    rows = np.arange(N_CELLS) % len(earlier)
    x0, x1, s = target.counts[earlier[rows]], target.counts[later[draw_partners(plan, rows, rng)]], target.fraction
    return Prediction(lambda depth, rng: thin(x0, depth, rng, 1 - s) + thin(x1, depth, rng, s))


BASELINES = {"pca_ot": pca_ot, "previous": previous, "mixture": mixture, "even_mixture": even_mixture}
