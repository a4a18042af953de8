"""Checks of users' arguments, each with an error that names the cause and the cure."""

import os
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
from anndata import AnnData
from scipy import sparse


def some(values: Iterable[Any], limit: int = 8) -> str:
    """List the first few values for a message."""
    shown = [repr(v.item() if isinstance(v, np.generic) else v) for v in values]
    return ", ".join(shown[:limit]) + (f" and {len(shown) - limit:,} more" if len(shown) > limit else "")


def as_list(value: Any) -> list:
    """Return nothing, one label or several as a list."""
    return [] if value is None else list(value) if pd.api.types.is_list_like(value) else [value]


def modalities_of(data: Any) -> dict[str, AnnData]:
    """Return a MuData's modalities. An AnnData has none."""
    return dict(getattr(data, "mod", {}))


def find_column(data: AnnData, key: Any) -> pd.Series | None:
    """Return ``data.obs[key]`` or, from a MuData, its modalities' column. ``"rna:batch"`` prefers that one's."""
    parts, (name, _, bare) = modalities_of(data), str(key).partition(":")
    if is_named := name in parts and bare in parts[name].obs:
        parts = {name: parts[name]} | parts
    elif key in data.obs:
        return data.obs[key]
    found = None
    for name, part in parts.items():
        if (own := part.obs.get(bare if is_named else key)) is None:
            continue
        own = own if own.index.equals(data.obs_names) else own.reindex(data.obs_names)
        if found is None:
            found = own.rename(key)
        elif not is_named and (found.astype(object) != own.astype(object))[found.notna() & own.notna()].any():
            raise ValueError(f"The modalities disagree on obs[{key!r}]. Name one, as in '{name}:{key}'.")
        elif found.isna().any():
            found = found.fillna(own) if found.dtype == own.dtype else found.astype(object).fillna(own.astype(object))
    return found


def obs_column(adata: AnnData, key: str) -> pd.Series:
    """Return ``adata.obs[key]``, or say which columns there are."""
    if (found := find_column(adata, key)) is None:
        tables = [adata.obs, *(part.obs for part in modalities_of(adata).values())]
        columns = dict.fromkeys(c for table in tables for c in table if not str(c).startswith("_scvi"))
        raise KeyError(f"adata.obs has no column {key!r}. Its columns are: {some(columns, 30)}.")
    return found


def one_of(name: str, value: Any, options: Sequence[Any], why: str = "") -> None:
    """Refuse a value that is not among the options."""
    if value not in options:
        raise ValueError(f"`{name}` must be one of {some(options, 30)}, not {value!r}. {why}".strip())


def whole(name: str, value: Any, minimum: int = 1) -> int:
    """Return a whole number that is at least ``minimum``."""
    if not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"`{name}` must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def non_negative(name: str, value: Any) -> float:
    """Return a finite number that is at least zero."""
    if not isinstance(value, Real) or not 0 <= float(value) < np.inf:
        raise ValueError(f"`{name}` must be a finite number of at least 0, not {value!r}.")
    return float(value)


def as_level(level: Any) -> float:
    """Return the level of an interval."""
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ValueError(f"`level` must be between 0 and 1, not {level!r}.")
    return float(level)


def points(values: Any, n_dims: int | None = None, name: str = "z") -> np.ndarray:
    """Return points as a finite float64 array, cells × dimensions. A single point becomes one row."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
    array = np.atleast_2d(np.asarray(values.toarray() if sparse.issparse(values) else values, dtype=np.float64))
    if array.ndim != 2 or (n_dims is not None and array.shape[1] != n_dims):
        raise ValueError(f"`{name}` must have shape (cells, {n_dims or 'dimensions'}), not {np.shape(values)}.")
    bad = np.flatnonzero(~np.isfinite(array).all(axis=1))
    if len(bad):
        raise ValueError(f"`{name}` holds NaN or infinite values in {len(bad):,} rows ({some(bad)}). Drop those cells.")
    return array


def positions(selection: Any, names: pd.Index, what: str = "cells") -> np.ndarray:
    """Turn positions, a mask or names into positions, in the order given. ``None`` selects everything."""
    if selection is None:
        return np.arange(len(names))
    if isinstance(selection, pd.Series) and selection.dtype == bool and not selection.index.equals(names):
        by_name = selection.index.is_unique and names.isin(selection.index).all()
        selection = selection.loc[names] if by_name else selection
    chosen = np.atleast_1d(np.asarray(selection))
    if chosen.dtype == bool:
        if len(chosen) != len(names):
            raise ValueError(f"The mask has {len(chosen):,} entries, but there are {len(names):,} {what}.")
        chosen = np.flatnonzero(chosen)
    if not len(chosen):
        raise ValueError(f"No {what} were selected.")
    if chosen.dtype.kind in "iu":
        if chosen.min() < -len(names) or chosen.max() >= len(names):
            raise ValueError(f"Positions run from {chosen.min()} to {chosen.max()}, but there are {len(names)} {what}.")
        return chosen % len(names)
    found, missing = names.get_indexer_non_unique(pd.Index(chosen))
    if len(missing):
        raise KeyError(f"These {what} are not in the data: {some(chosen[missing])}.")
    return found


def memory_limit(cgroups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> float:
    """Return the bytes that this process may use: the least of the machine's, a container's and a SLURM job's."""
    limits = [float(psutil.virtual_memory().total)]
    for line in own.read_text().splitlines() if own.exists() else []:
        _, controllers, group = line.split(":", 2)
        root, name = (cgroups / "memory", "memory.limit_in_bytes") if controllers else (cgroups, "memory.max")
        if not controllers or "memory" in controllers.split(","):
            inner = Path(group.lstrip("/"))
            files = [root / folder / name for folder in (inner, *inner.parents)]
            limits += [
                int(text) for file in files if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdigit()
            ]
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    limits.append(2**20 * int(os.environ.get("SLURM_MEM_PER_NODE", per_cpu)) or np.inf)
    return min(limits)


def fits_in_memory(shape: Sequence[int], bytes_each: int, way_out: str) -> None:
    """Refuse a result that would take more than three quarters of the memory that this process may use."""
    needed = float(np.prod(shape, dtype=float)) * bytes_each
    if needed > 2**26 and needed > 0.75 * (total := memory_limit()):
        size = " × ".join(f"{n:,}" for n in shape)
        raise ValueError(
            f"A result of {size} values needs {needed / 1e9:,.1f} GB of memory, and this process may use "
            f"{total / 1e9:,.1f} GB. {way_out}"
        )
