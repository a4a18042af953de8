"""A two-dimensional view of the latent space, on which any latent point can be placed."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from sklearn.neighbors import KNeighborsRegressor

from flatscvi import _keys
from flatscvi._checks import obs_column, points, some
from flatscvi.pl._style import category_colours, side_legend, text

MAX_DRAWN = 30_000
BACKGROUND = "#d9d9d9"
_MEANINGS: dict[Any, str] = {_keys.GROWTH_RATE: "change in share (log, per unit of time)"}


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
            self._centre = coordinates.mean(axis=0)
            vectors = np.linalg.eigh(np.atleast_2d(np.cov(coordinates.T)))[1][:, ::-1]
            vectors = vectors * np.sign(np.diag(vectors[np.abs(vectors).argmax(axis=0)]))  # signs are arbitrary
            self._axes = np.pad(vectors, ((0, 0), (0, 1)))[:, :2]
        self.xy = self.place(coordinates) if self._is_latent else coordinates[:, :2]
        self.name = "latent PC" if self._is_latent else key.removeprefix("X_").upper()

    @property
    def z(self) -> np.ndarray:
        """The drawn cells' latent points."""
        return np.asarray(self.adata.obsm[self.latent_key])[self.rows]

    def place(self, z: Any) -> np.ndarray:
        """Return the positions of latent points (… × d) in the view."""
        z = np.asarray(z, dtype=float)
        if self._is_latent:
            return (z - self._centre) @ self._axes
        neighbours = KNeighborsRegressor(min(10, len(self.xy)), weights="distance", algorithm="brute").fit(
            self.z, self.xy
        )
        return neighbours.predict(z.reshape(-1, z.shape[-1])).reshape(*z.shape[:-1], 2)

    def shift(self, velocity: np.ndarray) -> np.ndarray:
        """Return the drawn cells' latent velocities as directions in the view."""
        z, velocity = self.z, velocity[self.rows]
        step = 0.3 * np.sqrt(z.var(axis=0).sum() / max((velocity**2).sum(axis=1).mean(), 1e-30))
        return self.place(z + step * velocity) - self.place(z - step * velocity)

    def draw(self, ax: Axes, color: Any = None, label: str | None = None, **kwargs: Any) -> None:
        """Scatter the cells: grey, or coloured by an ``obs`` column or by one value per cell."""
        style = {"s": float(np.clip(25_000 / len(self.xy), 1, 20)), "linewidths": 0, "rasterized": True} | kwargs
        key = color if isinstance(color, str) else None
        values = None if color is None else obs_column(self.adata, key) if key else pd.Series(np.asarray(color))
        if values is None:
            ax.scatter(*self.xy.T, color=BACKGROUND, **style)
        elif pd.api.types.is_numeric_dtype(values) and values.dtype != bool:
            dots = ax.scatter(*self.xy.T, c=values.to_numpy(float)[self.rows], **style)
            ax.figure.colorbar(dots, ax=ax, shrink=0.7, label=text(label or _MEANINGS.get(key, key) or ""))
        else:
            labels = pd.Categorical(values)
            colours = category_colours(labels.categories, self.adata, key)
            ax.scatter(*self.xy.T, c=to_rgba_array([*colours.values(), BACKGROUND])[labels.codes[self.rows]], **style)
            side_legend(ax, {c: colours[c] for c in labels.remove_unused_categories().categories}, label or key)
        ax.set(xticks=[], yticks=[], xlabel=f"{text(self.name)} 1", ylabel=f"{text(self.name)} 2")
