"""The base of the models that encode counts: set-up, the validation split and the length of training."""

import os
from math import ceil
from typing import Any

import numpy as np
import torch
from anndata import AnnData
from scvi import REGISTRY_KEYS
from scvi.data import fields
from scvi.data._utils import _get_adata_minify_type
from torch import Tensor

from flatscvi._checks import obs_column, points, positions, whole
from flatscvi._scvi._fields import CountsField, Manager, check_genes
from flatscvi._scvi._loader import CellLoader, read_covariates
from flatscvi._scvi._model import Model
from flatscvi._scvi._plan import CellPlan, fixed_seed

MAX_VALIDATION_CELLS = 4096
MIN_CELLS = 10


def default_epochs(n_cells: int, batch_size: int) -> int:
    """Return the default length of training: 2,400 steps at 5,000 cells, and 20,000 at a million.

    Small sets get no fewer: a shorter schedule reaches the same ELBO, but predicts left-out time points worse.
    """
    steps = 2400 * max(n_cells / 5000, 0.85) ** 0.4
    return int(np.clip(round(steps / ceil(n_cells / batch_size)), 3, 400))


class CountModel(Model):
    """A model of a count matrix, with batches and covariates."""

    _default_batch_size = 128

    @classmethod
    def setup_anndata(
        cls,
        adata: AnnData,
        layer: str | None = None,
        batch_key: str | None = None,
        labels_key: str | None = None,
        categorical_covariate_keys: list[str] | None = None,
        continuous_covariate_keys: list[str] | None = None,
        size_factor_key: None = None,
        **kwargs: Any,
    ) -> None:
        """Register the data, after checking in one full pass that it holds raw counts.

        Parameters
        ----------
        adata
            Cells × genes, in memory or backed.
        layer
            The layer with the counts, if they are not in ``X``.
        batch_key
            ``obs`` column of batches to correct for. Not the time point, nor anything nested within it.
        labels_key
            ``obs`` column of labels, used only by ``dispersion="gene-label"``.
        categorical_covariate_keys, continuous_covariate_keys
            ``obs`` columns of further nuisance factors.
        size_factor_key
            Refused: the metric is derived for a softmax decoder, and scvi-tools uses another with size factors.
        """
        setup_method_args = cls._get_setup_method_args(**locals())
        if size_factor_key is not None:
            raise ValueError("`size_factor_key` is not supported: the metric needs each cell's total as its size.")
        for key in filter(None, [batch_key, *(categorical_covariate_keys or [])]):
            if (n_missing := obs_column(adata, key).isna().sum()) > 0:
                raise ValueError(f"obs[{key!r}] is missing for {n_missing:,} cells. Fill it in or drop them.")
        for key in continuous_covariate_keys or []:
            points(obs_column(adata, key).to_frame(), name=f"obs[{key!r}]")
        anndata_fields = [
            CountsField(layer),
            fields.CategoricalObsField(REGISTRY_KEYS.BATCH_KEY, batch_key),
            fields.CategoricalObsField(REGISTRY_KEYS.LABELS_KEY, labels_key),
            fields.CategoricalJointObsField(REGISTRY_KEYS.CAT_COVS_KEY, categorical_covariate_keys),
            fields.NumericalJointObsField(REGISTRY_KEYS.CONT_COVS_KEY, continuous_covariate_keys),
        ]
        if (minified := _get_adata_minify_type(adata)) is not None:
            anndata_fields += cls._get_fields_for_adata_minification(minified)
        manager = Manager(fields=anndata_fields, setup_method_args=setup_method_args)
        manager.register_fields(adata, **kwargs)
        cls.register_manager(manager)

    def get_var_names(self, legacy_mudata_format: bool = False) -> np.ndarray:
        """Return the names of the genes that the model was set up with, in order."""
        return self.get_state_registry(REGISTRY_KEYS.X_KEY).column_names

    def _validate_anndata(self, adata: AnnData | None = None, copy_if_view: bool = True) -> AnnData:
        adata = self._require_data(adata)
        check_genes(adata, self.get_var_names())
        return super()._validate_anndata(adata, copy_if_view)

    def _make_data_loader(self, adata: AnnData, indices: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super()._make_data_loader(adata, positions(indices, adata.obs_names), *args, **kwargs)

    def _covariates(self, adata: AnnData | None, indices: Any) -> dict[str, Tensor]:
        """Return cells' batches, labels and covariates, on the model's device."""
        adata = self._validate_anndata(adata)
        rows = torch.as_tensor(positions(indices, adata.obs_names))
        covariates = read_covariates(self.get_anndata_manager(adata, required=True))
        return {key: values[rows].to(self.device) for key, values in covariates.items()}

    def _make_plan(self, cells: CellLoader, plan_kwargs: dict) -> CellPlan:
        raise NotImplementedError

    def train(
        self,
        max_epochs: int | None = None,
        accelerator: str = "auto",
        devices: int | list[int] | str = "auto",
        train_size: float | None = None,
        validation_size: float | None = None,
        batch_size: int | None = None,
        early_stopping: bool = True,
        plan_kwargs: dict | None = None,
        checkpoint_dir: str | os.PathLike | None = None,
        **trainer_kwargs: Any,
    ) -> None:
        """Train the model. Ctrl-C, or a loss that turns NaN, leaves it with its last good weights.

        Parameters
        ----------
        max_epochs
            Length of the schedule, to which the KL warm-up and the learning rate are fitted. By default it is chosen
            from the number of cells.
        accelerator, devices
            As in Lightning. Several devices train with DDP.
        train_size, validation_size
            Shares of the cells. By default a tenth, and at most 4,096 cells, validate. ``train_size=1.0`` turns
            validation and early stopping off.
        batch_size
            Cells in a step, on each device. By default 128 for ``FlatSCVI``.
        early_stopping
            After the warm-up, stop when the validation loss has not improved for a quarter of the schedule
            (``early_stopping_patience`` epochs), and keep the best weights.
        plan_kwargs
            Arguments of the training plan, such as ``lr``: see :class:`~flatscvi.vae.FlatTrainingPlan`.
        checkpoint_dir
            Keep a checkpoint here, and resume from it if there is one.
        **trainer_kwargs
            Arguments of :class:`scvi.train.Trainer`, such as ``enable_progress_bar`` or ``precision``.
        """
        adata = self._validate_anndata()
        batch_size = self._default_batch_size if batch_size is None else whole("batch_size", batch_size, 2)
        if _get_adata_minify_type(adata) == "latent_posterior_parameters":
            raise ValueError(
                "The data is minified, so it has no counts to train on. Load the model with the full data."
            )
        train, validation, test = _split(adata.n_obs, train_size, validation_size)
        self.train_indices_, self.validation_indices_, self.test_indices_ = train, validation, test
        max_epochs = default_epochs(len(train), batch_size) if max_epochs is None else whole("max_epochs", max_epochs)

        plan = self._make_plan(CellLoader(self.adata_manager, train, batch_size), plan_kwargs or {})
        plan.signature = repr(
            (adata.shape, len(train), batch_size, self.registry_["setup_args"], plan.cells.fingerprint)
        )
        plan.monitor = trainer_kwargs.pop("early_stopping_monitor", plan.monitor)
        plan.min_delta = trainer_kwargs.pop("early_stopping_min_delta", plan.min_delta)
        patience = trainer_kwargs.pop("early_stopping_patience", max(3, max_epochs // 4))
        if len(validation):
            plan.validation = CellLoader(self.adata_manager, validation, 2 * batch_size)
            if early_stopping:
                plan.keep_best, plan.patience = True, patience
        self._fit(plan, max_epochs, accelerator, devices, checkpoint_dir, trainer_kwargs)


def _split(n_cells: int, train_size: float | None, validation_size: float | None) -> list[np.ndarray]:
    if n_cells < MIN_CELLS:
        raise ValueError(f"Training needs at least {MIN_CELLS} cells, and the data has {n_cells}.")
    if train_size is None:
        train_size = 1 - (validation_size or min(0.1, MAX_VALIDATION_CELLS / n_cells))
    if not 0 < train_size <= 1 or not 0 <= (validation_size or 0) <= 1 - train_size + 1e-9:
        raise ValueError("`train_size` must be in (0, 1], and `train_size + validation_size` at most 1.")
    n_train = max(2, round(train_size * n_cells))
    n_validation = n_cells - n_train if validation_size is None else round(validation_size * n_cells)
    return np.split(np.random.default_rng(fixed_seed()).permutation(n_cells), [n_train, n_train + n_validation])
