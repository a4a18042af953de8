"""Mean expression over time: of the population, a lineage or a cluster."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from flatscvi._checks import as_list, one_of, whole
from flatscvi.experiment import Decoder
from flatscvi.lineage import Flow
from flatscvi.prediction import Band, Members, Panel, Trend, observe
from flatscvi.tl._models import clusters, joined, observed_of, time_label, timed
from flatscvi.tl._outcomes import Fates


def _members(
    flow: Flow,
    *,
    cluster_key: str | None,
    fate: Any,
    fates: Any,
    cluster: Any,
    end_time: Any,
    condition: Any,
    group: Any,
    diffusion: float | None,
    seed: int | None,
) -> Members:
    """Weigh each cell: by its descendants with the fate, by whether it is in the cluster, or all alike."""
    experiment, course = flow.experiment, flow.experiment.course(condition)
    end = course.end(None if end_time is None else experiment.axis.resolve(end_time))
    weights = (experiment.cells.time <= course.times[end]) * 1.0
    if group is not None:
        weights *= experiment.in_group(group)
    if cluster is not None:
        if cluster_key is None or fate is not None or fates is not None:
            raise ValueError("Give `cluster` with its `cluster_key`, and without `fate` or `fates`.")
        labels = clusters(flow, cluster_key)
        for label in as_list(cluster):
            one_of("cluster", label, list(labels.categories))
        weights = weights * labels.isin(as_list(cluster))
    elif not (cluster_key is None and fate is None and fates is None):
        found, column = Fates.read_one(flow, cluster_key, fate, fates, end_time)
        for k, offspring in found.offspring(flow.get_lineage(condition, diffusion=diffusion, seed=seed)).items():
            weights[course.populations[k]] *= offspring[:, column]
    return Members(course, weights, is_cluster=cluster is not None)


def predict_expression(
    flow: Flow,
    vae: Decoder,
    time: Any,
    level: float = 0.9,
    *,
    gene_list: Any = None,
    cluster_key: str | None = None,
    fate: Any = None,
    cluster: Any = None,
    condition: Any = None,
    group: Any = None,
    transform_batch: Any = None,
    extrapolate: bool = False,
    end_time: Any = None,
    fates: Any = None,
    diffusion: float | None = None,
    seed: int | None = 0,
    modality: str | None = None,
) -> pd.DataFrame:
    """Predict each gene's mean count at any time, and say how far off it may be.

    The interval is for the mean that a new sample would show. Its width comes from how far each observed time point
    lies from its neighbours, and from the replicates (``sample_key``) if there are any. A gene is likelier to be
    outside it when others are, since a whole sample can be ahead or behind.

    Parameters
    ----------
    flow, vae
        The trained flow, and the model that gave its embedding, with its counts.
    time
        Any time within the observed range.
    level
        The share of genes that should fall within their intervals.
    gene_list, cluster_key, fate, cluster, condition, group, transform_batch, extrapolate, modality
        As for :func:`gene_trends`. By default it is all genes, in the whole population.
    end_time, fates, diffusion, seed
        As for :func:`fate_probabilities`.

    Returns
    -------
    A row per gene, with its ``mean`` count at the reference library size, and the interval from ``low`` to ``high``.
    With only two time points no interval is possible: it warns, and they are NaN.

    Examples
    --------
    >>> list(tl.predict_expression(flow, vae, 3.5, cluster_key="cell_type", fate="A"))
    ['mean', 'low', 'high']
    """
    options = {name: value for name, value in locals().items() if name != "time"}
    band = gene_trends(times=[time], n_cells=2000, **options)
    if band.mean.isna().all(axis=None):
        raise ValueError(f"These cells were not seen on both sides of time {band.mean.index[0]:g}.")
    return pd.DataFrame({name: frame.to_numpy()[0] for name, frame in band._asdict().items()}, band.mean.columns)


def gene_trends(
    flow: Flow,
    vae: Decoder,
    gene_list: Any = None,
    cluster_key: str | None = None,
    fate: Any = None,
    times: Sequence[Any] | int = 50,
    condition: Any = None,
    diffusion: float | None = None,
    n_cells: int = 500,
    seed: int | None = 0,
    *,
    level: float | None = None,
    cluster: Any = None,
    group: Any = None,
    transform_batch: Any = None,
    extrapolate: bool = False,
    end_time: Any = None,
    fates: Any = None,
    modality: str | None = None,
) -> Any:
    """Return mean counts, at the reference library size, over continuous time.

    The VAE shrinks noisy cells towards their neighbours, so lineages part a little less than their observed means do.
    Samples taken much closer together than the others count as replicates, and the trend passes between them.

    Parameters
    ----------
    flow, vae
        The trained flow, and the model that gave its embedding.
    gene_list
        Genes, or a mapping from names to sets of genes, whose counts are summed. Any gene of the flow's data will do.
        By default all that the VAE was trained on, or has a read-out of.
    cluster_key, fate
        Follow a lineage: the ancestors of this fate. It is a cluster, a list of clusters, chosen cells, or a name in
        ``fates``. By default all cells.
    times
        The times, or how many evenly spaced ones, to which the observed times are added.
    condition, diffusion, seed, end_time, fates
        As for :func:`fate_probabilities`.
    n_cells
        Cells followed from each time point.
    level
        Also give the intervals of :func:`predict_expression`, such as for 0.9.
    cluster
        Instead of a lineage, take whichever cells are in this cluster, or these, at each time.
    group
        Take only one of the ``couple_within`` groups.
    transform_batch
        The batch in which counts are given, by default the largest. A list gives the mean over its batches.
    extrapolate
        Go on for up to one typical gap after the last time point.
    modality
        For a model of several: the one whose features are meant, by default the first.

    Returns
    -------
    Times × genes. A time before the cells are first sampled, or after they are last, gives NaN. With ``level``, a
    :class:`Band` of such frames.

    Examples
    --------
    >>> trends = tl.gene_trends(flow, vae, ["gene_0"], "cell_type", "A", times=[0, 4, 8])
    >>> mean, low, high = tl.gene_trends(flow, vae, ["gene_0"], times=5, level=0.9)
    """
    panel = Panel(joined(flow, vae, modality), gene_list)
    lineage = {"cluster_key": cluster_key, "fate": fate, "fates": fates, "end_time": end_time, "diffusion": diffusion}
    members = _members(flow, **lineage, cluster=cluster, condition=condition, group=group, seed=seed)
    trend = Trend(flow.dynamics, panel, members, n_cells=n_cells, transform_batch=transform_batch, seed=seed)
    course, knots = members.course, trend.knots
    if isinstance(times, int | np.integer):
        end = course.horizon if extrapolate and knots[-1] == course.times[-1] else knots[-1]
        times = np.union1d(np.linspace(knots[0], end, whole("times", times, 2)), knots).tolist()
    grid = np.unique([course.check(flow.experiment.axis.resolve(time), extrapolate) for time in times])

    def frame(values: np.ndarray) -> pd.DataFrame:
        return timed(pd.DataFrame(values[:, panel.asked], pd.Index(grid, name="time"), panel.names), time_label(flow))

    return frame(trend.means(grid)) if level is None else Band(*map(frame, trend.band(grid, level)))


def observed_trends(
    flow: Flow,
    vae: Decoder | None = None,
    gene_list: Any = None,
    cluster_key: str | None = None,
    fate: Any = None,
    condition: Any = None,
    diffusion: float | None = None,
    seed: int | None = 0,
    *,
    cluster: Any = None,
    group: Any = None,
    transform_batch: Any = None,
    end_time: Any = None,
    fates: Any = None,
    layer: str | None = None,
    modality: str | None = None,
) -> pd.DataFrame:
    """Return what :func:`gene_trends` should pass through: the same cells' mean observed counts.

    If the VAE corrects for batches, each mean is scaled to the batch in which the trend is given.

    Parameters
    ----------
    flow, vae
        The trained flow. Without a VAE, counts are scaled to the cells' median total over all genes.
    gene_list
        Genes, or sets, as for :func:`gene_trends`. By default every gene of the flow's data.
    cluster_key, fate, condition, diffusion, seed, cluster, group, transform_batch, end_time, fates, modality
        As for :func:`gene_trends`.
    layer
        Without a VAE, the layer with the counts, if they are in neither ``X`` nor ``layers["counts"]``.

    Returns
    -------
    The time points at which there are such cells × genes.
    """
    genes = observed_of(flow, vae, gene_list, modality, layer)
    lineage = {"cluster_key": cluster_key, "fate": fate, "fates": fates, "end_time": end_time, "diffusion": diffusion}
    members = _members(flow, **lineage, cluster=cluster, condition=condition, group=group, seed=seed)
    means = {t: observe(genes, members, rows, transform_batch)[0, genes.asked] for t, rows in members.by_time().items()}
    return pd.DataFrame(list(means.values()), pd.Index(list(means), name="time"), genes.names)
