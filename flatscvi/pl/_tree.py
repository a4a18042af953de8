"""The whole course as a tree of clusters."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from flatscvi.pl._sankey import cluster_sizes, times_of
from flatscvi.pl._style import category_colours, panel, text, time_ticks

ONSET = 0.2  # of its peak share, at which a cluster has arisen
LEAST_PARENT = 0.25  # of a cluster's first cells


def _parents(frames: list[pd.DataFrame], onsets: pd.Series) -> dict[Any, pd.Series]:
    """Return, for each cluster, the shares of its first cells that came from clusters that arose before it."""
    found = {}
    for name, onset in onsets.items():
        steps = pd.concat([frames[0][:0], *frames[:onset]])
        inflow = steps[steps["to"] == name].groupby("from", sort=False)["later_share"].sum()
        inflow = (inflow / inflow.sum()).sort_values(ascending=False)
        found[name] = inflow[(inflow >= LEAST_PARENT) & inflow.index.isin(onsets.index[onsets < onset])]
    return found


def lineage_tree(
    tables: Mapping[tuple[float, float], pd.DataFrame],
    adata: AnnData | None = None,
    color: str | None = None,
    min_share: float = 0.005,
    ax: Axes | None = None,
) -> Axes:
    """Plot which cluster gives rise to which, over the whole course.

    Each cluster is a row, as thick as its share at each time. It arises when it first has a fifth of its peak share. An
    arrow then comes from each older cluster that gave at least a quarter of its cells until then. A cluster with no
    arrow was there from the start, or has no such parent among the sampled cells.

    Parameters
    ----------
    tables
        The result of :func:`flatscvi.tl.cluster_flows`.
    adata, color
        The cells and their ``obs`` column of clusters, to give the clusters the colours that they have in
        :func:`embedding`.
    min_share
        Leave out clusters that never reach this share.
    ax
        The axes to draw on. By default a new figure is made.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = pl.lineage_tree(tl.cluster_flows(flow, "cell_type"), adata, "cell_type")
    >>> ax.get_yticklabels()[0].get_text()
    'progenitor'
    """
    frames = list(tables.values())
    sizes = pd.DataFrame([column.to_dict() for column in cluster_sizes(frames)]).fillna(0)
    sizes = sizes.loc[:, sizes.max() >= max(min_share, 1e-12)]
    onsets = (sizes >= ONSET * sizes.max()).idxmax().sort_values(kind="stable")
    parents = _parents(frames, onsets)

    def below(parent: Any) -> Iterator:
        for name in onsets.index[:: 1 if parent is None else -1]:  # the latest child is nearest, so no arrows cross
            if next(iter(parents[name].index), None) == parent:
                yield name
                yield from below(name)

    rows = {name: row for row, name in enumerate(below(None))}
    ax, colours = panel(ax, (8.0, 1.2 + 0.28 * len(rows))), category_colours(rows, adata, color)
    for name, row in rows.items():
        half = 0.45 * np.sqrt(sizes[name] / sizes.max(axis=None))
        ax.fill_between(sizes.index, row - half, row + half, color=colours[name], linewidth=0)
        for parent, share in parents[name].items():
            style = {
                "arrowstyle": "-|>",
                "color": "#333333",
                "linewidth": 0.4 + 1.2 * share,
                "shrinkA": 0,
                "shrinkB": 0,
            }
            style["connectionstyle"] = "angle,angleA=90,angleB=0,rad=6"
            ax.annotate("", (onsets[name], row), (onsets[name] - 1, rows[parent]), arrowprops=style)
            ax.plot(onsets[name] - 1, rows[parent], "o", color="#333333", markersize=3)
    ax.set_yticks(range(len(rows)), map(text, rows))
    ax.set_ylim(len(rows) - 0.3, -0.7)
    time_ticks(ax, times_of(tables), frames[0])
    return ax
