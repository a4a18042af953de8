"""Genes along the flow: how fast they change, their trends along a lineage, and which foretell a fate."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from flatscvi._checks import fits_in_memory, one_of, positions, whole
from flatscvi._counts import normalised
from flatscvi.flow import DEFAULT_DIFFUSION, Course, LatentFlowModel
from flatscvi.tl._fates import fate_probabilities, final_clusters, offspring
from flatscvi.tl._join import Join, clusters
from flatscvi.transport import systematic_sample


def gene_velocity(
    flow: LatentFlowModel, vae: Any, indices: Any = None, gene_list: Sequence[str] | None = None, condition: Any = None
) -> pd.DataFrame:
    """Return cells × genes: the change per unit of time of each mean count, at the reference library size.

    It is the cell's latent velocity, passed through the decoder in the cell's own batch. ``indices`` are among the
    flow's training cells, and ``condition`` puts them all in one arm.
    """
    join = Join(flow, vae)
    cells, rows = join.cells, positions(indices, join.cells.index)
    genes = positions(gene_list, join.genes, "genes")
    fits_in_memory((len(rows), len(genes)), 4, "Choose fewer cells with `indices`, or fewer genes with `gene_list`.")
    velocity = flow.evaluate(flow.dynamics.velocity, cells.z[rows], cells.time[rows], cells.condition[rows], condition)
    change = vae.decode_velocity(cells.z[rows], velocity, genes, join.covariates_of(rows))
    return pd.DataFrame(change, cells.index[rows], join.genes[genes], copy=False)


def lineage_labels(flow: LatentFlowModel, course: Course, cluster_key: str | None, fate: Any) -> pd.Categorical | None:
    """Return the cells' clusters, once it is sure that ``fate`` is one of the arm's. None stands for all cells."""
    if (cluster_key is None) != (fate is None):
        raise ValueError("Give both `cluster_key` and `fate` for one lineage, or neither for all cells.")
    if cluster_key is None:
        return None
    labels = clusters(flow, cluster_key)
    one_of("fate", fate, list(labels[course.populations[-1]].unique()), "A fate is a cluster of the last time point.")
    return labels


def _lineage_weights(
    flow: LatentFlowModel, cluster_key: str | None, fate: Any, condition: Any, diffusion: float, seed: int | None
) -> tuple[Course, dict[int, np.ndarray]]:
    """Return the arm, and for each time point each cell's number of descendants with the fate (or 1, with none)."""
    course = flow.dynamics.design.course(condition)
    if (labels := lineage_labels(flow, course, cluster_key, fate)) is None:
        return course, {k: np.ones(len(rows)) for k, rows in enumerate(course.populations)}
    found = offspring(flow.get_lineage(condition, diffusion, seed), labels, pd.Index([fate]))
    if not all(weights.any() for weights in found.values()):
        raise ValueError(f"Fate {fate!r} has no ancestors at some time points: its group was not sampled there.")
    return course, {k: weights[:, 0] for k, weights in found.items()}


def gene_trends(
    flow: LatentFlowModel,
    vae: Any,
    gene_list: Sequence[str] | None = None,
    cluster_key: str | None = None,
    fate: Any = None,
    times: Sequence[Any] | int = 50,
    condition: Any = None,
    diffusion: float = DEFAULT_DIFFUSION,
    n_cells: int = 500,
    seed: int | None = 0,
) -> pd.DataFrame:
    """Return times × genes: mean counts, at the reference library size, along a lineage over continuous time.

    The VAE shrinks noisy cells towards their neighbours, so lineages part a little less than their observed means do.

    Parameters
    ----------
    flow, vae
        The trained flow, and the model that gave its embedding.
    gene_list
        By default all genes.
    cluster_key, fate
        The lineage: the ancestors of this cluster of the last time point. By default all cells.
    times
        The times, or how many evenly spaced ones, to which the observed times are added.
    condition, diffusion, seed
        As for :func:`fate_probabilities`.
    n_cells
        Cells followed from each time point.
    """
    join, rng = Join(flow, vae), np.random.default_rng(seed)
    genes = positions(gene_list, join.genes, "genes")
    course, weights = _lineage_weights(flow, cluster_key, fate, condition, diffusion, seed)
    if isinstance(times, int):
        times = np.union1d(
            np.linspace(course.times[0], course.times[-1], whole("times", times, 2)), course.times
        ).tolist()
    grid = np.unique([course.check(flow.axis.resolve(time)) for time in times])
    trends = np.zeros((len(grid), len(genes)))
    for k, start in enumerate(course.times):  # each time point's cells count for less the further they are pushed
        nearness = np.interp(grid, course.times, np.arange(len(course.times)) == k)
        chosen, repeats = np.unique(systematic_sample(weights[k], whole("n_cells", n_cells), rng), return_counts=True)
        rows = course.populations[k][chosen]
        for stops in (
            np.flatnonzero((nearness > 0) & (grid >= start)),
            np.flatnonzero((nearness > 0) & (grid < start))[::-1],
        ):
            path = flow.get_trajectories(join.cells.z[rows], [start, *grid[stops]], condition)[1:].astype(np.float32)
            for stop, z in zip(stops, path, strict=True):
                means = vae.decode(z, seed=k, covariates_of=join.covariates_of(rows), posterior_spread=True)[:, genes]
                trends[stop] += nearness[stop] * (repeats @ means) / n_cells
    return pd.DataFrame(trends, pd.Index(grid, name="time"), join.genes[genes])


def mean_counts(join: Join, rows: np.ndarray, weights: np.ndarray, genes: np.ndarray) -> np.ndarray:
    """Return the weighted mean of cells' observed counts, each scaled to the reference library size."""
    depth = join.vae.reference_library_size
    return sum(weights[part] @ normalised(block, depth) for part, block in join.counts(rows))[genes] / weights.sum()  # type: ignore[index]


def observed_trends(
    flow: LatentFlowModel,
    vae: Any,
    gene_list: Sequence[str] | None = None,
    cluster_key: str | None = None,
    fate: Any = None,
    condition: Any = None,
    diffusion: float = DEFAULT_DIFFUSION,
    seed: int | None = 0,
) -> pd.DataFrame:
    """Return what :func:`gene_trends` should pass through: the lineage's mean observed counts at each time point."""
    join = Join(flow, vae)
    genes = positions(gene_list, join.genes, "genes")
    course, weights = _lineage_weights(flow, cluster_key, fate, condition, diffusion, seed)
    means = [mean_counts(join, rows, weights[k], genes) for k, rows in enumerate(course.populations)]
    return pd.DataFrame(means, pd.Index(course.times, name="time"), join.genes[genes])


def driver_genes(
    flow: LatentFlowModel,
    vae: Any,
    cluster_key: str,
    fates: Sequence[Any] | None = None,
    time_window: tuple[Any, Any] | None = None,
    condition: Any = None,
    diffusion: float = DEFAULT_DIFFUSION,
    seed: int | None = 0,
) -> pd.DataFrame:
    """Rank genes by how well their observed expression foretells each fate.

    The score is the correlation of log-normalised counts with the fate's probability, among cells of the same time,
    arm and group. So a gene that only rises with time scores nothing. It shows association, not cause.

    Parameters
    ----------
    flow, vae
        The trained flow, and the model that gave its embedding.
    cluster_key, fates
        The ``obs`` column of clusters, and which of the last time point's to rank genes for. By default all.
    time_window
        The first and last time of the cells to use. By default all; an early window finds genes that act early.
    condition, diffusion, seed
        As for :func:`fate_probabilities`.

    Returns
    -------
    A row per ``fate`` and ``gene``, with its ``correlation`` and its ``rank`` from 1, best first.
    """
    join, design = Join(flow, vae), flow.dynamics.design
    cells, known = join.cells, list(final_clusters(flow, clusters(flow, cluster_key)))
    fates = known if fates is None else np.atleast_1d(np.asarray(fates, dtype=object)).tolist()
    for fate in fates:
        one_of("fates", fate, known, "A fate is a cluster of the last time point.")
    rows = (
        np.arange(len(cells.z)) if condition is None else np.sort(np.concatenate(design.course(condition).populations))
    )
    low, high = (-np.inf, np.inf) if time_window is None else sorted(map(flow.axis.resolve, time_window))
    inside = (cells.time[rows] >= low) & (cells.time[rows] <= high)
    if not inside.any():
        raise ValueError(f"No cells were observed from time {low:g} to {high:g}. {flow.axis.describe()}")
    rows, chance = (
        rows[inside],
        fate_probabilities(flow, cluster_key, diffusion, condition, seed)[fates].to_numpy()[inside],
    )

    strata = pd.DataFrame({name: getattr(cells, name)[rows] for name in ("time", "condition", "group")})
    stratum = strata.groupby(list(strata), dropna=False, sort=False).ngroup().to_numpy()
    member, sizes = (
        sparse.csc_matrix((np.ones(len(rows)), (stratum, np.arange(len(rows))))),
        np.bincount(stratum)[:, None],
    )
    chance = chance - (member @ chance / sizes)[stratum]
    products, sums, squares = (np.zeros((n, len(join.genes))) for n in (len(fates), len(sizes), 1))
    for part, block in join.counts(rows):
        logged = normalised(block, vae.reference_library_size).log1p().astype(float)
        products += chance[part].T @ logged
        sums += (member[:, part] @ logged).toarray()
        squares += np.ones(logged.shape[0]) @ logged.power(2)
    variance = np.maximum(squares - (sums**2 / sizes).sum(axis=0), 0) * (chance**2).sum(axis=0)[:, None]
    correlation = products / np.sqrt(np.maximum(variance, 1e-12))

    order = np.argsort(-correlation, axis=1, kind="stable")
    columns = {
        "fate": np.repeat(np.array(fates, dtype=object), order.shape[1]),
        "gene": join.genes[order.ravel()],
        "correlation": np.take_along_axis(correlation, order, axis=1).ravel(),
        "rank": np.tile(np.arange(1, order.shape[1] + 1), len(fates)),
    }
    return pd.DataFrame(columns)
