"""A two-dimensional view of the latent space, on which any latent point can be placed."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from sklearn.neighbors import KNeighborsRegressor

from flatscvi import _keys
from flatscvi._checks import find_column, modalities_of, obs_column, points, some
from flatscvi._counts import normalised, read_rows
from flatscvi.experiment import Counts, noted_look, principal_plane, rows_of_part
from flatscvi.pl._style import OUTLINED, category_colours, side_legend, text

MAX_DRAWN = 30_000
BACKGROUND = "#d9d9d9"
MAX_NAMED = 40  # clusters that are named where they lie


def _expression(adata: AnnData, gene: str, rows: np.ndarray) -> tuple[np.ndarray, str] | None:
    """Return a gene's values in some cells, and what they are. Only counts are normalised."""
    for part in list(modalities_of(adata).values()) or [adata]:
        if gene in part.var_names:
            own = rows_of_part(adata, part)[rows]
            place, counts = part.var_names.get_indexer_for([gene])[0], Counts.find(part, own, ["counts", None])
            if counts is None:
                values, what = read_rows(part.X[:, [place]], np.maximum(own, 0)).toarray()[:, 0], gene
            else:
                blocks = (normalised(block, 1e4)[:, place] for _, block in counts.blocks(np.arange(len(own))))
                values, what = np.log1p(np.concatenate([b.toarray()[:, 0] for b in blocks])), f"{gene}, log(1 + CP10k)"
            return np.where(own >= 0, values, np.nan), what
    return None


class View:
    """Cells on an embedding: the latent space's first two principal components, or any ``obsm`` entry.

    Principal components are linear, so straight lines stay straight. On another embedding a latent point is placed
    among its nearest cells. At most 30,000 random cells are drawn.
    """

    def __init__(self, adata: AnnData, basis: str | None, latent_key: str | None) -> None:
        latent_key = latent_key or str(adata.uns.get(_keys.LATENT_KEY, _keys.LATENT))
        key = next((k for k in (basis or latent_key, f"X_{basis}") if k in adata.obsm), None)
        if key is None:
            raise KeyError(f"adata.obsm has no {basis or latent_key!r}. It has: {some(adata.obsm)}.")
        self.adata, self.latent_key, self._is_latent = adata, latent_key, key == latent_key
        self.rows = np.random.default_rng(0).permutation(adata.n_obs)[:MAX_DRAWN]
        coordinates = points(np.asarray(adata.obsm[key])[self.rows], name=f"adata.obsm[{key!r}]")
        if self._is_latent:
            noted = np.array(noted_look(adata, "planes", key))
            self._axes = noted if len(noted) == coordinates.shape[1] else principal_plane(coordinates)
        self._corners = noted_look(adata, "corners", key)
        self.xy = self.place(coordinates) if self._is_latent else coordinates[:, :2]
        self.name = "latent PC" if self._is_latent else key.removeprefix("X_").removeprefix("flatscvi_").upper()

    @property
    def z(self) -> np.ndarray:
        """The drawn cells' latent points."""
        return np.asarray(self.adata.obsm[self.latent_key])[self.rows]

    def place(self, z: Any) -> np.ndarray:
        """Return the positions of latent points (… × d) in the view."""
        z = np.asarray(z, dtype=float)
        if self._is_latent:
            return z @ self._axes
        neighbours = KNeighborsRegressor(min(10, len(self.xy)), weights="distance", algorithm="brute").fit(
            self.z, self.xy
        )
        return neighbours.predict(z.reshape(-1, z.shape[-1])).reshape(*z.shape[:-1], 2)

    def shift(self, velocity: np.ndarray) -> np.ndarray:
        """Return the drawn cells' latent velocities as directions in the view."""
        z, velocity = self.z, velocity[self.rows]
        step = 0.3 * np.sqrt(z.var(axis=0).sum() / max((velocity**2).sum(axis=1).mean(), 1e-30))
        return self.place(z + step * velocity) - self.place(z - step * velocity)

    def _values(self, color: Any) -> tuple[pd.Series, str | None]:
        """Return the drawn cells' values, and their name."""
        if not isinstance(color, str):
            return pd.Series(np.asarray(color)[self.rows]), None
        if find_column(self.adata, color) is None and (found := _expression(self.adata, color, self.rows)):
            return pd.Series(found[0]), found[1]
        return obs_column(self.adata, color).iloc[self.rows], color

    def draw(
        self, ax: Axes, color: Any = None, label: str | None = None, *, on_data: bool = False, **kwargs: Any
    ) -> None:
        """Scatter the cells: grey, or coloured by an ``obs`` column, a gene, or one value per cell."""
        style = {"s": float(np.clip(25_000 / len(self.xy), 1, 20)), "linewidths": 0, "rasterized": True} | kwargs
        values, name = (None, None) if color is None else self._values(color)
        if self._corners:
            ax.update_datalim(self._corners)
        if values is None:
            ax.scatter(*self.xy.T, color=BACKGROUND, **style)
        elif pd.api.types.is_numeric_dtype(values) and values.dtype != bool:
            known = pd.concat([values.astype(float), pd.Series(noted_look(self.adata, "ranges", name), dtype=float)])
            scale = {"vmin": known.min(), "vmax": known.max()}
            if name == _keys.GROWTH_RATE:
                limit, name = known.abs().quantile(0.99) or 1.0, "change in share (log, per unit of time)"
                scale = {"vmin": -limit, "vmax": limit, "cmap": "coolwarm"}
            dots = ax.scatter(*self.xy.T, c=values.to_numpy(float), **scale | style)
            ax.figure.colorbar(dots, ax=ax, shrink=0.7, label=text(label or name or ""))
        else:
            labels = pd.Categorical(values)
            colours = category_colours(labels.categories, self.adata, name)
            shades = to_rgba_array([*(colours[category] for category in labels.categories), BACKGROUND])
            ax.scatter(*self.xy.T, c=shades[labels.codes], **style)
            shown = labels.remove_unused_categories().categories
            if on_data and len(shown) <= MAX_NAMED:
                for category in shown:
                    own = self.xy[labels == category]
                    middle = own[np.abs(own - np.median(own, axis=0)).sum(axis=1).argmin()]
                    ax.text(*middle, text(category), ha="center", fontsize="small", path_effects=OUTLINED)
            else:
                side_legend(ax, {category: colours[category] for category in shown}, label or name)
        ax.set(xticks=[], yticks=[], xlabel=f"{text(self.name)} 1", ylabel=f"{text(self.name)} 2")
