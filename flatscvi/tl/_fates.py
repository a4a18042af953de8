"""What cells become, and where they came from."""

from typing import Any

import numpy as np
import pandas as pd

from flatscvi._checks import fits_in_memory, positions
from flatscvi.lineage import Flow, Lineage, shares
from flatscvi.tl._models import clusters


def final_clusters(flow: Flow, labels: pd.Categorical) -> pd.Index:
    """Return the clusters that some arm has at its last time point."""
    last = np.concatenate([course.populations[-1] for course in flow.experiment.courses.values()])
    return labels[last].remove_unused_categories().categories


def one_hot(labels: pd.Categorical, columns: pd.Index) -> np.ndarray:
    """Return cells × columns, with 1 where a cell has that label."""
    return (columns.get_indexer(labels)[:, None] == np.arange(len(columns))).astype(float)


def fates_at(lineage: Lineage, labels: pd.Categorical, columns: pd.Index, z: np.ndarray, k: int) -> np.ndarray:
    """Return the fates of any points at time point ``k``."""
    return shares(lineage.offspring_near(z, k, one_hot(labels[lineage.course.populations[-1]], columns)))


def fate_probabilities(
    flow: Flow,
    cluster_key: str,
    diffusion: float | None = None,
    condition: Any = None,
    seed: int | None = 0,
) -> pd.DataFrame:
    """Return the share of each cell's descendants that end in each cluster of the last time point.

    Parameters
    ----------
    flow
        The trained flow.
    cluster_key
        ``obs`` column of clusters. Only those of the last time point matter.
    diffusion
        Noise along the paths, as in :meth:`flatscvi.LatentFlowModel.transport`. It is an assumption: more of it makes
        early cells less committed.
    condition
        Give only this arm's cells and the pre-treatment ones, under this arm. By default each cell is under its own
        arm, and a cell that precedes several gets their mean.
    seed
        Seed of the paths.

    Returns
    -------
    Cells × clusters, with rows that sum to 1.

    Examples
    --------
    >>> adata.obsm["fate_probabilities"] = tl.fate_probabilities(flow, "cell_type")
    """
    labels, cells = clusters(flow, cluster_key), flow.experiment.cells
    columns = final_clusters(flow, labels)
    fits_in_memory((len(cells.z), len(columns)), 32, "Use coarser clusters.")
    total = np.zeros((len(cells.z), len(columns)))
    for arm in flow.experiment.courses if condition is None else [condition]:
        lineage = flow.get_lineage(arm, diffusion=diffusion, seed=seed)
        for k, found in lineage.offspring(one_hot(labels[lineage.course.populations[-1]], columns)).items():
            total[lineage.course.populations[k]] += shares(found)
    covered = total.any(axis=1)
    return pd.DataFrame(shares(total[covered]), cells.index[covered], pd.Index(list(columns), name=cluster_key))


def transition_table(
    flow: Flow,
    cluster_key: str,
    start_time: Any,
    end_time: Any,
    condition: Any = None,
    diffusion: float | None = None,
    seed: int | None = 0,
) -> pd.DataFrame:
    """Return what each cluster at ``start_time`` (a row) has become at ``end_time`` (the columns). Rows sum to 1.

    With an earlier ``end_time``, a row says where that cluster came from. The axes' names say which is which.

    Parameters
    ----------
    flow, cluster_key
        The trained flow, and the ``obs`` column of clusters.
    start_time, end_time
        Two observed times.
    condition, diffusion, seed
        As for :func:`fate_probabilities`.

    Returns
    -------
    Clusters at ``start_time`` × clusters at ``end_time``.

    Examples
    --------
    >>> tl.transition_table(flow, "cell_type", 0, 8).index.name
    'from cell_type at time 0'
    """
    labels, lineage = clusters(flow, cluster_key), flow.get_lineage(condition, diffusion=diffusion, seed=seed)
    course = lineage.course
    start, end = (course.knot(flow.experiment.axis.resolve(time)) for time in (start_time, end_time))
    rows, columns = (labels[course.populations[k]].remove_unused_categories().categories for k in (start, end))
    mass = lineage.follow({start: one_hot(labels[course.populations[start]], rows)}, end, forward=end >= start)
    table = shares(mass.T @ one_hot(labels[course.populations[end]], columns))
    words = ("from", "to") if end >= start else ("cells of", "came from")
    names = [f"{word} {cluster_key} at time {course.times[k]:g}" for word, k in zip(words, (start, end), strict=True)]
    return pd.DataFrame(table, pd.Index(list(rows), name=names[0]), pd.Index(list(columns), name=names[1]))


def _relatives(
    flow: Flow, cells: Any, time: Any, condition: Any, diffusion: float | None, seed: int | None, forward: bool
) -> pd.Series:
    known = flow.experiment.cells
    chosen = np.isin(np.arange(len(known.z)), positions(cells, known.index))
    if condition is None and len(arms := set(known.condition[chosen]) & set(flow.experiment.conditions)) == 1:
        condition = arms.pop()
    lineage = flow.get_lineage(condition, diffusion=diffusion, seed=seed)
    course = lineage.course
    end = course.knot(flow.experiment.axis.resolve(time))
    sources = {k: chosen[rows, None].astype(float) for k, rows in enumerate(course.populations) if chosen[rows].any()}
    sources = {k: mass for k, mass in sources.items() if k == end or (k < end) == forward}
    if not sources:
        side, other = ("before", "ancestors") if forward else ("after", "descendants")
        raise ValueError(
            f"None of these cells is in this arm at or {side} time {course.times[end]:g}. Try `tl.{other}`."
        )
    mass = lineage.follow(sources, end, forward)[:, 0]
    name = f"{'descendants' if forward else 'ancestors'} at time {course.times[end]:g}"
    return pd.Series(mass / mass.sum(), known.index[course.populations[end]], name=name)


def descendants(
    flow: Flow,
    cells: Any,
    time: Any,
    condition: Any = None,
    diffusion: float | None = None,
    seed: int | None = 0,
) -> pd.Series:
    """Return how some cells' descendants are spread over a later time point's cells.

    Parameters
    ----------
    flow
        The trained flow.
    cells
        Names, positions or a mask. Those later than ``time`` are ignored.
    time
        An observed time. Between them there are no cells to weigh: :func:`predict` with ``relatives_of`` gives some.
    condition, diffusion, seed
        As for :func:`fate_probabilities`.

    Returns
    -------
    A weight for each cell of that time. They sum to 1.
    """
    return _relatives(flow, cells, time, condition, diffusion, seed, forward=True)


def ancestors(
    flow: Flow,
    cells: Any,
    time: Any,
    condition: Any = None,
    diffusion: float | None = None,
    seed: int | None = 0,
) -> pd.Series:
    """Return how some cells' ancestors are spread over an earlier time point's cells.

    Parameters
    ----------
    flow, cells, time, condition, diffusion, seed
        As for :func:`descendants`. Cells earlier than ``time`` are ignored.

    Returns
    -------
    A weight for each cell of that time. They sum to 1.

    Examples
    --------
    >>> weights = tl.ancestors(flow, adata.obs["cell_type"] == "A", time=2)
    """
    return _relatives(flow, cells, time, condition, diffusion, seed, forward=False)


def cluster_flows(
    flow: Flow,
    cluster_key: str,
    condition: Any = None,
    diffusion: float | None = None,
    seed: int | None = 0,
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
    differ where cells grow.
    """
    labels, course, flows = clusters(flow, cluster_key), flow.experiment.course(condition), {}
    for k, segment in enumerate(course.segments):
        ends = (segment.start, segment.end)
        onward, back = (
            transition_table(flow, cluster_key, *times, condition=condition, diffusion=diffusion, seed=seed).mul(
                pd.Series(labels[rows]).value_counts(normalize=True).loc[lambda share: share > 0].to_dict(), axis=0
            )
            for times, rows in zip((ends, ends[::-1]), course.populations[k : k + 2], strict=True)
        )
        steps = pd.MultiIndex.from_product([onward.index, onward.columns], names=["from", "to"]).to_frame(index=False)
        flows[ends] = steps.assign(earlier_share=onward.to_numpy().ravel(), later_share=back.to_numpy().T.ravel())
    return flows
