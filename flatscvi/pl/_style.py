"""What the plots share: panels, colours and text."""

from math import ceil
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke

from flatscvi import _keys
from flatscvi._checks import find_column
from flatscvi.experiment import noted_look

MAX_PANELS = 24
PALETTE = [*plt.colormaps["tab20"](np.r_[0:20:2, 1:20:2]), *plt.colormaps["tab20b"](np.arange(20))]
OUTLINED = [withStroke(linewidth=2.2, foreground="white")]  # keeps text readable over cells


def text(label: Any) -> str:
    """Return a label that matplotlib shows as it is: not as mathematics, and not hidden from legends."""
    shown = f"{label:g}" if isinstance(label, float) else str(label)
    return (" " if shown.startswith("_") else "") + shown.replace("$", r"\$")


def panels(ax: Any, n: int, size: tuple[float, float] = (3.6, 3.0), n_columns: int = 4) -> list[Axes]:
    """Return the user's ``n`` axes, or a new grid of them."""
    if ax is not None:
        if len(given := list(np.ravel(ax))) != n:
            raise ValueError(f"This plot has {n} panels, and `ax` has {len(given)}.")
        return given
    columns = min(n, n_columns)
    rows = ceil(n / columns)
    grid = plt.subplots(
        rows, columns, figsize=(size[0] * columns, size[1] * rows), layout="constrained", squeeze=False
    )[1]
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    for spare in grid.flat[n:]:
        spare.remove()
    return list(grid.flat[:n])


def panel(ax: Axes | None, size: tuple[float, float] = (6.0, 4.4)) -> Axes:
    """Return the user's axes, or new ones."""
    return panels(ax, 1, size)[0]


def time_axis(table: pd.DataFrame) -> str:
    """Return the name of a frame's time axis, with its unit."""
    return text(table.attrs.get(_keys.TIME_LABEL, "time"))


def time_ticks(ax: Axes, times: list[float], table: pd.DataFrame) -> None:
    """Label evenly spaced time points, as many as fit side by side."""
    labels = [f"{time:.4g}" for time in times]
    inches = 0.7 * ax.get_position().width * ax.get_figure(root=True).get_figwidth()  # type: ignore[union-attr]
    ticks = range(0, len(times), ceil(len(times) * 0.085 * (max(map(len, labels)) + 1) / inches))
    ax.set_xticks(ticks, [labels[k] for k in ticks], fontsize="small")
    ax.set_xlabel(f"{time_axis(table)}, not to scale")


def category_colours(categories: Any, adata: AnnData | None = None, key: str | None = None) -> dict[Any, Any]:
    """Return each category's colour: scanpy's in ``uns[f"{key}_colors"]``, or by its place in the whole data."""
    column = None if adata is None else find_column(adata, key)
    known = [] if column is None else list(pd.Categorical(column).categories)
    stored = list(adata.uns.get(f"{key}_colors", [])) if adata is not None else []
    ordered = list(dict.fromkeys([*known, *categories]))
    names = dict.fromkeys([*noted_look(adata, "categories", key), *map(str, ordered)])
    places = {name: place for place, name in enumerate(names)}
    colours = {category: PALETTE[places[str(category)] % len(PALETTE)] for category in ordered}
    return colours | (dict(zip(known, stored, strict=False)) if len(stored) >= len(known) else {})


def side_legend(ax: Axes, colours: dict[Any, Any], title: Any = None) -> None:
    """Put a legend of coloured dots to the right of the axes."""
    dots = [plt.Line2D([], [], marker="o", linestyle="", color=c, label=text(label)) for label, c in colours.items()]
    options = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False, "fontsize": "small"}
    ax.legend(handles=dots, title=title and text(title), ncols=ceil(len(dots) / 18), handletextpad=0.1, **options)
