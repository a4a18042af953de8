"""Genes that a VAE never saw, read out from its frozen latent space."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.cluster import MiniBatchKMeans
from sklearn.utils.extmath import randomized_svd

from flatscvi._checks import find_column, obs_column
from flatscvi._counts import membership, row_sums
from flatscvi._progress import if_slow
from flatscvi.experiment import Counts, Decoder, TimeAxis
from flatscvi.expression._offsets import batch_effects, strata
from flatscvi.expression._residuals import by_time, log_residual

MAX_CELLS = 20_000
N_PROGRAMMES = 32
N_POOLS = 800  # of neighbouring cells, whose summed counts the regression is fitted to
CHUNK_GENES, CHUNK_CELLS = 1000, 4000
MAX_STEPS = 30
_PER_GENE = ("places", "weights", "theta", "offsets")


@dataclass(frozen=True)
class Readout:
    """A Poisson regression of each further gene on the decoder's programmes: the main axes of its log expression.

    A gene's prior is that it varies along them as the decoder's own genes do. Counts are relative to the total of those
    genes. All fields are built-in types and arrays, since they are saved.
    """

    genes: np.ndarray  # all of the data's, in order
    layer: str | None  # where their counts were
    places: np.ndarray  # in `genes`, of those that are read out
    centre: np.ndarray  # the mean of the decoder's log shares
    axes: np.ndarray  # its genes × programmes
    weights: np.ndarray  # (1 + programmes) × genes
    theta: np.ndarray
    offsets: np.ndarray  # batches × genes
    residuals: dict[Any, np.ndarray]  # by time label

    @classmethod
    def fit(cls, vae: Decoder, counts: Counts, z: np.ndarray, places: np.ndarray) -> Self:
        """Fit the genes at ``places`` among those of ``counts``, whose cells are at ``z``."""
        rng, own = np.random.default_rng(0), counts.places_of(pd.Index(vae.get_var_names()))
        cells = np.sort(rng.permutation(counts.among(np.arange(len(z))))[:MAX_CELLS])
        blocks = [(block[:, places], row_sums(block[:, own])) for _, block in counts.blocks(cells)]
        observed, depths = sparse.vstack([b for b, _ in blocks]).tocsc(), np.concatenate([d for _, d in blocks]) + 1e-9
        z, rows = z[cells].astype(np.float32), counts.rows[cells]

        logs = _log_shares(vae, z[:: 1 + len(z) // CHUNK_CELLS])
        axes = randomized_svd(logs - (centre := logs.mean(axis=0)), min(N_PROGRAMMES, *logs.shape), random_state=0)[2]
        axes = axes.T / np.float32(np.sqrt(len(own)))
        features = _features(vae, z, centre, axes)

        batch, time, labels = np.zeros(len(z), int), np.zeros(len(z)), {}
        if len(vae.batches) > 1:
            batch = pd.Index(vae.batches).get_indexer(
                obs_column(counts.adata, vae.get_setup_arg("batch_key")).iloc[rows]
            )
        if vae.time_residuals and (column := find_column(counts.adata, vae.get_setup_arg("time_key"))) is not None:
            axis = TimeAxis.from_column(column, vae.get_setup_arg("time_map"))
            time, labels = axis.times_of(column.iloc[rows]), axis.points
        batch = np.where(batch < 0, len(vae.batches), batch)  # a query's own
        design = _Design(
            features, depths, batch, len(vae.batches) + 1, strata(time, batch[:, None]), by_time(time, rng), z
        )
        parts = [
            design.fit(observed[:, at : at + CHUNK_GENES].tocsr())
            for at in if_slow(range(0, len(places), CHUNK_GENES), "Reading out genes")
        ]
        weights, theta, offsets, residuals = (np.concatenate(part, axis=-1) for part in zip(*parts, strict=True))
        by_label = {label: residuals[list(design.times).index(t)] for label, t in labels.items() if t in design.times}
        genes = np.array(counts.genes, dtype=object)
        return cls(genes, counts.layer, places, centre, axes, weights, theta, offsets[:-1], by_label)

    def of(self, chosen: np.ndarray) -> Self:
        """Return the read-out of some of its genes."""
        residuals = {label: values[chosen] for label, values in self.residuals.items()}
        return replace(self, residuals=residuals, **{name: getattr(self, name)[..., chosen] for name in _PER_GENE})

    def shares(self, vae: Decoder, z: np.ndarray, batch: np.ndarray) -> np.ndarray:
        """Return points × genes: mean counts over the total of the VAE's genes, in the batches of these codes."""
        offsets = np.pad(self.offsets, ((0, len(vae.batches) - len(self.offsets)), (0, 0)))  # a query's have none
        return np.exp(np.minimum(_features(vae, z, self.centre, self.axes) @ self.weights + offsets[batch], 10))

    def rates(self, log_rates: np.ndarray) -> np.ndarray:
        """Turn rates of change of the logs of the VAE's genes, in its largest batch, into those of these genes."""
        return log_rates @ self.axes @ self.weights[1:]


def _log_shares(vae: Decoder, z: np.ndarray) -> np.ndarray:
    return np.log(vae.decode(z, library_size=1.0) + np.float32(1e-20))


def _features(vae: Decoder, z: np.ndarray, centre: np.ndarray, axes: np.ndarray) -> np.ndarray:
    scores = [(_log_shares(vae, z[at : at + CHUNK_CELLS]) - centre) @ axes for at in range(0, len(z), CHUNK_CELLS)]
    return np.column_stack([np.ones(len(z), np.float32), np.concatenate(scores)])


class _Design:
    """What the regressions of all genes share."""

    def __init__(
        self,
        features: np.ndarray,
        depths: np.ndarray,
        batch: np.ndarray,
        n_batches: int,
        stratum: np.ndarray,
        times: dict[float, np.ndarray],
        z: np.ndarray,
    ) -> None:
        self.features, self.depths, self.batch, self.n_batches, self.times = features, depths, batch, n_batches, times
        self.groups, group = np.unique(np.column_stack([stratum, batch]), axis=0, return_inverse=True)
        self.by_group = membership(group.ravel())
        pools = MiniBatchKMeans(min(N_POOLS, len(z)), init="random", n_init=1, max_iter=5, random_state=0)
        self.pool = np.unique(pools.fit_predict(z), return_inverse=True)[1]
        self.by_pool = by_pool = membership(self.pool)
        self.pooled = (by_pool @ (depths[:, None] * features) / (by_pool @ depths)[:, None]).astype(np.float32)
        self.exposure = self.by_pool @ sparse.csr_array((depths, (range(len(z)), batch)), (len(z), n_batches))

    def fit(self, counts: sparse.csr_matrix) -> tuple[np.ndarray, ...]:
        """Return some genes' weights, inverse dispersions, batch offsets and time residuals."""
        sums, totals = (self.by_group @ counts).toarray(), self.by_group @ self.depths
        offsets = batch_effects(sums, totals, self.groups, [self.n_batches])[0]
        weights = _poisson_regression(self.pooled, (self.by_pool @ counts).toarray(), self.exposure @ np.exp(offsets))

        rows = np.concatenate(list(self.times.values()))
        depths, pool = self.depths[rows].astype(np.float32), self.pool[rows]
        effects = np.exp(offsets)[self.batch[rows]]
        shares = np.exp(np.minimum(self.features[rows] @ weights, 10)) * effects
        # A pool's mean is above the mean at its centre.
        excess = (depths @ shares) / (depths @ (np.exp(self.pooled @ weights)[pool] * effects))
        weights[0], shares = weights[0] - np.log(excess), shares / excess

        parts = np.split(shares, np.cumsum([len(own) for own in self.times.values()])[:-1])
        found = [
            log_residual(counts[own], self.depths[own], p) for own, p in zip(self.times.values(), parts, strict=True)
        ]
        means = shares * depths[:, None]
        dispersion = (np.square(counts[rows].toarray() - means) - means).sum(axis=0) / (
            np.square(means).sum(axis=0) + 1
        )
        return weights, 1 / np.clip(dispersion, 1e-3, 20), offsets, np.array(found)


def _poisson_regression(x: np.ndarray, counts: np.ndarray, exposure: np.ndarray) -> np.ndarray:
    """Return features × genes by Newton's method, under a unit normal prior on all but the first, the intercept."""
    counts = (counts + 0.1 * exposure / exposure.sum(axis=0)).astype(np.float32)  # a gene that is never seen is rare
    exposure, n = exposure.astype(np.float32), x.shape[1]
    precision, products = np.append(0, np.ones(n - 1)), (x[:, :, None] * x[:, None]).reshape(len(x), -1)
    weights, active = np.zeros((n, counts.shape[1]), np.float32), np.arange(counts.shape[1])
    weights[0] = np.log(counts.sum(axis=0) / exposure.sum(axis=0))
    for _ in range(MAX_STEPS):
        means = exposure[:, active] * np.exp(x @ weights[:, active])
        gradient = (counts[:, active] - means).T @ x - precision * weights[:, active].T
        step = np.linalg.solve((means.T @ products).reshape(-1, n, n) + np.diag(precision), gradient[..., None])[..., 0]
        rise = (x @ step.T.astype(np.float32)).max(axis=0)
        weights[:, active] += step.T / np.maximum(1, rise / 2)  # the exponential would overshoot
        if not len(active := active[(step * gradient).sum(axis=1) > 0.05]):
            break
    return weights
