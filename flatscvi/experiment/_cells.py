"""What is known about each cell."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from flatscvi._checks import as_list, obs_column, points, some
from flatscvi._labels import plain
from flatscvi.experiment._axis import TimeAxis
from flatscvi.experiment._clones import NO_CLONE, read_clones

MAX_LATENT = 512


@dataclass(frozen=True)
class Keys:
    """Where an AnnData holds the experiment: the arguments of ``LatentFlowModel.setup_anndata``."""

    time_key: str
    latent_key: str | None = None  # none until there is an embedding
    time_map: Mapping[Any, float] | None = None
    condition_key: str | None = None
    couple_within: str | Sequence[str] | None = None
    sample_key: str | None = None
    growth_key: str | None = None
    clone_key: str | None = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """Pick the keys out of a call's arguments."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls) if field.name in arguments})

    @property
    def groups(self) -> list[str]:
        """The ``obs`` columns of ``couple_within``."""
        return as_list(self.couple_within)

    @property
    def columns(self) -> list[str]:
        """The ``obs`` columns of the design, other than time."""
        named = [self.condition_key, *self.groups, self.sample_key, self.growth_key, self.clone_key]
        return [key for key in named if key is not None]


def read_latent(adata: AnnData, key: str | None) -> np.ndarray:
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
        are_many = len(labels) > (codes >= 0).sum() / 50
        cure = " If these are lineage barcodes, pass them as `clone_key`." if are_many else ""
        raise ValueError(f"obs[{key!r}] is missing for {(codes < 0).sum():,} cells. Fill it in or drop them.{cure}")
    return np.array([*map(plain, labels), None], dtype=object)[codes]


def _read_groups(adata: AnnData, keys: list[str]) -> np.ndarray:
    if len(keys) < 2:
        return read_labels(adata, keys[0] if keys else None)
    return np.fromiter(zip(*(read_labels(adata, key) for key in keys), strict=True), dtype=object)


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
    clone: np.ndarray  # a number, or −1 for a cell with no barcode

    @classmethod
    def read(cls, adata: AnnData, keys: Keys, axis: TimeAxis) -> Self:
        """Read the columns that ``keys`` name."""
        growth = np.zeros(adata.n_obs)
        if keys.growth_key is not None:
            growth = points(obs_column(adata, keys.growth_key).to_frame(), name=f"obs[{keys.growth_key!r}]")[:, 0]
        time, group = axis.times_of(obs_column(adata, keys.time_key)), _read_groups(adata, keys.groups)
        clone = np.full(adata.n_obs, NO_CLONE)
        if keys.clone_key is not None:
            clone = read_clones(obs_column(adata, keys.clone_key), time, group)
        return cls(
            names=np.array(adata.obs_names, dtype=object),
            z=np.empty((adata.n_obs, 0)) if keys.latent_key is None else read_latent(adata, keys.latent_key).copy(),
            time=time,
            condition=read_labels(adata, keys.condition_key, allow_missing=True),
            group=group,
            sample=read_labels(adata, keys.sample_key),
            growth_prior=growth.copy(),
            clone=clone,
        )

    def subset(self, rows: np.ndarray) -> Self:
        """Return some of the cells."""
        return type(self)(**{name: values[rows] for name, values in vars(self).items()})

    @property
    def index(self) -> pd.Index:
        """The cells' names."""
        return pd.Index(self.names)
