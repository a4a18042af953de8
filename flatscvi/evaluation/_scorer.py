"""Scoring a prediction against the left-out cells. Depth belongs to the scorer: a mismatch would outweigh the rest."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from sklearn.decomposition import PCA

from flatscvi import metrics
from flatscvi._counts import normalised, row_sums
from flatscvi.evaluation._folds import Fold, Target

N_CELLS = 2000  # of each population
PCA_CELLS = 5000
LEVEL = 0.9  # of the intervals that are scored,
LEAST_MEAN = 0.1  # on genes whose predicted mean count is over this


@dataclass(frozen=True)
class Prediction:
    """A predicted population. Depth is not part of it: ``counts(depth, rng)`` sequences it as deeply as asked."""

    counts: Callable[[float, np.random.Generator], np.ndarray]
    latent: np.ndarray | None = None
    embedding: np.ndarray | None = None  # of all the fold's cells, in the same space as `latent`
    band: np.ndarray | None = None  # (mean, low, high) × genes


def at_most(rows: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """Return ``rows`` shuffled, and cut to ``n``."""
    return rng.permutation(rows)[:n]


def thin(counts: sparse.csr_matrix, depth: float, rng: np.random.Generator, share: float = 1.0) -> np.ndarray:
    """Keep each molecule with the probability that brings its cell to ``depth``, times ``share``."""
    whole = np.floor(counts.data + rng.random(counts.nnz)).astype(np.int64)  # ambient-corrected counts are fractional
    keep = share * np.repeat(np.minimum(1, depth / row_sums(counts)), np.diff(counts.indptr))
    thinned = rng.binomial(whole, keep).astype(np.float32)
    return sparse.csr_matrix((thinned, counts.indices, counts.indptr), counts.shape).toarray()


class Scorer:
    """Compares populations at one depth, as log(1 + counts) on principal components of the training cells."""

    def __init__(self, fold: Fold, target: Target, seed: int) -> None:
        self.fold, self.target, self._seed = fold, target, seed
        rng, totals = np.random.default_rng([seed, 1]), row_sums(target.counts)
        self.depth = min(float(np.percentile(totals[rows], 10)) for rows in (target.earlier, target.held, target.later))
        training = np.log1p(thin(target.counts[at_most(target.training, PCA_CELLS, rng)], self.depth, rng))
        n_pcs = min(30 if fold.strict else 50, *training.shape)
        self._basis = PCA(n_pcs, svd_solver="randomized", random_state=0).fit(training)
        self._held = at_most(target.held, N_CELLS, rng)
        self._real = self._project(thin(target.counts[self._held], self.depth, rng))

    def _project(self, counts: np.ndarray) -> np.ndarray:
        return self._basis.transform(np.log1p(counts, dtype=np.float32))

    def score(self, prediction: Prediction) -> dict[tuple[str, str], float]:
        """Return each (space, metric)'s value."""
        predicted = self._project(prediction.counts(self.depth, np.random.default_rng([self._seed, 2])))
        scores = _in_genes(self._real, predicted)
        if prediction.latent is not None and prediction.embedding is not None:
            scores |= self.score_latent(prediction.latent, prediction.embedding)
        return scores if prediction.band is None else scores | self._score_band(*prediction.band)

    def _score_band(self, mean: np.ndarray, low: np.ndarray, high: np.ndarray) -> dict[tuple[str, str], float]:
        real, scored = normalised(self.target.counts[self.target.held], mean.sum()).mean(axis=0).A1, mean > LEAST_MEAN
        return {
            ("genes", "interval_coverage"): float(((low <= real) & (real <= high))[scored].mean()),
            ("genes", "interval_width"): float(np.median((high - low)[scored] / mean[scored])),
        }

    def score_latent(self, latent: np.ndarray, embedding: np.ndarray) -> dict[tuple[str, str], float]:
        """Score in a model's own latent, standardised by the training cells or, as in the paper, the left-out."""
        real = embedding[self._held]
        scale = np.sqrt(embedding[self.fold.training].var(axis=0).mean()) if self.fold.strict else real.std(axis=0)
        real, latent = ((z - real.mean(axis=0)) / np.maximum(scale, 1e-12) for z in (real, latent))
        return {
            ("latent", "energy"): metrics.energy_distance(real, latent),
            ("latent", "w2"): metrics.wasserstein(real, latent, max_cells=1000),
            ("latent", "mmd_polynomial"): metrics.mmd(real, latent, "polynomial"),
            ("latent", "mean_distance"): metrics.mean_distance(real, latent),
        }

    def noise_floor(self) -> dict[tuple[str, str], float]:
        """Score one half of the real cells against the other."""
        return _in_genes(*np.array_split(self._real, 2))


def _in_genes(real: np.ndarray, predicted: np.ndarray) -> dict[tuple[str, str], float]:
    # Coverage rises with the number of predicted cells, so every method is given as many as there are real ones.
    density, coverage = metrics.density_and_coverage(real, predicted[: len(real)], min(10, len(real) - 1), None)
    return {
        ("genes", "energy"): metrics.energy_distance(real, predicted),
        ("genes", "mmd_rbf"): metrics.mmd(real, predicted),
        ("genes", "mean_distance"): metrics.mean_distance(real, predicted),
        ("genes", "density"): density,
        ("genes", "coverage"): coverage,
    }
