"""Genes along the flow: how fast they change, and their trends along a lineage."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from flatscvi._checks import fits_in_memory, positions, whole
from flatscvi.experiment import Decoder, SmoothDecoder
from flatscvi.lineage import Flow
from flatscvi.tl._models import joined, selected
from flatscvi.tl._outcomes import Fates
from flatscvi.tl._pooling import pooled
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
    cells, rows = join.cells, selected(flow, indices)
    genes = positions(gene_list, join.genes, "genes")
    fits_in_memory((len(rows), len(genes)), 4, "Choose fewer cells with `indices`, or fewer genes with `gene_list`.")
    velocity = flow.experiment.evaluate_cells(flow.dynamics.velocity, rows, condition=condition)
    change = vae.decode_velocity(cells.z[rows], velocity, gene_list=genes, covariates_of=join.covariates_of(rows))
    return pd.DataFrame(change, cells.index[rows], join.genes[genes], copy=False)


def _lineage_weights(
    flow: Flow,
    cluster_key: str | None,
    fate: Any,
    *,
    fates: Any,
    end_time: Any,
    condition: Any,
    diffusion: float | None,
    seed: int | None,
) -> dict[float, tuple[np.ndarray, np.ndarray]]:
    """Return, at each time that the lineage has cells, the arm's cells and their descendants with the fate (or 1)."""
    course = flow.experiment.course(condition)
    if cluster_key is None and fate is None and fates is None:
        end = course.end(None if end_time is None else flow.experiment.axis.resolve(end_time))
        weights = [np.ones(len(rows)) for rows in course.populations[: end + 1]]
    else:
        found, column = Fates.read_one(flow, cluster_key, fate, fates, end_time)
        offspring = found.offspring(flow.get_lineage(condition, diffusion=diffusion, seed=seed))
        weights = [offspring[k][:, column] for k in range(len(offspring))]
    lineage = {t: (rows, w) for t, rows, w in zip(course.times, course.populations, weights, strict=False) if w.any()}
    if not lineage:
        raise ValueError("No cell of this arm has that fate.")
    return lineage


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
    *,
    end_time: Any = None,
    fates: Any = None,
) -> pd.DataFrame:
    """Return mean counts, at the reference library size, along a lineage over continuous time.

    The VAE shrinks noisy cells towards their neighbours, so lineages part a little less than their observed means do.
    Samples taken much closer together than the others count as replicates, and the trend passes between them.

    Parameters
    ----------
    flow, vae
        The trained flow, and the model that gave its embedding.
    gene_list
        By default all genes.
    cluster_key, fate
        The lineage: the ancestors of this fate. It is a cluster, a list of clusters, chosen cells, or a name in
        ``fates``. By default all cells.
    times
        The times, or how many evenly spaced ones, to which the observed times are added.
    condition, diffusion, seed, end_time, fates
        As for :func:`fate_probabilities`.
    n_cells
        Cells followed from each time point.

    Returns
    -------
    Times × genes. A time before the lineage's first sampled cells, or after its last, gives NaN.

    Examples
    --------
    >>> trends = tl.gene_trends(flow, vae, ["gene_0"], "cell_type", "A", times=[0, 4, 8])
    """
    join, rng = joined(flow, vae), np.random.default_rng(seed)
    genes = positions(gene_list, join.genes, "genes")
    options = {"fates": fates, "end_time": end_time, "condition": condition, "diffusion": diffusion, "seed": seed}
    lineage = _lineage_weights(flow, cluster_key, fate, **options)
    course, knots = flow.experiment.course(condition), np.array(list(lineage))
    if isinstance(times, int | np.integer):
        times = np.union1d(np.linspace(knots[0], knots[-1], whole("times", times, 2)), knots).tolist()
    grid = np.unique([course.check(flow.experiment.axis.resolve(time)) for time in times])

    def mean_counts(z: np.ndarray, rows: np.ndarray, repeats: np.ndarray, k: int) -> np.ndarray:
        means = vae.decode(z.astype(np.float32), seed=k, covariates_of=join.covariates_of(rows), posterior_spread=True)
        return repeats @ means / n_cells

    trends, at_knots = np.zeros((len(grid), len(genes))), np.zeros((len(knots), len(join.genes)))
    nearness = np.array([np.interp(grid, knots, row, left=0, right=0) for row in np.eye(len(knots))])
    for k, (start, (rows, weights)) in enumerate(lineage.items()):  # cells count for less the further they are pushed
        chosen, repeats = np.unique(systematic_sample(weights, whole("n_cells", n_cells), rng), return_counts=True)
        rows, reached = rows[chosen], np.flatnonzero(nearness[k] > 0)
        at_knots[k] = mean_counts(join.cells.z[rows], rows, repeats, k)
        for stops in (reached[grid[reached] >= start], reached[grid[reached] < start][::-1]):
            path = flow.get_trajectories(join.cells.z[rows], [start, *grid[stops]], condition=condition)[1:]
            for stop, z in zip(stops, path, strict=True):
                trends[stop] += nearness[k, stop] * mean_counts(z, rows, repeats, k)[genes]
    trends *= nearness.T @ (pooled(knots, at_knots) / np.maximum(at_knots, 1e-30))[:, genes]
    trends[~nearness.any(axis=0)] = np.nan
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
    *,
    end_time: Any = None,
    fates: Any = None,
) -> pd.DataFrame:
    """Return what :func:`gene_trends` should pass through: the lineage's mean observed counts.

    Parameters
    ----------
    flow, vae, gene_list, cluster_key, fate, condition, diffusion, seed, end_time, fates
        As for :func:`gene_trends`.

    Returns
    -------
    The time points at which the lineage has cells × genes.
    """
    join = joined(flow, vae)
    genes = positions(gene_list, join.genes, "genes")
    options = {"fates": fates, "end_time": end_time, "condition": condition, "diffusion": diffusion, "seed": seed}
    lineage = _lineage_weights(flow, cluster_key, fate, **options)
    means = [join.mean_counts(rows, weights, genes) for rows, weights in lineage.values()]
    return pd.DataFrame(means, pd.Index(list(lineage), name="time"), join.genes[genes])
