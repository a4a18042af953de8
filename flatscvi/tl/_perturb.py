"""In-silico knock-out and over-expression."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from flatscvi._checks import positions
from flatscvi._counts import normalised, row_sums
from flatscvi.experiment import Course, Decoder
from flatscvi.lineage import Flow, shares
from flatscvi.tl._models import cells_until, joined, selected
from flatscvi.tl._outcomes import Fates, without_unused

HIGH_PERCENTILE = 99


def perturb(
    flow: Flow,
    vae: Decoder,
    cluster_key: str | None = None,
    knock_out: Sequence[str] | str | None = None,
    overexpress: Sequence[str] | str | None = None,
    indices: Any = None,
    condition: Any = None,
    diffusion: float | None = None,
    seed: int | None = 0,
    *,
    end_time: Any = None,
    fates: Any = None,
) -> pd.DataFrame:
    """Change genes' counts, encode the cells again, and return the shift in their fate probabilities.

    This generates hypotheses. The models know which cells resemble which, not what a gene does: a marker of a fate
    shifts it as a cause would, and the gene's targets do not respond.

    Parameters
    ----------
    flow, vae, cluster_key
        The trained models, and the ``obs`` column of clusters.
    knock_out
        Genes whose counts become 0.
    overexpress
        Genes raised to their 99th percentile over cells, at each cell's own depth, and to at least one count.
    indices
        Cells to change. By default all of the arm's before the end time.
    condition, diffusion, seed, end_time, fates
        As for :func:`fate_probabilities`.

    Returns
    -------
    Cells × fates: the probability after the change less that before. Average it over the cells of interest.
    """
    join, found = joined(flow, vae), Fates.read(flow, cluster_key, fates, end_time)
    experiment, cells = flow.experiment, join.cells
    off, on = (np.empty(0, int) if g is None else positions(g, join.genes, "genes") for g in (knock_out, overexpress))
    if not len(off) + len(on) or np.isin(off, on).any():
        raise ValueError("Name at least one gene, in either `knock_out` or `overexpress` but not both.")
    rows = cells_until(flow, found.end_time, condition)
    end = cells.time[rows].max()
    rows = rows[cells.time[rows] < end] if indices is None else selected(flow, indices)
    if (cells.time[rows] > end).any():
        raise ValueError(f"Some of these cells are later than the end time, {end:g}, so they have no fate.")

    spread = np.arange(0, len(cells.z), 1 + len(cells.z) // 20_000)
    levels = np.vstack([normalised(block, 1)[:, on].toarray() for _, block in join.counts(spread)])
    high, before, after = np.percentile(levels, HIGH_PERCENTILE, axis=0), [], []
    for part, block in join.counts(rows):
        changed, like = block.toarray(), join.covariates_of(rows[part])
        changed[:, off] = 0
        changed[:, on] = np.maximum(changed[:, on], np.maximum(1, np.round(high * row_sums(block)[:, None])))
        before.append(vae.encode(block, covariates_of=like))
        after.append(vae.encode(changed, covariates_of=like))

    outcomes: dict[Any, tuple] = {}

    def chances(z: np.ndarray, like: np.ndarray, course: Course, time: float) -> np.ndarray:
        if course.condition not in outcomes:
            lineage = flow.get_lineage(course.condition, diffusion=diffusion, seed=seed)
            outcomes[course.condition] = lineage, found.outcomes(lineage)
        (lineage, totals), k = outcomes[course.condition], course.knot(time)
        return shares(lineage.near(z, like, k) @ totals[k])

    old, new = np.vstack(before), np.vstack(after)

    def shift(places: np.ndarray, course: Course, time: float) -> np.ndarray:
        return chances(new[places], rows[places], course, time) - chances(old[places], rows[places], course, time)

    shifts = experiment.evaluate_cells(shift, rows, z=np.arange(len(rows)), condition=condition)
    return without_unused(pd.DataFrame(shifts, cells.index[rows], found.columns))
