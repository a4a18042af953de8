"""What the flow knows about each cell."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from flatscvi._checks import obs_column, points, some
from flatscvi._time import TimeAxis, plain

MAX_LATENT = 512


def read_latent(adata: AnnData, key: str) -> np.ndarray:
    """Return an embedding, checked."""
    if key not in adata.obsm:
        raise KeyError(
            f"adata.obsm has no {key!r}. Store the embedding with `adata.obsm[{key!r}] = "
            f"vae.get_latent_representation()`, or choose `latent_key` among: {some(adata.obsm)}."
        )
    shape = adata.obsm[key].shape
    if len(shape) == 2 and shape[1] > MAX_LATENT:
        raise ValueError(f"adata.obsm[{key!r}] has {shape[1]:,} dimensions, and the flow takes up to {MAX_LATENT}.")
    return points(adata.obsm[key][:, None] if len(shape) == 1 else adata.obsm[key], name=f"adata.obsm[{key!r}]")


def read_labels(adata: AnnData, key: str | None, allow_missing: bool = False) -> np.ndarray:
    """Return a column as built-in values. A missing label, or column, is None."""
    if key is None:
        return np.full(adata.n_obs, None)
    codes, labels = pd.factorize(obs_column(adata, key))
    if (codes < 0).any() and not allow_missing:
        raise ValueError(f"obs[{key!r}] is missing for {(codes < 0).sum():,} cells. Fill it in or drop them.")
    return np.array([*map(plain, labels), None], dtype=object)[codes]


@dataclass(frozen=True)
class Cells:
    """Arrays with an entry per cell. The flow keeps a copy, so that it can sample without the data."""

    names: np.ndarray
    z: np.ndarray
    time: np.ndarray
    condition: np.ndarray
    group: np.ndarray
    sample: np.ndarray
    growth_prior: np.ndarray

    @classmethod
    def read(cls, adata: AnnData, keys: dict[str, Any], axis: TimeAxis, z: np.ndarray | None = None) -> Self:
        """Read the columns that ``keys``, the arguments of ``setup_anndata``, name."""
        growth = np.zeros(adata.n_obs)
        if (key := keys.get("growth_key")) is not None:
            growth = points(obs_column(adata, key).to_frame(), name=f"obs[{key!r}]")[:, 0].copy()
        return cls(
            np.array(adata.obs_names, dtype=object),
            read_latent(adata, keys["latent_key"]).copy() if z is None else z,
            axis.times_of(obs_column(adata, keys["time_key"])),
            read_labels(adata, keys.get("condition_key"), allow_missing=True),
            read_labels(adata, keys.get("couple_within")),
            read_labels(adata, keys.get("sample_key")),
            growth,
        )

    def subset(self, rows: np.ndarray) -> Self:
        """Return some of the cells."""
        return type(self)(**{name: values[rows] for name, values in vars(self).items()})

    @property
    def index(self) -> pd.Index:
        """The cells' names."""
        return pd.Index(self.names)

    def rows_in(self, names: pd.Index) -> np.ndarray:
        """Return each cell's position among ``names``, or −1 where it is absent or its name is ambiguous."""
        if len(names) == len(self.names) and (np.asarray(names) == self.names).all():
            return np.arange(len(names))
        unique = np.flatnonzero(~names.duplicated(keep=False))
        found = np.append(unique, -1)[names[unique].get_indexer(self.index)]
        return np.where(self.index.duplicated(keep=False), -1, found)
