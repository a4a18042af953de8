"""What the plots share: panels, colours and text."""

from math import ceil
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from flatscvi._checks import find_column

PALETTE = [*plt.colormaps["tab20"](np.r_[0:20:2, 1:20:2]), *plt.colormaps["tab20b"](np.arange(20))]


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


def category_colours(categories: Any, adata: AnnData | None = None, key: str | None = None) -> dict[Any, Any]:
    """Return each category's colour: from ``uns[f"{key}_colors"]`` if scanpy has stored them."""
    column = None if adata is None else find_column(adata, key)
    known = [] if column is None else list(pd.Categorical(column).categories)
    stored = list(adata.uns.get(f"{key}_colors", [])) if adata is not None else []
    ordered = list(dict.fromkeys([*known, *categories]))
    colours = {category: PALETTE[i % len(PALETTE)] for i, category in enumerate(ordered)}
    return colours | (dict(zip(known, stored, strict=False)) if len(stored) >= len(known) else {})


def side_legend(ax: Axes, colours: dict[Any, Any], title: Any = None) -> None:
    """Put a legend of coloured dots to the right of the axes."""
    dots = [plt.Line2D([], [], marker="o", linestyle="", color=c, label=text(label)) for label, c in colours.items()]
    options = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False, "fontsize": "small"}
    ax.legend(handles=dots, title=title and text(title), ncols=ceil(len(dots) / 18), handletextpad=0.1, **options)
