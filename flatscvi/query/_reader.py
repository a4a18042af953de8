"""Encoding cells of another batch, with other genes, and noticing those that the model cannot explain."""

from collections.abc import Iterator
from functools import cache
from math import ceil

import numpy as np
from anndata import AnnData
from scipy import sparse
from sklearn.preprocessing import normalize

from flatscvi._neighbours import nearest
from flatscvi.experiment import Counts, Join
from flatscvi.expression import log_residual
from flatscvi.query._genes import match_genes

CHUNK_CELLS = 3000  # random cells of a sample, which are judged together
FITTING_ROUNDS = 2
IMPUTING_ROUNDS = 4
MAX_EFFECT = 1.0  # of a batch on a gene's log. A new type's markers are far beyond, so it can't pass for a batch.
SHIFTED_CELLS = 200
UNSEEN_COUNTS = 20  # expected of a gene that a sample never shows, from which it is taken to be missing
NEIGHBOURS, ALLIES = 40, 8
USUAL_SHARE = 0.98  # of the reference's own cells, whose misfit is under the bar
MAX_ALLOWANCE = 1.6  # by which the bar rises for a sample whose better cells fit worse than the reference's


def _misfit(z: np.ndarray, counts: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return how far each cell departs from its decoded mean in the same way as some of its neighbours.

    Noise is a cell's own, but a type that the decoder cannot make misses in the same genes in all its cells.
    """
    if len(z) <= ALLIES:
        return np.zeros(len(z))
    mean = shares * (counts.sum(axis=1, keepdims=True) / shares.sum(axis=1, keepdims=True))
    residuals, near = (
        normalize(np.arcsinh((counts - mean) / np.sqrt(mean + mean**2 / 2 + 0.02))),
        nearest(z, NEIGHBOURS)[1],
    )
    cosines = np.take_along_axis(residuals @ residuals.T, near, axis=1)
    allies = np.argsort(cosines, axis=1)[:, -ALLIES:]
    own = np.take_along_axis(cosines, allies, axis=1).mean(axis=1)
    return (own + 2 * own[np.take_along_axis(near, allies, axis=1)].mean(axis=1)) / 3


class Reader:
    """Reads a query's counts with a reference's VAE."""

    def __init__(self, join: Join, query: AnnData, layer: str | None, rng: np.random.Generator) -> None:
        self._join, self._vae, self._rng, rows = join, join.vae, rng, np.arange(query.n_obs)
        self._places = match_genes(join.genes, query.var)
        usual = None if layer else Counts.find(query, rows, [join.vae.get_setup_arg("layer"), None, "counts"])
        self._counts = usual or Counts.checked(query, rows, layer)
        self._usual = cache(self._reference_misfit)

    def _reference_misfit(self, n_cells: int) -> np.ndarray:
        """Return that of the reference's cells, in the query's genes, judged ``n_cells`` at a time."""
        join, has = self._join, self._places >= 0
        cells = self._rng.permutation(len(join.cells.z))[:CHUNK_CELLS]
        z, counts = (
            join.cells.z[cells].astype(np.float32),
            np.vstack([b[:, has].toarray() for _, b in join.counts(cells)]),
        )
        shares = self._vae.decode(z, covariates_of=join.covariates_of(cells))[:, has]
        parts = np.array_split(np.arange(len(cells)), max(1, len(cells) // n_cells))
        return np.concatenate([_misfit(z[part], counts[part], shares[part]) for part in parts])

    def _dense(self, cells: np.ndarray) -> np.ndarray:
        blocks = [block[:, np.maximum(self._places, 0)] for _, block in self._counts.blocks(cells)]
        return sparse.vstack(blocks).toarray() * (self._places >= 0)

    def _encode(self, counts: np.ndarray, has: np.ndarray) -> np.ndarray:
        """Encode cells. The genes that they lack are drawn from the decoder, in turns, since zeros would mislead."""
        found = [self._vae.encode(counts)]
        for _ in range(0 if has.all() else IMPUTING_ROUNDS):
            depth = counts[:, has].sum(axis=1) / self._vae.decode(found[-1], library_size=1.0)[:, has].sum(axis=1)
            drawn = self._vae.decode(found[-1], library_size=depth + 1e-3, sample_counts=True, seed=self._rng)
            found.append(self._vae.encode(np.where(has, counts, drawn)))
        return np.mean(found[-2:], axis=0)

    def _explain(self, counts: np.ndarray, batch: np.ndarray, has: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z = self._encode(counts / np.exp(batch), has)
        return z, normalize(self._vae.decode(z) * has, "l1")

    def _beside_latent(self, effect: np.ndarray, z: np.ndarray, has: np.ndarray) -> np.ndarray:
        """Return a log effect on genes, less what a shift of all these cells in the latent space would do."""
        if MODE != "proj":
            return effect * (MODE == "full")
        steps = 0.1 * self._join.experiment.scale * np.eye(z.shape[1] + 1, z.shape[1], -1, np.float32)
        here, *there = (self._vae.decode(z[:SHIFTED_CELLS] + step).mean(axis=0) + 1e-9 for step in steps)
        axes, weight = np.column_stack([np.ones(len(here)), *np.log(there / here)]), has * np.sqrt(here / (1 + here))
        return (effect - axes @ np.linalg.lstsq(axes * weight[:, None], effect * weight)[0]).astype(np.float32)

    def read(self, samples: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return all the samples' latent points, which are NaN without counts, and which cells fit badly."""
        z, misfit = np.full((n := len(self._counts.rows), self._vae.n_latent), np.nan), np.full(n, np.inf)
        for cells in samples:
            for rows, points, scores in self._read(cells):
                z[rows], misfit[rows] = points, self._excess(scores)
        if np.isnan(z).all():
            raise ValueError("No cell of the query has any counts in the model's genes.")
        return z, misfit > 1

    def _excess(self, misfit: np.ndarray) -> np.ndarray:
        """Return some cells' misfit over the bar. That rises if even their better cells fit worse than is usual."""
        if not self._join.has_counts:
            return 0 * misfit
        usual = self._usual(2 ** round(np.log2(max(len(misfit), NEIGHBOURS))))
        DUMP.append((misfit, usual))
        allowance = np.clip(np.quantile(misfit, 0.25) / max(np.quantile(usual, 0.25), 1e-6), 1, MAX_ALLOWANCE)
        return misfit / (allowance * np.quantile(usual, USUAL_SHARE))

    def _read(self, cells: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield random chunks of one sample: the cells that have counts, their latent points, and their misfit.

        Its batch effect is what the latent space cannot explain of its better cells. Learning it as scArches does would
        centre the sample, and so take its time away.
        """
        effect = batch = np.zeros(len(self._places), np.float32)
        has, rounds = self._places >= 0, FITTING_ROUNDS
        for rows in map(np.sort, np.array_split(self._rng.permutation(cells), ceil(len(cells) / CHUNK_CELLS))):
            counts = self._dense(rows)
            rows, counts = rows[counts.any(axis=1)], counts[counts.any(axis=1)]
            if not len(rows):
                continue
            for is_last in [False] * rounds + [True]:
                z, shares = self._explain(counts, batch, has)
                scores = _misfit(z, counts[:, has], (shares * np.exp(effect))[:, has])
                if not is_last:
                    has = has & (counts.any(axis=0) | (counts.sum(axis=1) @ shares < UNSEEN_COUNTS))
                    better = self._rng.permutation(np.flatnonzero(scores <= np.median(scores)))
                    found = log_residual(sparse.csr_matrix(counts[better]), counts[better].sum(axis=1), shares[better])
                    effect = np.clip(found, -MAX_EFFECT, MAX_EFFECT)
                    batch = self._beside_latent(effect, z[better], has)
            rounds = 0
            DUMP.append(rows)
            yield rows, z, scores


DUMP = []
MODE = "proj"
