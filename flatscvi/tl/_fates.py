"""What cells and clusters become, and where clusters came from."""

from typing import Any

import numpy as np
import pandas as pd

from flatscvi.lineage import Flow, shares
from flatscvi.tl._models import cells_until, clusters, time_label, timed
from flatscvi.tl._outcomes import LOST, MISSED, NEW, Fates, beside
from flatscvi.tl._spread import with_spread


def fate_probabilities(
    flow: Flow,
    cluster_key: str | None = None,
    diffusion: float | None = None,
    condition: Any = None,
    seed: int | None = 0,
    *,
    end_time: Any = None,
    fates: Any = None,
    n_resamples: int | None = None,
) -> Any:
    """Return the share of each cell's descendants that end in each fate.

    Parameters
    ----------
    flow
        The trained flow.
    cluster_key
        ``obs`` column of clusters. By default each cluster of the end time is a fate.
    diffusion
        Noise along the paths, in :attr:`~flatscvi.LatentFlowModel.diffusion_unit`; by default the flow's
        :attr:`~flatscvi.LatentFlowModel.diffusion`, which is an assumption unless it has clones. More of it makes early
        cells less committed.
    condition
        Give only this arm's cells and the pre-treatment ones, under this arm. By default each cell is under its own
        arm, and a cell that precedes several gets their mean.
    seed
        Seed of the landmarks that stand for a large time point.
    end_time
        The observed time at which fates are read. By default the last.
    fates
        Your own fates: a list of clusters, or a mapping from each name to clusters or to cells (names, positions or a
        mask). Cells may be of any time, and a lineage takes the first fate that it reaches. A cluster stands for its
        cells at the end time or, if it has none there, for its latest.
    n_resamples
        Also find the fates this many times from resampled cells, each with another seed. 20 is enough.

    Returns
    -------
    Cells up to the end time × fates, with rows that sum to 1. A column ``"other"`` is for the final cells that
    ``fates`` leaves out, and ``"lost"`` for the share with no sampled descendants; each is there only if it is needed.
    With ``n_resamples``, a :class:`Spread` of such frames.

    Examples
    --------
    >>> adata.obsm["fate_probabilities"] = tl.fate_probabilities(flow, "cell_type")
    >>> list(tl.fate_probabilities(flow, "cell_type", end_time=5, fates={"committed": ["A", "B"]}))
    ['committed', 'other']
    >>> sd = tl.fate_probabilities(flow, "cell_type", n_resamples=5).sd
    """
    experiment, found = flow.experiment, Fates.read(flow, cluster_key, fates, end_time)
    courses, rows = experiment.reaching(found.end_time, condition), cells_until(flow, found.end_time, condition)

    def answer(seed: int | None, resample: bool) -> pd.DataFrame:
        lineages = (flow.get_lineage(c.condition, diffusion=diffusion, seed=seed, resample=resample) for c in courses)
        return pd.DataFrame(found.probabilities(lineages)[rows], experiment.cells.index[rows], found.columns)

    return with_spread(answer, n_resamples, seed)


def _one_hot(labels: pd.Categorical) -> tuple[list, np.ndarray]:
    """Return the clusters that some cells have, and cells × clusters."""
    labels = labels.remove_unused_categories()
    return list(labels.categories), np.eye(len(labels.categories))[labels.codes]


def transition_table(
    flow: Flow,
    cluster_key: str,
    start_time: Any,
    end_time: Any,
    condition: Any = None,
    diffusion: float | None = None,
    seed: int | None = 0,
    *,
    fates: Any = None,
    n_resamples: int | None = None,
) -> Any:
    """Return what each cluster at ``start_time`` (a row) has become at ``end_time`` (the columns). Rows sum to 1.

    With an earlier ``end_time``, a row says where that cluster came from. The axes' names say which is which.

    Parameters
    ----------
    flow, cluster_key
        The trained flow, and the ``obs`` column of clusters.
    start_time, end_time
        Two observed times.
    condition, diffusion, seed, fates, n_resamples
        As for :func:`fate_probabilities`. ``fates`` needs a later ``end_time``.

    Returns
    -------
    Clusters at ``start_time`` × clusters at ``end_time``. If some cells have no sampled relatives there, a last column
    ``"lost"`` or, looking back, ``"new"`` holds their share. With ``n_resamples``, a :class:`Spread` of such frames.

    Examples
    --------
    >>> tl.transition_table(flow, "cell_type", 0, 8).index.name
    'from cell_type at time 0'
    """
    labels, course = clusters(flow, cluster_key), flow.experiment.course(condition)
    start, end = (course.knot(flow.experiment.axis.resolve(time)) for time in (start_time, end_time))
    if fates is not None and end < start:
        raise ValueError(
            "`fates` needs an `end_time` after `start_time`. For the origins of cells, use `tl.ancestors`."
        )
    (rows, sources), (columns, targets) = (_one_hot(labels[course.populations[k]]) for k in (start, end))
    found = None if fates is None else Fates.read(flow, cluster_key, fates, end_time)
    columns = [*columns, beside(columns, LOST if end >= start else NEW)] if found is None else list(found.columns)
    words = ("from", "to") if end >= start else ("cells of", "came from")
    names = [f"{word} {cluster_key} at time {course.times[k]:g}" for word, k in zip(words, (start, end), strict=True)]

    def answer(seed: int | None, resample: bool) -> pd.DataFrame:
        lineage = flow.get_lineage(condition, diffusion=diffusion, seed=seed, resample=resample)
        if found is None:
            relatives = lineage.follow({start: sources}, end, forward=end >= start)
            table = np.column_stack([relatives.cells.T @ targets, relatives.missed + relatives.gone])
        else:
            table = sources.T @ found.offspring(lineage)[start]
        return pd.DataFrame(shares(table), pd.Index(rows, name=names[0]), pd.Index(columns, name=names[1]))

    return with_spread(answer, n_resamples, seed)


def cluster_flows(
    flow: Flow, cluster_key: str, condition: Any = None, diffusion: float | None = None, seed: int | None = 0
) -> dict[tuple[float, float], pd.DataFrame]:
    """Return the movement between clusters over every interval, for :func:`flatscvi.pl.sankey`.

    Parameters
    ----------
    flow, cluster_key, condition, diffusion, seed
        As for :func:`fate_probabilities`.

    Returns
    -------
    A frame for each interval, with a row per pair of clusters, ``from`` and ``to``. ``earlier_share`` is the share of
    all the earlier cells that make that step, and ``later_share`` that of all the later cells that made it. They
    differ where shares change. Cells with no sampled descendants go to ``"lost"``, and those with no sampled ancestors
    come from ``"new"``. A type that one time point lacks and a later one has goes to, and comes from, ``"missed"``.
    """
    labels, lineage = clusters(flow, cluster_key), flow.get_lineage(condition, diffusion=diffusion, seed=seed)
    course, flows, label = lineage.course, {}, time_label(flow)
    lost, new, missed = (beside(labels.categories, word) for word in (LOST, NEW, MISSED))

    def steps(k: int, other: int, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        found = lineage.follow({k: sources}, other, forward=other > k)
        table = shares(np.column_stack([found.cells.T @ targets, found.missed, found.gone]))
        return np.pad(table * sources.mean(axis=0)[:, None], ((0, 2), (0, 0)))

    for k, segment in enumerate(course.segments):
        (earlier, before), (later, after) = (_one_hot(labels[rows]) for rows in course.populations[k : k + 2])
        onward, back = steps(k, k + 1, before, after), steps(k + 1, k, after, before).T
        pairs = pd.MultiIndex.from_product([[*earlier, missed, new], [*later, missed, lost]], names=["from", "to"])
        table = pairs.to_frame(index=False).assign(earlier_share=onward.ravel(), later_share=back.ravel())
        is_needed = np.pad(np.ones((len(earlier), len(later)), bool), (0, 2)) | (onward + back > 0)
        flows[segment.start, segment.end] = timed(table[is_needed.ravel()].reset_index(drop=True), label)
    return flows
