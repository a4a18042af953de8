"""Reading users' files, and writing outputs so that a failure never damages earlier ones."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import anndata as ad
import pandas as pd


def read_data(path: str | os.PathLike) -> ad.AnnData:
    """Open an ``.h5ad`` file or a ``.zarr`` store, read-only. An ``.h5ad`` file's ``X`` stays on disk."""
    path = Path(path).expanduser()
    if not path.exists():
        raise ValueError(f"{path} does not exist.")
    try:
        return ad.read_zarr(path) if path.is_dir() else ad.read_h5ad(path, backed="r")
    except Exception as error:  # h5py, zarr and anndata each have their own errors for a foreign or cut-off file
        raise ValueError(f"{path} is not a whole AnnData .h5ad file or .zarr store ({error}).") from error


def write_h5ad(adata: ad.AnnData, path: Path) -> None:
    """Write data, in a form that both supported versions of anndata read. A backed AnnData stays on its own file."""
    with ad.settings.override(allow_write_nullable_strings=True):
        (adata.to_memory() if adata.isbacked else adata).write_h5ad(path)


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
    folder = Path(folder)
    existed = folder.exists()
    stage = (folder if existed else folder.parent) / f".partial-{uuid4().hex[:8]}"
    stage.mkdir(parents=True)
    try:
        yield stage
        files = sorted(path for path in stage.rglob("*") if path.is_file())
        for path in files:
            with path.open("rb+") as handle:
                os.fsync(handle.fileno())  # a full disk must show before anything is replaced
        if not folder.exists():
            stage.rename(folder)
            return
        for path in files:
            target = folder / path.relative_to(stage)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
