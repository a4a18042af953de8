"""The base of all models: running a plan, and saving and loading safely."""

import inspect
import json
import logging
import os
import signal
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

import joblib
import numpy as np
import pandas as pd
import scvi
import torch
from anndata import AnnData
from lightning.pytorch.callbacks import ModelCheckpoint
from mudata import MuData
from scvi.model.base import BaseModelClass

from flatscvi import _keys
from flatscvi._checks import as_list, some, whole
from flatscvi._io import staged, write_data
from flatscvi._scvi import ResumableTrainer, quietly
from flatscvi.training._checkpoints import Checkpoints
from flatscvi.training._cluster import Hardware, alone
from flatscvi.training._formats import FORMAT_VERSION, check_format, migrate
from flatscvi.training._plan import Plan, fixed_seed

CHECKPOINTS_PER_RUN = 20
_SHAPE_TRAINING = (
    "precision",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "max_steps",
    "limit_train_batches",
)

_NOISE = (  # advice about loaders and logging that does not apply to ours
    ".*does not have many workers",
    ".*but have no logger configured",
    ".*It is recommended to use `self.log.*sync_dist",
    ".*Checkpoint directory .* exists and is not empty",
    ".*early_stopping was automatically disabled",
    ".*LeafSpec",
    ".*AccumulateGrad node's stream does not match",  # CUDA graphs are recorded on a stream of their own
    ".*Total length of .* across ranks is zero",
)


@contextmanager
def _keeping_ctrl_c() -> Iterator[None]:
    """Undo Lightning's ignoring of Ctrl-C after the first one, which outlives the run."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)


@contextmanager
def _rounded_products() -> Iterator[None]:
    """Let a CPU that has bfloat16 use it in matrix products, which halves their time. Sums stay in float32."""
    backend: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, backend.fp32_precision = backend.fp32_precision, "bf16"
    try:
        yield
    finally:
        backend.fp32_precision = before


class Model(BaseModelClass):
    """An scvi-tools model whose training survives faults, and whose files are atomic, versioned and portable."""

    def __init__(self, adata: AnnData | None = None, registry: dict | None = None) -> None:
        super().__init__(adata, registry)
        self.format_version_ = FORMAT_VERSION
        self.history_: dict[str, Any] | None = None
        self._is_follower = False  # whether it was trained by one of a distributed fit's later processes
        self._origin: str | None = None  # tells the weights that it started from, if they were not random
        weakref.finalize(self, self._per_instance_manager_store.pop, self.id, None)

    def _data_identity(self) -> Any:
        """Return what tells this model's training data, with its labels, from any other."""
        raise NotImplementedError

    def _signature(self, settings: dict[str, Any], trainer_kwargs: dict) -> str:
        """Return what a checkpoint must share with this run: everything that the weights depend on."""
        settings = settings | {name: trainer_kwargs.get(name) for name in _SHAPE_TRAINING}
        typed = json.dumps(
            [settings, self.init_params_], sort_keys=True, default=lambda value: np.asarray(value).tolist()
        )
        return joblib.hash((self._data_identity(), self._origin, typed, fixed_seed()))

    def _fit(
        self,
        plan: Plan,
        max_epochs: int,
        *,
        hardware: Hardware,
        settings: dict[str, Any],
        checkpoint_dir: str | os.PathLike | None,
        trainer_kwargs: dict,
    ) -> None:
        """Run a plan. However the run ends, the model holds its best or last good weights and its history."""
        max_epochs = whole("max_epochs", max_epochs)
        if not torch.cuda.is_available():  # Lightning's setting makes each optimiser step look for NVIDIA's driver
            os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
        options: dict = {"logger": False, "limit_val_batches": 0, "use_distributed_sampler": False} | trainer_kwargs
        options |= {"accelerator": hardware.accelerator, "devices": hardware.devices, "max_epochs": max_epochs}
        options["callbacks"] = list(options.get("callbacks") or [])
        options["plugins"] = [*as_list(options.get("plugins")), Checkpoints()]
        if options.get("precision") in ("16-true", "bf16-true"):
            raise ValueError("Half precision cannot hold counts exactly. Pass `precision='bf16-mixed'`.")
        plan.records_rate = options.pop("learning_rate_monitor", False)
        is_distributed = hardware.is_several or options.get("num_nodes", 1) > 1
        if is_distributed:  # under SLURM, Lightning would resume from any model's requeue checkpoint in this folder
            options.setdefault("default_root_dir", Path(scvi.settings.logging_dir, uuid4().hex))
        resume_from = options.pop("ckpt_path", None)
        plan.signature = cache(lambda: self._signature(settings | {"max_epochs": max_epochs}, trainer_kwargs))
        plan.progress["history"] = self._plain_history()  # a checkpoint replaces it, so no epoch is listed twice
        if checkpoint_dir is not None:
            path = Path(checkpoint_dir) / f"{type(self).__name__}.ckpt"
            every = max(1, max_epochs // CHECKPOINTS_PER_RUN)
            keeper = ModelCheckpoint(
                path.parent, path.stem, every_n_epochs=every, save_on_train_epoch_end=True, enable_version_counter=False
            )
            options["callbacks"].append(keeper)
            resume_from = resume_from or (path if path.exists() else None)
        if resume_from is not None:
            logging.getLogger(_keys.LOGGER).info(f"Resuming from {resume_from}.")
        with (
            warnings.catch_warnings(),
            _keeping_ctrl_c(),
            quietly(("lightning.pytorch",)),  # banners and tips
            nullcontext() if is_distributed else alone(),
        ):
            for message in _NOISE:
                warnings.filterwarnings("ignore", message)
            trainer = ResumableTrainer(**options)
            trainer._model = self  # scvi-tools' callbacks look for it
            try:
                with _rounded_products() if plan.rounds_products and not options.get("precision") else nullcontext():
                    trainer.fit(plan, ckpt_path=resume_from)
            except SystemExit:  # how Lightning ends on SIGTERM (with status 0) and on Ctrl-C
                raise (SystemExit(128 + signal.SIGTERM) if trainer.received_sigterm else KeyboardInterrupt()) from None
            finally:
                plan.restore()
                self._is_follower = trainer.global_rank > 0
                self.module.float().eval()
                self.to_device(hardware.device if trainer.world_size == 1 else trainer.strategy.root_device)
                if plan.progress["history"] or (trainer.global_step and not plan.progress["diverged"]):
                    self._set_history(plan.progress["history"])
                    self.is_trained_ = True
                    self._after_training()
        if plan.progress["diverged"]:
            raise RuntimeError(
                f"The loss became NaN in epoch {trainer.current_epoch}, so training stopped and the model keeps its "
                "last good weights. "
                f"Train again with a lower learning rate, such as plan_kwargs={{'lr': {plan.lr / 10:g}}}."
            )

    def _after_training(self) -> None:
        """Store whatever is derived from the trained weights."""

    def _plain_history(self) -> dict[str, list[float]]:
        return {name: frame[name].tolist() for name, frame in (self.history_ or {}).items()}

    def _set_history(self, plain: dict[str, Any]) -> None:
        self.history_ = {name: pd.DataFrame({name: values}).rename_axis("epoch") for name, values in plain.items()}

    def _get_user_attributes(self) -> list[tuple[str, Any]]:
        # Built-in types and arrays only: a pickled pandas object doesn't load under another major version.
        saved = {name: value for name, value in vars(self).items() if name.endswith("_")}
        return list((saved | {"history_": self._plain_history()}).items())

    def save(
        self,
        dir_path: str | os.PathLike,
        prefix: str | None = None,
        overwrite: bool = False,
        save_anndata: bool = False,
        **kwargs: Any,
    ) -> None:
        """Save the model to a folder. An earlier save is replaced only once the new one is complete.

        After a distributed fit, only its first process writes.

        Parameters
        ----------
        dir_path, prefix
            The folder, and a prefix for its files' names.
        overwrite
            Replace a model that is already there.
        save_anndata
            Save the data too.
        **kwargs
            Arguments of :meth:`scvi.model.SCVI.save`.
        """
        if self._is_follower:
            return
        if Path(dir_path, f"{prefix or ''}model.pt").exists() and not overwrite:
            raise ValueError(f"{dir_path} already holds a model. Choose another folder, or pass `overwrite=True`.")
        data_file = (prefix or "") + ("mdata.h5mu" if isinstance(self.adata, MuData) else "adata.h5ad")
        if save_anndata and Path(dir_path, data_file).exists() and not overwrite:
            raise ValueError(f"{dir_path} already holds data. Choose another folder, or pass `overwrite=True`.")
        with staged(dir_path) as stage:
            super().save(str(stage), prefix, overwrite=True, save_anndata=False, **kwargs)
            if save_anndata:
                write_data(self._require_data(), stage / data_file)

    @classmethod
    def load(
        cls,
        dir_path: str | os.PathLike,
        adata: AnnData | None = None,
        accelerator: str = "auto",
        device: int | str = "auto",
        prefix: str | None = None,
        backup_url: str | None = None,
    ) -> Self:
        """Load a saved model, as in scvi-tools. The file is a pickle: load only what you trust.

        Parameters
        ----------
        dir_path, prefix
            The folder, and the prefix that it was saved with.
        adata
            The data, unless it was saved with the model. Calls that need no cells work without.
        accelerator, device
            Where to put the model.
        backup_url
            Where to download the model from if it is not in the folder.

        Returns
        -------
        The model.
        """
        saved = check_format(dir_path, prefix, backup_url)
        adata = cls._for_model(adata, saved) if isinstance(adata, AnnData | MuData) else adata
        Hardware.choose(accelerator, device)
        with warnings.catch_warnings(), alone():
            warnings.filterwarnings("ignore", "Save path contains no saved anndata")  # our models work without
            model = super().load(str(dir_path), adata, accelerator, device, prefix, backup_url)
        model._set_history(model.history_)
        model._after_loading()
        return model

    @classmethod
    def _for_model(cls, adata: AnnData, saved: Mapping[str, Any]) -> AnnData:
        """Return the data as a model with the attributes ``saved`` takes it."""
        return adata

    def _after_loading(self) -> None:
        migrate(self)
        self._note_origin()

    def _note_origin(self) -> None:
        self._origin = joblib.hash([value.numpy(force=True) for value in self.module.state_dict().values()])

    @classmethod
    def _check_set_up(cls, kwargs: dict) -> None:
        """Refuse a mistyped argument of ``setup_anndata``, whose ``**kwargs`` are only for ``load``."""
        if kwargs and "source_registry" not in kwargs:
            known = [name for name in inspect.signature(cls.setup_anndata).parameters if name != "kwargs"]
            raise TypeError(
                f"`{cls.__name__}.setup_anndata` has no argument {some(kwargs)}. It takes {some(known, 20)}."
            )

    def _require_trained(self) -> None:
        if not self.is_trained_:
            raise ValueError(f"This {type(self).__name__} is not trained. Call `.train()` first.")

    def _require_data(self, adata: AnnData | None = None) -> AnnData:
        if adata is None and self.adata is None:
            raise ValueError(f"This {type(self).__name__} was loaded without data. Pass `adata` to `load`.")
        return self.adata if adata is None else adata
