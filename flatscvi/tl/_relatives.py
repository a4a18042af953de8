"""The observed cells that descend from some cells, or that they descend from."""

from typing import Any

import numpy as np
import pandas as pd

from flatscvi.lineage import Flow
from flatscvi.tl._models import selected
from flatscvi.tl._outcomes import LOST, NEW


def _relatives(
    flow: Flow, cells: Any, time: Any, condition: Any, diffusion: float | None, seed: int | None, forward: bool
) -> pd.Series:
    known = flow.experiment.cells
    chosen = np.isin(np.arange(len(known.z)), selected(flow, cells))
    kinds = set(zip(known.condition[chosen], known.time[chosen], strict=True))
    arms = [{course.condition for course in flow.experiment.courses_of(*kind)} for kind in kinds]
    if condition is None and len(common := set.intersection(*arms)) == 1:
        condition = common.pop()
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
    found = lineage.follow(sources, end, forward)
    absent = (found.missed + found.gone).item()
    total = found.cells.sum() + absent
    kind, word = ("descendants", LOST) if forward else ("ancestors", NEW)
    name = f"{kind} at time {course.times[end]:g}" + (f" ({absent / total:.1%} {word}: none sampled)" if absent else "")
    weights = pd.Series(found.cells[:, 0] / total, known.index[course.populations[end]], name=name)
    weights.attrs[word] = absent / total
    return weights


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
    A weight for each cell of that time. They sum to 1, less the share with no sampled descendants, which is in
    ``attrs["lost"]`` and in the series' name.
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
    A weight for each cell of that time. They sum to 1, less the share with no sampled ancestors, which is in
    ``attrs["new"]`` and in the series' name.

    Examples
    --------
    >>> weights = tl.ancestors(flow, adata.obs["cell_type"] == "A", time=2)
    """
    return _relatives(flow, cells, time, condition, diffusion, seed, forward=False)
