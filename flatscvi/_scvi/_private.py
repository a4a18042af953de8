"""The private names of scvi-tools that the models use, and its defaults that they undo."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from anndata import AnnData
from lightning.pytorch.callbacks import ModelCheckpoint
from scvi.data._constants import _ADATA_MINIFY_TYPE_UNS_KEY, _SCVI_UUID_KEY
from scvi.data._utils import _get_adata_minify_type
from scvi.model._utils import parse_device_args
from scvi.model.base import BaseModelClass
from scvi.model.base._save_load import _load_saved_files
from scvi.train import Trainer


def minified_type(adata: AnnData) -> str | None:
    """Return how the data was minified, if it was."""
    return _get_adata_minify_type(adata)


@contextmanager
def as_not_minified(adata: AnnData | None) -> Iterator[None]:
    """Hide that the data is minified, for a model that reads no counts."""
    kind = None if adata is None else adata.uns.pop(_ADATA_MINIFY_TYPE_UNS_KEY, None)
    try:
        yield
    finally:
        if adata is not None and kind is not None:
            adata.uns[_ADATA_MINIFY_TYPE_UNS_KEY] = kind


def choose_devices(accelerator: str, devices: int | list[int] | str) -> tuple[str, Any, Any]:
    """Return Lightning's accelerator and devices, and PyTorch's device."""
    return parse_device_args(accelerator, devices, return_device="torch")


def infer(module: Any, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Run a VAE's encoder on counts, even if its own data is minified."""
    return module._regular_inference(**module._get_inference_input(tensors, full_forward_pass=True))


@torch.no_grad()
def infer_cells(model: Any, cells: np.ndarray) -> dict[str, Any]:
    """Return the posteriors and library sizes of some of a model's cells."""
    tensors = next(iter(model._make_data_loader(model.adata, cells, len(cells))))
    return model.module.inference(**model.module._get_inference_input(tensors))


def saved_attributes(folder: str | os.PathLike, prefix: str | None, url: str | None) -> dict[str, Any]:
    """Return a saved model's attributes, without building it."""
    return _load_saved_files(str(folder), load_adata=False, prefix=prefix, map_location="cpu", backup_url=url)[0]


def release(model: BaseModelClass) -> None:
    """Let go of a model's AnnData, which scvi-tools would keep alive in a class attribute."""
    model._setup_adata_manager_store.pop(model.adata.uns[_SCVI_UUID_KEY], None)


@contextmanager
def quietly(names: tuple[str, ...] = ("scvi", "lightning.pytorch", "lightning.fabric")) -> Iterator[None]:
    """Hold back the informational messages of these loggers."""
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in levels:
        logger.setLevel(max(logger.getEffectiveLevel(), logging.WARNING))
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


class ResumableTrainer(Trainer):
    """scvi-tools' trainer, which otherwise takes checkpointing to mean its own callback, without resumption."""

    def __init__(self, **kwargs: Any) -> None:
        keepers = [c for c in kwargs["callbacks"] if type(c) is ModelCheckpoint]
        super().__init__(**kwargs | {"callbacks": [c for c in kwargs["callbacks"] if c not in keepers]})
        self.callbacks.extend(keepers)
