"""Reading users' files, and writing outputs so that a failure never damages earlier ones."""

import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import anndata as ad
import h5py
import mudata
import numpy as np
import pandas as pd
from anndata.abc import CSRDataset
from filelock import FileLock, Timeout
from scipy import sparse

COPIED_CELLS = 10_000
_FROM_R = "In R, convert it with `anndataR::write_h5ad(readRDS(path), 'data.h5ad')`."
_FROM_10X = "In Python, convert it with `scanpy.{}(path).write_h5ad('data.h5ad')`, after adding the times to `obs`."


def read_data(path: str | os.PathLike) -> ad.AnnData:
    """Open an ``.h5ad`` or ``.h5mu`` file or a ``.zarr`` store, read-only. An ``.h5ad`` file's ``X`` stays on disk."""
    path = Path(path).expanduser()
    if not path.exists():
        raise ValueError(f"{path} does not exist.")
    if path.suffix.lower() in (".rds", ".rda", ".rdata"):
        raise ValueError(f"{path} is an R object. {_FROM_R}")
    if ".mtx" in path.suffixes or any(next(path.glob(f"{folder}*matrix.mtx*"), 0) for folder in ("", "*/", "outs/*/")):
        raise ValueError(f"{path} is 10x output. {_FROM_10X.format('read_10x_mtx')}")
    try:
        if path.suffix == ".h5mu":
            with _quiet_mudata():
                return mudata.read_h5mu(path)
        if path.is_dir():
            return ad.read_zarr(path)
        with h5py.File(path) as file:
            has_x = "X" in file
        return ad.read_h5ad(path, backed="r" if has_x else None)
    except Exception as error:  # h5py, zarr and anndata each have their own errors for a foreign or cut-off file
        advice = f" If it is 10x output: {_FROM_10X.format('read_10x_h5')}" if path.suffix == ".h5" else ""
        raise ValueError(
            f"{path} is not a whole AnnData .h5ad file or .zarr store, or .h5mu file ({error}).{advice}"
        ) from error


@contextmanager
def _quiet_mudata() -> Iterator[None]:
    """Let modalities name features alike, as a gene and its protein are. Their columns are found wherever they are."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*(var_names|Variable names|pull_on_update)")
        yield


def as_mudata(
    parts: Mapping[str, ad.AnnData], obs: pd.DataFrame, obsm: Mapping = {}, uns: Mapping = {}
) -> mudata.MuData:
    """Return modalities as a MuData, with these annotations of whichever cells they have."""
    with _quiet_mudata():
        mdata = mudata.MuData(dict(parts))
    rows = np.arange(len(obs)) if mdata.obs_names.equals(obs.index) else obs.index.get_indexer(mdata.obs_names)
    mdata.obs = obs.iloc[rows].copy()
    mdata.obsm.update({key: getattr(value, "iloc", value)[rows] for key, value in obsm.items() if key not in parts})
    mdata.uns.update(uns)
    return mdata


def write_data(data: Any, path: Path) -> None:
    """Write an AnnData or a MuData."""
    if isinstance(data, ad.AnnData):
        return write_h5ad(data, path)
    with _quiet_mudata(), ad.settings.override(allow_write_nullable_strings=True):
        mudata.write_h5mu(path, data)


def in_memory(adata: ad.AnnData) -> ad.AnnData:
    """Return the data, read in if it is backed."""
    return adata.to_memory() if adata.isbacked else adata


def _plain_labels(labels: pd.Index) -> pd.Index:
    return labels.astype(object) if isinstance(labels.dtype, pd.StringDtype) else labels


def _plain(value: Any) -> Any:
    """Return a frame, or a mapping of them, without the encodings that anndata added after 0.10."""
    if isinstance(value, Mapping):
        return {key: _plain(entry) for key, entry in value.items() if entry is not None and key is not None}
    if not isinstance(value, pd.DataFrame):
        return value
    frame = value.set_axis(_plain_labels(value.index))
    for name, column in frame.items():
        if isinstance(column.dtype, pd.StringDtype | pd.CategoricalDtype):
            labels = pd.Categorical(column)
            frame[name] = pd.Categorical.from_codes(labels.codes, _plain_labels(labels.categories), labels.ordered)
    return frame


def write_h5ad(adata: ad.AnnData, path: Path, cells: np.ndarray | None = None) -> None:
    """Write data, or the ``cells`` of a mask, in a form that anndata 0.10 reads, as R's converters need.

    The data itself is not changed. A backed ``X`` of sparse rows is copied in chunks.
    """
    stored = adata.X if adata.isbacked and not adata.is_view and isinstance(adata.X, CSRDataset) else None
    chosen = adata if cells is None else adata[cells]
    chosen = in_memory(chosen) if stored is None else chosen
    with pd.option_context("future.infer_string", False):
        parts = {
            name: _plain(getattr(chosen, name))
            for name in ("obs", "var", "uns", "obsm", "varm", "layers", "obsp", "varp")
        }
        raw = chosen.raw and {"X": chosen.raw.X[:], "var": _plain(chosen.raw.var), "varm": _plain(chosen.raw.varm)}
        ad.AnnData(chosen.X if stored is None else None, raw=raw, **parts).write_h5ad(path)
    if stored is not None:
        with h5py.File(path, "a") as file:
            empty = sparse.csr_matrix((0, adata.n_vars), dtype=stored.dtype)
            ad.io.write_elem(file, "X", empty, dataset_kwargs={"indptr_dtype": np.int64})
            for start in range(0, adata.n_obs, COPIED_CELLS):
                rows = slice(start, start + COPIED_CELLS)
                ad.io.sparse_dataset(file["X"]).append(stored[rows] if cells is None else stored[rows][cells[rows]])


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write a table. Text that a spreadsheet would run as a formula is quoted with an apostrophe."""

    def as_text(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value

    table.astype(object).map(as_text).rename(columns=as_text).to_csv(path, index=False)


@contextmanager
def staged(folder: str | os.PathLike) -> Iterator[Path]:
    """Yield an empty folder to write into, and move its files into ``folder`` only once all are complete.

    Each file is replaced by an atomic rename. Other files in ``folder`` are left alone.
    """
    with _made(Path(folder)) as folder:
        (stage := folder / f".partial-{uuid4().hex[:8]}").mkdir(parents=True)
        try:
            yield stage
            files = sorted(path for path in stage.rglob("*") if path.is_file())
            for path in files:
                with path.open("rb+") as handle:
                    os.fsync(handle.fileno())  # a full disk must show before anything is replaced
            for path in files:
                target = folder / path.relative_to(stage)
                target.parent.mkdir(exist_ok=True)
                path.replace(target)
        finally:
            shutil.rmtree(stage, ignore_errors=True)


@contextmanager
def _made(folder: Path) -> Iterator[Path]:
    """Make a folder, and remove it again if it was new and nothing came of it."""
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield folder
    finally:
        if not existed:
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def sole_writer(folder: Path, name: str) -> Iterator[None]:
    """Refuse to go on if another process is writing ``name`` in this folder. A killed one holds nothing."""
    lock = FileLock(folder / f".{name}.lock", blocking=False)
    with _made(folder):
        try:
            lock.acquire()
        except Timeout:
            raise ValueError(
                f"Another flatscvi is writing to {folder}. Wait for it, or choose another --out."
            ) from None
        try:
            yield
        finally:
            with suppress(OSError):
                Path(lock.lock_file).unlink()
            lock.release()
