"""Plots over an embedding.

``basis`` is an ``obsm`` key, with or without its ``X_``; by default the latent's principal components are shown.
``color`` is an ``obs`` column or a gene.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from scipy.ndimage import gaussian_filter

from flatscvi import _keys
from flatscvi._checks import one_of
from flatscvi.pl._style import MAX_PANELS, panel, panels, text
from flatscvi.pl._view import View

_FLAT_VALUES = {
    "condition_number": "1",
    "vor": "0",
    "relative_magnification_factor": "1",
    "magnification_factor": "even",
}


def embedding(
    adata: AnnData,
    color: str | None = None,
    basis: str | None = None,
    latent_key: str | None = None,
    ax: Axes | None = None,
    *,
    on_data: bool = False,
) -> Axes:
    """Plot the cells in two dimensions, coloured by an ``obs`` column or a gene.

    A subset of the data that a flow was set up with keeps the whole's axes and colours.

    Parameters
    ----------
    adata
        The cells. At most 30,000 random ones are drawn.
    color
        The ``obs`` column or the gene that colours the cells. By default they are grey. Categories keep the colours
        that scanpy has stored in ``uns[f"{color}_colors"]``. Counts are shown as log(1 + counts per 10,000).
    basis
        The ``obsm`` key of the embedding, with or without its ``X_``, such as ``"umap"``. By default the latent space's
        first two principal components are shown, on which straight lines stay straight. On any other embedding, paths
        and predicted cells are placed among their nearest real cells.
    latent_key
        The ``obsm`` key of the latent space. By default it is the one that a flow was last set up with.
    ax
        The axes to draw on. By default a new figure is made.
    on_data
        Name the categories where they lie, instead of in a legend.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = pl.embedding(adata, color="cell_type")
    >>> ax.get_xlabel()
    'latent PC 1'
    >>> ax = pl.embedding(adata, color="day", basis="true_state")
    """
    View(adata, basis, latent_key).draw(ax := panel(ax), color, on_data=on_data)
    return ax


def _per_cell(adata: AnnData, table: pd.DataFrame) -> pd.DataFrame:
    return table if table.index.equals(adata.obs_names) else table.reindex(adata.obs_names)


def geometry(
    adata: AnnData,
    table: pd.DataFrame,
    color: str = "condition_number",
    basis: str | None = None,
    latent_key: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a measure of flatness over the cells, to see where the latent space is not flat.

    Parameters
    ----------
    adata
        The cells. At most 30,000 random ones are drawn.
    table
        The result of :meth:`flatscvi.FlatSCVI.get_geometry`. Its rows are matched to the cells by name.
    color
        The column of ``table`` to show: ``"condition_number"``, ``"vor"``, ``"relative_magnification_factor"`` or
        ``"magnification_factor"``. The colour bar says what a flat space would give, and ends at the 99th percentile.
    basis, latent_key
        The embedding to draw on, and the ``obsm`` key of the latent space, as in :func:`embedding`.
    ax
        The axes to draw on. By default a new figure is made.

    Returns
    -------
    The axes.
    """
    one_of("color", color, list(_FLAT_VALUES))
    values, label = _per_cell(adata, table)[color], f"{color.replace('_', ' ')} ({_FLAT_VALUES[color]} if flat)"
    View(adata, basis, latent_key).draw(ax := panel(ax), values, label, cmap="magma_r", vmax=values.quantile(0.99))
    return ax


def geodesics(
    adata: AnnData,
    curves: np.ndarray,
    color: str | None = None,
    basis: str | None = None,
    latent_key: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot geodesics beside the straight lines between their ends. In a flat space the two coincide.

    Parameters
    ----------
    adata
        The cells. At most 30,000 random ones are drawn.
    curves
        The result of :meth:`flatscvi.FlatSCVI.get_geodesic`, pairs × points × latent dimensions.
    color
        The ``obs`` column or gene that colours the cells. By default they are grey.
    basis, latent_key
        The embedding to draw on, and the ``obsm`` key of the latent space, as in :func:`embedding`.
    ax
        The axes to draw on. By default a new figure is made.

    Returns
    -------
    The axes.
    """
    view, ax = View(adata, basis, latent_key or _keys.LATENT), panel(ax)
    view.draw(ax, color)
    lines = np.linspace(curves[:, 0], curves[:, -1], curves.shape[1], axis=1)
    ax.add_collection(LineCollection(list(view.place(curves)), colors="#e6550d", linewidths=2.2))
    ax.add_collection(LineCollection(list(view.place(lines)), colors="black", linewidths=0.9, linestyles="dashed"))
    ax.scatter(*view.place(curves[:, [0, -1]]).reshape(-1, 2).T, color="black", s=12, zorder=3)
    ax.set_title("Geodesics (orange) and straight lines (dashed)")
    return ax


def velocity(
    adata: AnnData,
    color: str | None = None,
    basis: str | None = None,
    velocity_key: str = _keys.VELOCITY,
    latent_key: str | None = None,
    density: float = 1.3,
    ax: Axes | None = None,
) -> Axes:
    """Plot streamlines of the cells' velocities, averaged over nearby cells.

    Faster streams are drawn thicker, and regions with few cells are left empty.

    Parameters
    ----------
    adata
        The cells. At most 30,000 random ones are drawn.
    color
        The ``obs`` column or gene that colours the cells. By default they are grey.
    basis, latent_key
        The embedding to draw on, and the ``obsm`` key of the latent space, as in :func:`embedding`.
    velocity_key
        The ``obsm`` key under which you stored the result of :meth:`flatscvi.LatentFlowModel.get_velocity`.
    density
        How closely the streamlines are packed. Higher values give more lines.
    ax
        The axes to draw on. By default a new figure is made.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> adata.obsm["velocity_flatscvi"] = flow.get_velocity()
    >>> ax = pl.velocity(adata, color="cell_type")
    """
    if velocity_key not in adata.obsm:
        raise KeyError(f"adata.obsm has no {velocity_key!r}. Store `flow.get_velocity()` there first.")
    view, ax = View(adata, basis, latent_key), panel(ax)
    view.draw(ax, color, alpha=0.6)
    arrows = view.shift(np.asarray(adata.obsm[velocity_key]))
    edges = [
        np.linspace(low, high + 1e-9, 61) for low, high in zip(view.xy.min(axis=0), view.xy.max(axis=0), strict=True)
    ]
    n, u, v = (gaussian_filter(np.histogramdd(view.xy, edges, weights=w)[0].T, 1.5) for w in (None, *arrows.T))
    u, v = (np.ma.masked_where(n < 0.15 * len(view.xy) / n.size, w / np.maximum(n, 1e-9)) for w in (u, v))
    speed = np.ma.filled(np.hypot(u, v), 0)
    width = 0.4 + 1.1 * np.minimum(speed / max(np.percentile(speed[~u.mask], 90), 1e-30), 1)
    x, y = ((e[1:] + e[:-1]) / 2 for e in edges)
    ax.streamplot(x, y, u, v, color="#222222", linewidth=width, density=density, arrowsize=0.9)
    return ax


def paths(
    adata: AnnData,
    trajectories: np.ndarray,
    color: str | None = None,
    basis: str | None = None,
    latent_key: str | None = None,
    max_paths: int = 100,
    ax: Axes | None = None,
) -> Axes:
    """Plot the paths of cells, each from an open dot at its start to a filled dot at its end.

    Parameters
    ----------
    adata
        The cells. At most 30,000 random ones are drawn.
    trajectories
        The result of :meth:`flatscvi.LatentFlowModel.get_trajectories`, times × cells × latent dimensions.
    color
        The ``obs`` column or gene that colours the cells. By default they are grey.
    basis, latent_key
        The embedding to draw on, and the ``obsm`` key of the latent space, as in :func:`embedding`.
    max_paths
        Draw at most this many paths, chosen at random.
    ax
        The axes to draw on. By default a new figure is made.

    Returns
    -------
    The axes.
    """
    view, ax = View(adata, basis, latent_key), panel(ax)
    view.draw(ax, color, alpha=0.6)
    xy = view.place(trajectories[:, np.random.default_rng(0).permutation(trajectories.shape[1])[:max_paths]])
    ax.add_collection(LineCollection(list(xy.transpose(1, 0, 2)), colors="#222222", linewidths=0.6, alpha=0.6))
    ax.scatter(*xy[0].T, facecolor="white", edgecolor="black", linewidths=0.6, s=14, zorder=3)
    ax.scatter(*xy[-1].T, color="black", s=10, zorder=3)
    ax.set_title("Paths of cells, from ○ to ●")
    return ax


def predicted(
    adata: AnnData,
    prediction: AnnData,
    color: str | None = None,
    basis: str | None = None,
    latent_key: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot predicted cells, as black rings, over the real ones.

    Parameters
    ----------
    adata
        The real cells. At most 30,000 random ones are drawn.
    prediction
        The result of :func:`flatscvi.tl.predict`. At most 2,000 of its cells are drawn.
    color
        The ``obs`` column or gene that colours the real cells. By default they are grey.
    basis, latent_key
        The embedding to draw on, and the ``obsm`` key of the latent space, as in :func:`embedding`. Only ``adata``
        needs the embedding; both need the latent space.
    ax
        The axes to draw on. By default a new figure is made.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> prediction = tl.predict(flow, vae, time=3.5, n_cells=100)
    >>> ax = pl.predicted(adata, prediction, color="day")
    >>> ax.get_title()
    'Cells predicted for time 3.5 (○)'
    """
    view, ax = View(adata, basis, latent_key), panel(ax)
    view.draw(ax, color, alpha=0.5)
    shown = prediction.obsm[view.latent_key][:: 1 + prediction.n_obs // 2000]
    ax.scatter(*view.place(shown).T, facecolor="none", edgecolor="black", linewidths=0.5, s=11, rasterized=True)
    times = ", ".join(f"{t:g}" for t in np.unique(prediction.obs[_keys.PREDICTED_TIME]))
    ax.set_title(f"Cells predicted for time {times} (○)")
    return ax


def fates(
    adata: AnnData,
    probabilities: pd.DataFrame,
    fates: Sequence[Any] | None = None,
    basis: str | None = None,
    latent_key: str | None = None,
    ax: Any = None,
) -> list[Axes]:
    """Plot each cell's probability of reaching a fate, a panel per fate.

    Parameters
    ----------
    adata
        The cells. At most 30,000 random ones are drawn.
    probabilities
        The result of :func:`flatscvi.tl.fate_probabilities`. Its rows are matched to the cells by name.
    fates
        The fates to show, among the columns of ``probabilities``. By default all, or the 24 commonest.
    basis, latent_key
        The embedding to draw on, and the ``obsm`` key of the latent space, as in :func:`embedding`.
    ax
        The axes to draw on, one for each fate. By default a new figure is made.

    Returns
    -------
    A list of axes, one for each fate.

    Examples
    --------
    >>> probabilities = tl.fate_probabilities(flow, "cell_type")
    >>> axes = pl.fates(adata, probabilities)
    >>> [ax.get_title() for ax in axes]
    ['Becomes A', 'Becomes B']
    """
    view, table = View(adata, basis, latent_key), _per_cell(adata, probabilities)
    commonest = table.columns[table.mean().rank(ascending=False, method="first") <= MAX_PANELS]
    shown = list(commonest if fates is None else np.atleast_1d(np.asarray(fates, dtype=object)))
    for axes, fate in zip(grid := panels(ax, len(shown)), shown, strict=True):
        one_of("fates", fate, list(table))
        view.draw(axes, table[fate], "probability", cmap="viridis", vmin=0, vmax=1)
        axes.set_title(f"Becomes {text(fate)}")
    return grid


def modality_shares(
    adata: AnnData, shares: pd.DataFrame, basis: str | None = None, latent_key: str | None = None, ax: Any = None
) -> list[Axes]:
    """Plot where each modality tells cells apart, a panel per modality.

    Parameters
    ----------
    adata
        The cells, as an AnnData or a MuData. At most 30,000 random ones are drawn.
    shares
        The result of :meth:`flatscvi.FlatSCVI.get_modality_shares`. Its rows are matched to the cells by name.
    basis, latent_key
        The embedding to draw on, and the ``obsm`` key of the latent space, as in :func:`embedding`.
    ax
        The axes to draw on, one for each modality. By default a new figure is made.

    Returns
    -------
    A list of axes, one for each modality.
    """
    view, table = View(adata, basis, latent_key), _per_cell(adata, shares)
    for axes, (name, values) in zip(grid := panels(ax, table.shape[1]), table.items(), strict=True):
        view.draw(axes, values, "share of the metric", cmap="viridis")
        axes.set_title(f"{text(name)}: {values.mean():.0%} on average")
    return grid
