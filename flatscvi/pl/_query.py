"""A new sample beside its reference."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from flatscvi import _keys
from flatscvi._checks import obs_column
from flatscvi.pl._style import panels, text, time_axis
from flatscvi.pl._view import View

MAX_CELLS, MAX_SAMPLES = 5000, 40
NOVEL = "#d7191c"


def query(
    adata: AnnData,
    query: AnnData,
    table: pd.DataFrame,
    sample_key: str | None = None,
    basis: str | None = None,
    latent_key: str | None = None,
    ax: Any = None,
) -> list[Axes]:
    """Plot a new sample over the reference, coloured by its cells' times, and each sample's time with its interval.

    Novel cells are red crosses. An interval that is open at one end has an arrow there.

    Parameters
    ----------
    adata
        The reference's cells.
    query, table
        The new cells, and what :func:`flatscvi.tl.map_query` returned for them. At most 5,000 are drawn.
    sample_key
        The query's ``obs`` column of samples, if it was mapped with one. At most 40 are drawn.
    basis, latent_key
        The embedding to draw on, and the ``obsm`` key of the latent space, as in :func:`embedding`.
    ax
        Two axes to draw on. By default a new figure is made.

    Returns
    -------
    The two axes.

    Examples
    --------
    >>> new = adata[adata.obs["day"] == 5].copy()
    >>> axes = pl.query(adata, new, tl.map_query(flow, vae, new))
    """
    if _keys.MAPPED not in query.obsm or len(table) != query.n_obs:
        raise ValueError("Pass the query itself, after `tl.map_query`, and the table that this returned.")
    labels = np.full(query.n_obs, "query") if sample_key is None else obs_column(query, sample_key).to_numpy()
    samples = table.groupby(labels, sort=False)
    if (samples["sample_time"].nunique() > 1).any():
        raise ValueError("These cells were mapped as several samples. Pass the same `sample_key` here.")
    view, (left, right) = View(adata, basis, latent_key), panels(ax, 2, (5.4, 4.0))
    rows = np.random.default_rng(0).permutation(np.flatnonzero(table["time"].notna()))[:MAX_CELLS]
    xy, shown = view.place(query.obsm[_keys.MAPPED][rows]), table.iloc[rows]
    novel = shown["novel"].to_numpy()
    view.draw(left)
    dots = left.scatter(*xy[~novel].T, c=shown["time"][~novel], s=9, linewidths=0, rasterized=True)
    left.scatter(*xy[novel].T, marker="x", color=NOVEL, s=12, linewidths=0.7, rasterized=True)
    left.figure.colorbar(dots, ax=left, shrink=0.7, label=time_axis(table))
    left.set_title(f"The query over the reference ({table['novel'].mean():.0%} novel, in red)")

    order = (
        samples[["sample_time", "sample_low", "sample_high"]].first().dropna().sort_values("sample_time")[:MAX_SAMPLES]
    )
    known = np.concatenate([order.to_numpy().ravel(), shown["time"]])
    first, last = known[np.isfinite(known)].min(), known[np.isfinite(known)].max()
    first, last = first - (margin := 0.05 * (last - first or 1)), last + margin
    for k, (name, (time, low, high)) in enumerate(order.iterrows()):
        own = samples.get_group(name).query("~novel")["time"].to_numpy()[:500]
        right.scatter(
            own, k + np.random.default_rng(k).uniform(-0.3, 0.3, len(own)), s=4, color="#b0b0b0", linewidths=0
        )
        right.plot([max(low, first), min(high, last)], [k, k], color="black")
        for x, marker, is_drawn in ((time, "o", True), (first, "<", np.isinf(low)), (last, ">", np.isinf(high))):
            right.plot([x] * int(is_drawn), [k] * int(is_drawn), marker, color="black")
    right.set_yticks(range(len(order)), map(text, order.index))
    right.set(xlabel=time_axis(table), ylim=(len(order), -1), title="Each sample's time, over its cells'")
    return [left, right]
