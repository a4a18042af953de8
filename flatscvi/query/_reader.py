"""Encoding cells of another batch, with other genes, and noticing those that the model cannot explain."""

from collections.abc import Iterator
from functools import cache
from math import ceil
from typing import Any

import numpy as np
from anndata import AnnData

from flatscvi._checks import some
from flatscvi._progress import if_slow
from flatscvi.experiment import Join
from flatscvi.query._genes import Source
from flatscvi.query._misfit import ALLIES, misfit

CHUNK_CELLS, CHUNK_ENTRIES = 3000, 20_000_000  # random cells of a sample, which are judged together
IMPUTING_ROUNDS, AVERAGED_ROUNDS = 6, 5  # each draw adds noise, which the mean takes out
UNSEEN_COUNTS = 20  # expected of a gene that a sample never shows, from which it is taken to be missing
USUAL_SHARE = 0.98  # of the reference's own cells, whose misfit is under the bar


class Reader:
    """Encodes a query's counts as they are. Centring them, as scArches does, would take their time away."""

    def __init__(self, join: Join, query: AnnData, layer: str | None, rng: np.random.Generator) -> None:
        self._join, self._parts, self._rng, self._n_cells = join, join.parts, rng, query.n_obs
        self._sources = [Source(part, query, layer) for part in self._parts]
        self._has = np.concatenate([source.has for source in self._sources])
        if not self._has.any():
            raise ValueError(f"The query has none of the model's modalities, {some(join.model.modalities)}.")
        self._edges = np.cumsum([len(source.has) for source in self._sources])[:-1]
        self._chunk = min(CHUNK_CELLS, max(CHUNK_CELLS // 10, CHUNK_ENTRIES // len(self._has)))
        self._usual = cache(self._reference_misfit)

    def _decode(
        self, z: np.ndarray, counts: np.ndarray, has: np.ndarray, like: Any = None, **options: Any
    ) -> np.ndarray:
        """Decode every gene, at the depth that each cell shows in those that it has."""
        blocks, z = [], z.astype(np.float32)
        for part, own, known in zip(
            self._parts, np.split(counts, self._edges, 1), np.split(has, self._edges), strict=True
        ):
            shares = part.vae.decode(z, library_size=1.0, covariates_of=like)
            depth = own @ known / (shares @ known + 1e-30) + 1e-12
            blocks.append(part.vae.decode(z, library_size=depth, **options) if options else shares * depth[:, None])
        return np.hstack(blocks)

    def _encode(self, counts: np.ndarray, has: np.ndarray) -> np.ndarray:
        """Encode cells. The genes that they lack are drawn from the decoder, in turns, since zeros would mislead."""
        found = [self._join.model.encode(counts)]
        for _ in range(IMPUTING_ROUNDS * any(known.any() and not known.all() for known in np.split(has, self._edges))):
            drawn = self._decode(found[-1], counts, has, sample_counts=True, seed=self._rng)
            found.append(self._join.model.encode(np.where(has, counts, drawn)))
        return np.mean(found[-AVERAGED_ROUNDS:], axis=0)

    def _misfit(self, z: np.ndarray, counts: np.ndarray, means: np.ndarray, has: np.ndarray) -> np.ndarray:
        """Return each cell's mean over its modalities, so that a few deeply counted proteins don't decide alone."""
        scores = np.full((len(self._parts), len(z)), np.nan)
        for found, features in zip(scores, np.split(np.arange(len(has)), self._edges), strict=True):
            own, expected = (values[:, features[has[features]]] for values in (counts, means))
            cells = own.any(axis=1)
            found[cells] = misfit(z[cells], own[cells], expected[cells])
        return np.nanmean(scores, axis=0)

    def _reference_misfit(self, n_cells: int) -> np.ndarray:
        """Return that of the reference's cells, in the query's genes, judged ``n_cells`` at a time."""
        cells, has = self._rng.permutation(len(self._join.cells.z))[: self._chunk], self._has
        counts = np.hstack([np.vstack([block.toarray() for _, block in part.counts(cells)]) for part in self._parts])
        cells, counts = cells[counts @ has > 0], counts[counts @ has > 0]
        means = self._decode(z := self._join.cells.z[cells], counts, has, self._join.covariates_of(cells))
        parts = np.array_split(np.arange(len(cells)), max(1, len(cells) // n_cells))
        return np.concatenate([self._misfit(z[part], counts[part], means[part], has) for part in parts])

    def read(self, samples: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return all the samples' latent points, which are NaN without counts, and which cells fit badly."""
        z, fits_badly = np.full((self._n_cells, self._join.model.n_latent), np.nan), np.ones(self._n_cells, bool)
        for cells in if_slow(samples, "Encoding samples"):
            for rows, points, scores in self._read(cells):
                z[rows], fits_badly[rows] = points, self._over_bar(scores)
        if np.isnan(z).all():
            raise ValueError("No cell of the query has any counts in the model's genes.")
        return z, fits_badly

    def _over_bar(self, scores: np.ndarray) -> np.ndarray:
        """Return which cells' misfit is over the bar.

        A decoder fits all new cells worse than those it was trained on, so the bar moves up with their median. It
        follows only until that has doubled, or a sample that is mostly of a new type would pass.
        """
        if not self._join.has_counts:
            return np.zeros(len(scores), bool)
        usual = self._usual(2 ** round(np.log2(max(len(scores), 2 * ALLIES))))
        median, bar = np.quantile(usual, [0.5, USUAL_SHARE])
        return scores - bar > np.clip(np.median(scores) - median, 0, median)

    def _read(self, cells: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield random chunks of one sample: the cells that have counts, their latent points, and their misfit."""
        for rows in map(np.sort, np.array_split(self._rng.permutation(cells), ceil(len(cells) / self._chunk))):
            counts = np.hstack([source.read(rows) for source in self._sources])
            rows, counts, has = rows[counts.any(axis=1)], counts[counts.any(axis=1)], self._has
            if not len(rows):
                continue
            means = self._decode(z := self._encode(counts, has), counts, has)
            if (is_padding := has & ~counts.any(axis=0) & (means.sum(axis=0) > UNSEEN_COUNTS)).any():
                means = self._decode(z := self._encode(counts, has := has & ~is_padding), counts, has)
            yield rows, z, self._misfit(z, counts, means, has)
