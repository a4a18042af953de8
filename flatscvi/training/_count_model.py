"""The base of the models that encode counts and decode latent points."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scvi import REGISTRY_KEYS
from scvi.data import fields

from flatscvi._checks import as_list, modalities_of, obs_column, one_of, points, positions, some, whole
from flatscvi._counts import by_rows, digest, read_rows, row_sums
from flatscvi._labels import plain_map
from flatscvi._scvi import CountsField, Manager, check_genes, minified_type
from flatscvi.experiment import Counts, TimeAxis, read_modalities, recognise, side_by_side
from flatscvi.expression import Readout, by_time, log_residual
from flatscvi.training._cluster import Hardware
from flatscvi.training._decoding import Decoding
from flatscvi.training._loader import CellLoader, read_covariates
from flatscvi.training._model import Model
from flatscvi.training._plan import CellPlan
from flatscvi.training._schedule import MIN_CELLS, default_batch_size, default_epochs, given_split, random_split

COUNTS = REGISTRY_KEYS.X_KEY


def _columns(arguments: Mapping[str, Any]) -> list[str]:
    """Return the ``obs`` columns that a set-up names."""
    return [key for name, value in arguments.items() if name.endswith(("_key", "_keys")) for key in as_list(value)]


class CountModel(Model, Decoding):
    """A model of a count matrix, with batches and covariates. It is a :class:`~flatscvi.experiment.Decoder`."""

    _default_batch_size = staticmethod(default_batch_size)
    _schedule_share = 1.0  # of the default schedule, which a head start shortens

    def __init__(self, adata: AnnData | None = None, registry: dict | None = None) -> None:
        self._mdata = adata if modalities_of(adata) else None
        super().__init__(adata if self._mdata is None else self._joined(adata), registry)
        self.residuals_: dict[Any, np.ndarray] = {}
        self.readout_: dict[str, Any] | None = None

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
        time_key: str | None = None,
        time_map: Mapping[Any, float] | None = None,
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
        time_key, time_map
            The collection times, as in :meth:`flatscvi.LatentFlowModel.setup_anndata`. Give them for any time course:
            batch correction then leaves development alone, and predictions keep what is particular to each time point.
            Only training reads them, so new cells need none.
        **kwargs
            Passed by ``load``.

        Notes
        -----
        As in scvi-tools, it writes the codes ``obs["_scvi_batch"]`` and ``obs["_scvi_labels"]``, those of any
        covariates in ``obsm``, and its identifiers in ``uns``.
        """
        time_map = plain_map(time_map)
        setup_method_args = cls._get_setup_method_args(**locals())
        cls._check_set_up(kwargs)
        if time_key is not None and "source_registry" not in kwargs:
            TimeAxis.from_column(obs_column(adata, time_key), time_map)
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
        if (minified := minified_type(adata)) is not None:
            anndata_fields += cls._get_fields_for_adata_minification(minified)
        manager = Manager(fields=anndata_fields, setup_method_args=setup_method_args)
        manager.register_fields(adata, **kwargs)
        cls.register_manager(manager)

    @classmethod
    def setup_mudata(
        cls,
        mdata: MuData,
        rna_layer: str | None = None,
        atac_layer: str | None = None,
        protein_layer: str | None = None,
        batch_key: str | None = None,
        labels_key: str | None = None,
        categorical_covariate_keys: list[str] | None = None,
        continuous_covariate_keys: list[str] | None = None,
        time_key: str | None = None,
        time_map: Mapping[Any, float] | None = None,
        modalities: Mapping[str, str] | None = None,
    ) -> None:
        """Register any of RNA, ATAC and protein, measured in the same cells. A cell may lack some of them.

        Parameters
        ----------
        mdata
            Raw counts, in memory or backed. ATAC may be of fragments, or of reads, which are halved.
        rna_layer, atac_layer, protein_layer
            The layers with the counts, if they are not in ``X``.
        batch_key, labels_key, categorical_covariate_keys, continuous_covariate_keys, time_key, time_map
            As in :meth:`setup_anndata`. A column may be in ``mdata.obs`` or in the modalities'.
        modalities
            As for ``MULTIVI`` and ``TOTALVI``: which modality each argument refers to, as in ``{"rna_layer": "gex",
            "atac_layer": "peaks"}``. By default they are known by their usual names, such as ``rna``, ``atac`` and
            ``prot``.

        Notes
        -----
        The counts are copied, side by side and sparse, into one AnnData, which becomes the model's ``adata``. The
        MuData is not changed.
        """
        keys = {name: value for name, value in locals().items() if name.endswith(("_key", "_keys"))}
        if not modalities_of(mdata):
            raise ValueError("This takes a MuData. For an AnnData, use `setup_anndata`.")
        for argument, name in (modalities or {}).items():
            if "_key" in argument:
                one_of("modalities", argument, list(keys))
                own = [f"{name}:{key}" for key in as_list(keys[argument])]
                keys[argument] = (own if argument.endswith("_keys") else own[0]) if own else None
        layers = {"rna": rna_layer, "atac": atac_layer, "protein": protein_layer}
        for key in (columns := _columns(keys)):
            obs_column(mdata, key)
        joined = side_by_side(mdata, recognise(mdata, modalities, layers), columns)
        for earlier in [key for key, manager in cls._setup_adata_manager_store.items() if manager.mdata is mdata]:
            del cls._setup_adata_manager_store[earlier]
        cls.setup_anndata(joined, time_map=time_map, **keys)
        cls._get_most_recent_anndata_manager(joined).mdata = mdata

    @classmethod
    def _joined(cls, mdata: MuData) -> AnnData:
        for manager in cls._setup_adata_manager_store.values():
            if manager.mdata is mdata and manager.adata.obs_names.equals(mdata.obs_names):
                return manager.adata
        raise ValueError(f"Set this MuData up with `{cls.__name__}.setup_mudata` first, and again after any change.")

    def get_var_names(self, legacy_mudata_format: bool = False) -> np.ndarray:
        """Return the names of the genes that the model was set up with, in order."""
        return self.get_state_registry(COUNTS).column_names

    def _validate_anndata(self, adata: AnnData | None = None, copy_if_view: bool = True) -> AnnData:
        adata = self._for_model(self._require_data(None if adata is self._mdata else adata), vars(self))
        check_genes(adata, self.get_var_names())
        adata = super()._validate_anndata(adata, copy_if_view)
        self.get_anndata_manager(adata, required=True).check_counts_again()
        return adata

    def _data_identity(self) -> Any:
        covariates = {key: values.numpy() for key, values in read_covariates(self.adata_manager).items()}
        times = self._times()[1] if self._learns_times else None
        return digest(self.adata_manager.get_from_registry(COUNTS)), covariates, times, self.validation_indices_

    @property
    def _knows_time(self) -> bool:
        return self.registry_["setup_args"].get("time_key") is not None

    @property
    def _learns_times(self) -> bool:
        return self._knows_time

    def _times(self) -> tuple[TimeAxis, np.ndarray]:
        column = obs_column(self._require_data(), self.get_setup_arg("time_key"))
        axis = TimeAxis.from_column(column, self.get_setup_arg("time_map"))
        return axis, axis.times_of(column)

    def _after_training(self) -> None:
        self.readout_ = None  # it was of the earlier latent space
        if not self._learns_times:
            return
        (axis, times), rng = self._times(), np.random.default_rng(0)
        matrix, found = by_rows(self.adata_manager.get_from_registry(COUNTS)), {}
        seen = np.union1d(self.train_indices_, self.validation_indices_)
        for time, places in by_time(times[seen], rng).items():
            counts = read_rows(matrix, rows := seen[places])
            z, names = self.encode(counts, rows), self.modalities or [None]  # type: ignore[list-item]
            found[time] = np.concatenate([self._residual(counts, z, rows, name, rng) for name in names])
        self.residuals_ = {label: found[time] for label, time in axis.points.items() if time in found}

    def _residual(self, counts: Any, z: np.ndarray, rows: np.ndarray, name: str | None, rng: Any) -> np.ndarray:
        """Return what the decoder misses of one modality, in those of some cells that have it."""
        own = counts[:, self._modality(name)[1].span]
        if not (has := np.diff(own.indptr) > 0).any():
            return np.zeros(own.shape[1], np.float32)
        decoded = self.decode(z[has], 1.0, seed=rng, covariates_of=rows[has], posterior_spread=True, modality=name)
        return log_residual(own[has], row_sums(own[has]), decoded)

    @property
    def time_residuals(self) -> dict[Any, np.ndarray]:
        """Each time label → the log ratio, by gene, of its observed mean to the decoded one. It needs ``time_key``."""
        return self.residuals_

    @property
    def readout(self) -> Readout | None:
        """What :meth:`fit_readout` has fitted."""
        return None if self.readout_ is None else Readout(**self.readout_)

    def fit_readout(self, adata: AnnData, layer: str | None = None) -> None:
        """Extend predictions, trends and gene velocities to genes that the model was not trained on.

        Each is regressed on the frozen latent space, so nothing else changes. The result is saved with the model, which
        can then be loaded with this data. Training again discards it.

        Parameters
        ----------
        adata
            The model's cells, or some of them, with its genes and more. It may be backed.
        layer
            The layer with the counts, if they are not in ``X``.
        """
        self._require_trained()
        if self.modalities:
            raise ValueError(
                "`fit_readout` is for RNA only. Name further features in `gene_list`, and they are read out."
            )
        own, genes = self._require_data().obs_names, pd.Index(self.get_var_names())
        rows = np.arange(len(own)) if own.equals(adata.obs_names) else own.get_indexer_for(adata.obs_names)
        if len(rows) != adata.n_obs or (rows >= 0).sum() < MIN_CELLS:
            raise ValueError(f"The data must hold at least {MIN_CELLS} of the model's cells, under unique names.")
        counts = Counts.checked(adata, np.flatnonzero(rows >= 0), layer)
        if len(places := np.setdiff1d(range(adata.n_vars), counts.places_of(genes))):
            z = self.get_latent_representation(indices=rows[rows >= 0])
            self.readout_ = vars(Readout.fit(self, counts, z, places))

    @classmethod
    def _for_model(cls, adata: AnnData, saved: Mapping[str, Any]) -> AnnData:
        """Return a MuData side by side, or the data of a read-out cut to the genes that the model itself has."""
        registry = saved["registry_"]
        state = registry["field_registries"][COUNTS]["state_registry"]
        genes, modalities = pd.Index(state["column_names"]), list(read_modalities(state.get("modalities")).values())
        if modalities and (modalities_of(adata) or not adata.var_names.equals(genes)):
            return side_by_side(adata, modalities, _columns(registry["setup_args"]), genes)
        if modalities_of(adata):
            raise ValueError("This model was set up with an AnnData. Pass that modality, such as `mdata['rna']`.")
        if (readout := saved.get("readout_")) is None or not np.array_equal(adata.var_names, readout["genes"]):
            return adata
        counts = Counts.checked(adata, np.arange(adata.n_obs), readout["layer"])
        return counts.as_anndata(genes, registry["setup_args"]["layer"])

    def _make_data_loader(self, adata: AnnData, indices: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super()._make_data_loader(adata, positions(indices, adata.obs_names), *args, **kwargs)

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
        datasplitter_kwargs: dict | None = None,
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
            Cells in a step, on each device. By default 128, and 256 from 4,000 training cells.
        early_stopping
            After the warm-up, stop when the validation loss has not improved for a quarter of the schedule
            (``early_stopping_patience`` epochs), and keep the best weights.
        plan_kwargs
            Arguments of the training plan, such as ``lr``: see :class:`~flatscvi.vae.FlatTrainingPlan`.
        checkpoint_dir
            Keep a checkpoint here, and resume from it if there is one.
        datasplitter_kwargs
            Only ``external_indexing``: your own training, validation and test cells. The loader is not scvi-tools'.
        **trainer_kwargs
            Arguments of :class:`scvi.train.Trainer`, such as ``enable_progress_bar`` or ``precision``. Without a
            ``precision``, a CPU that has bfloat16 rounds the inputs of large matrix products to it.
        """
        adata, hardware = self._validate_anndata(), Hardware.choose(accelerator, devices)
        if minified_type(adata) == "latent_posterior_parameters":
            raise ValueError(
                "The data is minified, so it has no counts to train on. Load the model with the full data."
            )
        splitting = dict(datasplitter_kwargs or {})
        given = splitting.pop("external_indexing", None)
        if unknown := [*splitting, *trainer_kwargs.keys() & {"shuffle_set_split", "load_sparse_tensor", "datamodule"}]:
            raise ValueError(
                f"{some(unknown)} cannot be set: this model has a loader of its own. To choose the cells, pass "
                "`datasplitter_kwargs={'external_indexing': [train, validation, test]}`."
            )
        train, validation, test = (
            random_split(adata.n_obs, train_size, validation_size) if given is None else given_split(given, adata)
        )
        batch_size = self._default_batch_size(len(train)) if batch_size is None else whole("batch_size", batch_size, 2)
        if self._learns_times:
            self._times()  # a missing column must not show only after training
        self.train_indices_, self.validation_indices_, self.test_indices_ = train, validation, test
        if max_epochs is None:
            max_epochs = default_epochs(len(train), batch_size, self._schedule_share)
        max_epochs = whole("max_epochs", max_epochs)

        plan = self._make_plan(CellLoader(self.adata_manager, train, batch_size), plan_kwargs or {})
        plan.monitor = trainer_kwargs.pop("early_stopping_monitor", plan.monitor)
        plan.min_delta = trainer_kwargs.pop("early_stopping_min_delta", plan.min_delta)
        patience = trainer_kwargs.pop("early_stopping_patience", max(3, max_epochs // 4))
        if len(validation):
            plan.validation = CellLoader(self.adata_manager, validation, 2 * batch_size)
            if early_stopping:
                plan.keep_best, plan.patience = True, patience
        stopping = [plan.keep_best, plan.patience, plan.monitor, plan.min_delta]
        settings = {"plan": plan_kwargs or {}, "batch_size": batch_size, "n_train": len(train), "stopping": stopping}
        self._fit(
            plan,
            max_epochs,
            hardware=hardware,
            settings=settings,
            checkpoint_dir=checkpoint_dir,
            trainer_kwargs=trainer_kwargs,
        )
