"""Genes along the flow: how fast they change, their trends along a lineage, and which foretell a fate."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from flatscvi._checks import fits_in_memory, one_of, positions, whole
from flatscvi._counts import normalised
from flatscvi.experiment import Course, Decoder, SmoothDecoder
from flatscvi.lineage import Flow
from flatscvi.tl._fates import fate_probabilities, final_clusters, one_hot
from flatscvi.tl._models import clusters, joined
from flatscvi.transport import systematic_sample


def gene_velocity(
    flow: Flow, vae: SmoothDecoder, indices: Any = None, gene_list: Sequence[str] | None = None, condition: Any = None
) -> pd.DataFrame:
    """Return how fast each gene changes in each cell: its latent velocity, decoded in its own batch.

    Parameters
    ----------
    flow, vae
        The trained flow, and the model that gave its embedding.
    indices
        Names, positions or a mask of the flow's cells. By default all.
    gene_list
        By default all genes.
    condition
        Put all the cells in this arm.

    Returns
    -------
    Cells × genes: the change per unit of time of each mean count, at the reference library size.

    Examples
    --------
    >>> tl.gene_velocity(flow, vae, gene_list=["gene_0", "gene_1"]).shape
    (600, 2)
    """
    join = joined(flow, vae)
    cells, rows = join.cells, positions(indices, join.cells.index)
    genes = positions(gene_list, join.genes, "genes")
    fits_in_memory((len(rows), len(genes)), 4, "Choose fewer cells with `indices`, or fewer genes with `gene_list`.")
    velocity = flow.experiment.evaluate_cells(flow.dynamics.velocity, rows, condition=condition)
    change = vae.decode_velocity(cells.z[rows], velocity, gene_list=genes, covariates_of=join.covariates_of(rows))
    return pd.DataFrame(change, cells.index[rows], join.genes[genes], copy=False)


def lineage_labels(flow: Flow, course: Course, cluster_key: str | None, fate: Any) -> pd.Categorical | None:
    """Return the cells' clusters, once it is sure that ``fate`` is one of the arm's. None stands for all cells."""
    if (cluster_key is None) != (fate is None):
        raise ValueError("Give both `cluster_key` and `fate` for one lineage, or neither for all cells.")
    if cluster_key is None:
        return None
    labels = clusters(flow, cluster_key)
    one_of("fate", fate, list(labels[course.populations[-1]].unique()), "A fate is a cluster of the last time point.")
    return labels


def _lineage_weights(
    flow: Flow, cluster_key: str | None, fate: Any, condition: Any, diffusion: float | None, seed: int | None
) -> tuple[Course, dict[int, np.ndarray]]:
    """Return the arm, and for each time point each cell's number of descendants with the fate (or 1, with none)."""
    course = flow.experiment.course(condition)
    if (labels := lineage_labels(flow, course, cluster_key, fate)) is None:
        return course, {k: np.ones(len(rows)) for k, rows in enumerate(course.populations)}
    lineage = flow.get_lineage(condition, diffusion=diffusion, seed=seed)
    found = lineage.offspring(one_hot(labels[course.populations[-1]], pd.Index([fate])))
    if not all(weights.any() for weights in found.values()):
        raise ValueError(f"Fate {fate!r} has no ancestors at some time points: its group was not sampled there.")
    return course, {k: weights[:, 0] for k, weights in found.items()}


def gene_trends(
    flow: Flow,
    vae: Decoder,
    gene_list: Sequence[str] | None = None,
    cluster_key: str | None = None,
    fate: Any = None,
    times: Sequence[Any] | int = 50,
    condition: Any = None,
    diffusion: float | None = None,
    n_cells: int = 500,
    seed: int | None = 0,
) -> pd.DataFrame:
    """Return mean counts, at the reference library size, along a lineage over continuous time.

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

    Returns
    -------
    Times × genes.

    Examples
    --------
    >>> trends = tl.gene_trends(flow, vae, ["gene_0"], "cell_type", "A", times=[0, 4, 8])
    """
    join, rng = joined(flow, vae), np.random.default_rng(seed)
    genes = positions(gene_list, join.genes, "genes")
    course, weights = _lineage_weights(flow, cluster_key, fate, condition, diffusion, seed)
    if isinstance(times, int):
        times = np.union1d(
            np.linspace(course.times[0], course.times[-1], whole("times", times, 2)), course.times
        ).tolist()
    grid = np.unique([course.check(flow.experiment.axis.resolve(time)) for time in times])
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


def observed_trends(
    flow: Flow,
    vae: Decoder,
    gene_list: Sequence[str] | None = None,
    cluster_key: str | None = None,
    fate: Any = None,
    condition: Any = None,
    diffusion: float | None = None,
    seed: int | None = 0,
) -> pd.DataFrame:
    """Return what :func:`gene_trends` should pass through: the lineage's mean observed counts.

    Parameters
    ----------
    flow, vae, gene_list, cluster_key, fate, condition, diffusion, seed
        As for :func:`gene_trends`.

    Returns
    -------
    Time points × genes.
    """
    join = joined(flow, vae)
    genes = positions(gene_list, join.genes, "genes")
    course, weights = _lineage_weights(flow, cluster_key, fate, condition, diffusion, seed)
    means = [join.mean_counts(rows, weights[k], genes) for k, rows in enumerate(course.populations)]
    return pd.DataFrame(means, pd.Index(course.times, name="time"), join.genes[genes])


def driver_genes(
    flow: Flow,
    vae: Decoder,
    cluster_key: str,
    fates: Sequence[Any] | None = None,
    time_window: tuple[Any, Any] | None = None,
    condition: Any = None,
    diffusion: float | None = None,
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

    Examples
    --------
    >>> best = tl.driver_genes(flow, vae, "cell_type").query("rank <= 5")
    """
    join = joined(flow, vae)
    cells, known = join.cells, list(final_clusters(flow, clusters(flow, cluster_key)))
    fates = known if fates is None else np.atleast_1d(np.asarray(fates, dtype=object)).tolist()
    for fate in fates:
        one_of("fates", fate, known, "A fate is a cluster of the last time point.")
    rows = flow.experiment.rows(condition)
    low, high = (-np.inf, np.inf) if time_window is None else sorted(map(flow.experiment.axis.resolve, time_window))
    inside = (cells.time[rows] >= low) & (cells.time[rows] <= high)
    if not inside.any():
        raise ValueError(f"No cells were observed from time {low:g} to {high:g}. {flow.experiment.axis.describe()}")
    probabilities = fate_probabilities(flow, cluster_key, diffusion=diffusion, condition=condition, seed=seed)
    rows, chance = rows[inside], probabilities[fates].to_numpy()[inside]

    strata = pd.DataFrame({name: getattr(cells, name)[rows] for name in ("time", "condition", "group")})
    stratum = strata.groupby(list(strata), dropna=False, sort=False).ngroup().to_numpy()
    member = sparse.csc_matrix((np.ones(len(rows)), (stratum, np.arange(len(rows)))))
    sizes = np.bincount(stratum)[:, None]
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
