"""Clusters over time."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from flatscvi.pl._style import OUTLINED, category_colours, panel, side_legend, text, time_ticks

GAP = 0.12  # between a column's clusters, in all
BAR = 0.06
ABSENT = "#444444"
LINE = 0.03  # the height that a name takes


def sankey(
    tables: Mapping[tuple[float, float], pd.DataFrame],
    adata: AnnData | None = None,
    color: str | None = None,
    min_share: float = 0.005,
    ax: Axes | None = None,
) -> Axes:
    """Plot how cells move between clusters: a column of clusters per time point, joined by bands.

    A band's width is the share of the earlier cells that take it at its left end, and the share of the later cells at
    its right, so a band that widens has gained in share. One that narrows to a point marked "lost" has no sampled
    descendants, and one that grows from "new" has no sampled ancestors. "missed" marks a type that comes back later.

    Parameters
    ----------
    tables
        The result of :func:`flatscvi.tl.cluster_flows`.
    adata, color
        The cells and their ``obs`` column of clusters, to give the clusters the order and colours that they have in
        :func:`embedding`.
    min_share
        Leave out bands whose share is under this at both ends.
    ax
        The axes to draw on. By default a new figure is made.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> tables = tl.cluster_flows(flow, "cell_type")
    >>> ax = pl.sankey(tables, adata, color="cell_type")
    """
    ax, frames = panel(ax, (float(np.clip(3 + 0.8 * len(tables), 7, 14)), 5.4)), list(tables.values())
    sizes = cluster_sizes(frames)
    colours = category_colours([name for column in sizes for name in column.index[column > 0]], adata, color)
    absent = {name: ABSENT for column in sizes for name in column.index if name not in colours}  # lost, new or missed
    colours |= absent
    sizes = [column[[name for name in colours if name in column.index]] for column in sizes]
    shown = [name for name in colours if any(name in column.index for column in sizes)]
    gaps = pd.Series(np.linspace(0, GAP, len(shown)), shown)  # the same in every column, so that bands don't jump
    bottoms = [column.cumsum() - column + gaps.loc[column.index].to_numpy() for column in sizes]

    tips: dict[tuple[int, Any], float] = {}
    along = np.linspace(0, 1, 24)
    bend, bands, shades = along**2 * (3 - 2 * along), [], []
    for k, (table, (left, right)) in enumerate(zip(frames, pairwise(bottoms), strict=True)):
        left, right, x = left.to_dict(), right.to_dict(), k + BAR + along * (1 - 2 * BAR)
        order = table.assign(a=table["from"].map(left), b=table["to"].map(right)).sort_values(["a", "b"])
        for source, target, before, after in order[["from", "to", "earlier_share", "later_share"]].to_numpy():
            if max(before, after) >= min_share:
                low = left[source] + bend * (right[target] - left[source])
                bands.append(np.column_stack([[*x, *x[::-1]], [*low, *(low + before + bend * (after - before))[::-1]]]))
                shades.append(colours[target if source in absent else source])
                ends = {(k, source): bottoms[k][source], (k + 1, target): bottoms[k + 1][target]}
                tips |= {(at, name): y for (at, name), y in ends.items() if name in absent}
            left[source] += before
            right[target] += after
    ax.add_collection(PolyCollection(bands, facecolors=shades, alpha=0.45, linewidths=0))
    for k, (column, bottom) in enumerate(zip(sizes, bottoms, strict=True)):
        ax.bar(k, column, 2 * BAR, bottom, color=[colours[name] for name in column.index])
    for (k, name), y in tips.items():
        ax.text(k, y, text(name), ha="center", va="top", fontsize="x-small", color=ABSENT)
    named = _name_nodes(ax, sizes, bottoms)

    time_ticks(ax, times_of(tables), frames[0])
    ax.set(yticks=[], ylabel="share of cells", ylim=(1.01 + GAP + 0.03 * bool(absent), -0.01))
    if unnamed := {name: colours[name] for name in shown if name not in absent and name not in named}:
        side_legend(ax, unnamed, "too small to name")
    return ax


def _name_nodes(ax: Axes, sizes: list[pd.Series], bottoms: list[pd.Series]) -> set:
    """Name the nodes of the first and last columns, and any other cluster where it is largest, as room allows."""
    last, named, taken = len(sizes) - 1, set(), list[tuple[int, float]]()
    nodes = [(k, name, size) for k, column in enumerate(sizes) for name, size in column.items() if size > 0]
    for k, name, size in sorted(nodes, key=lambda node: (0 < node[0] < last or node[2] < LINE / 3, -node[2])):
        y, is_wanted = bottoms[k][name] + size / 2, name not in named or (k in (0, last) and size >= LINE / 3)
        if is_wanted and all(abs(k - at) > last / 12 or abs(y - other) >= LINE for at, other in taken):
            x, side = (k - 2 * BAR, "right") if k == 0 else (k + 2 * BAR, "left")
            ax.text(x, y, text(name), ha=side, va="center", fontsize="small", path_effects=OUTLINED)
            named.add(name)
            taken.append((k, y))
    ax.set_xlim(-0.12 * last - 0.1, 1.12 * last + 0.1)
    return named


def times_of(tables: Mapping[tuple[float, float], pd.DataFrame]) -> list[float]:
    """Return the time points of some intervals."""
    return [*(start for start, _ in tables), list(tables)[-1][1]]


def cluster_sizes(frames: list[pd.DataFrame]) -> list[pd.Series]:
    """Return each time point's shares of the clusters."""
    leaving = [t.groupby("from", sort=False)["earlier_share"].sum() for t in frames]
    arriving = [t.groupby("to", sort=False)["later_share"].sum() for t in frames]
    inner = [out.combine_first(into) for out, into in zip(leaving[1:], arriving, strict=False)]
    return [leaving[0], *inner, arriving[-1]]
