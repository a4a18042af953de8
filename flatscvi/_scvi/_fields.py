"""Registration of an AnnData: scvi-tools' fields and manager, with their silent failures closed."""

from copy import deepcopy
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scvi import REGISTRY_KEYS
from scvi.data import AnnDataManager, AnnDataManagerValidationCheck, AnnTorchDataset
from scvi.data._constants import _MANAGER_UUID_KEY
from scvi.data.fields import LayerField, NumericalObsField
from torch.utils.data import Dataset, Subset

from flatscvi import _keys
from flatscvi._checks import obs_column, some
from flatscvi._counts import by_rows, check_counts
from flatscvi._scvi._private import minified_type
from flatscvi.experiment import TimeAxis, read_modalities


def check_genes(adata: AnnData, expected: np.ndarray) -> None:
    """Refuse genes other than the model's, or in another order."""
    if np.array_equal(np.asarray(adata.var_names), expected):
        return
    missing = sorted(set(expected) - set(adata.var_names))
    if missing:
        raise ValueError(
            f"The data lacks {len(missing):,} of the model's genes ({some(missing)}). "
            "`prepare_query_anndata(adata, model)` pads them with zeros."
        )
    raise ValueError(
        "The data has extra genes, or the model's in another order. Pass `adata[:, model.get_var_names()].copy()`."
    )


def _probe(matrix: Any) -> bytes:
    """Return values from all over a matrix in memory, so few that every call can afford to look."""
    if sparse.issparse(matrix):
        return matrix.data[:: 1 + len(matrix.data) // 4096].tobytes()
    return (
        np.asarray(matrix)[:: 1 + len(matrix) // 64].tobytes() if isinstance(matrix, np.ndarray | pd.DataFrame) else b""
    )


class CountsField(LayerField):
    """Counts, checked in full instead of on 20 rows, and tied to the names of their genes."""

    def __init__(self, layer: str | None) -> None:
        super().__init__(REGISTRY_KEYS.X_KEY, layer, is_count_data=False, correct_data_format=False)
        self._checked = b""

    def validate_field(self, adata: AnnData) -> None:
        if minified_type(adata) is None:
            check_counts(adata, self.attr_key)
            self._checked = _probe(self.get_field_data(adata))

    def check_again(self, adata: AnnData) -> None:
        """Refuse a matrix that has been changed into something other than counts."""
        if minified_type(adata) is None and _probe(self.get_field_data(adata)) != self._checked:
            try:
                self.validate_field(adata)
            except ValueError as error:
                raise ValueError(f"The counts were changed after set-up. {error}") from None

    def transfer_field(self, state_registry: dict, adata_target: AnnData, **kwargs: Any) -> dict:
        check_genes(adata_target, state_registry[self.COLUMN_NAMES_KEY])
        state = super().transfer_field(state_registry, adata_target, **kwargs)
        return state | {"modalities": state_registry.get("modalities")}

    def register_field(self, adata: AnnData) -> dict:
        """Record which columns are which modality's, if the data is a MuData's, side by side."""
        text = adata.uns.get(_keys.MODALITIES)
        if text and max(one.stop for one in read_modalities(text).values()) != adata.n_vars:
            raise ValueError(
                "These modalities were cut after they were joined. Cut the MuData, and use `setup_mudata`."
            )
        return super().register_field(adata) | {"modalities": text and str(text)}


class ColumnField(NumericalObsField):
    """An optional ``obs`` column of any type, which is recorded but neither encoded nor copied."""

    def __init__(self, registry_key: str, obs_key: str | None) -> None:
        super().__init__(registry_key, obs_key, required=False)

    def validate_field(self, adata: AnnData) -> None:
        if self.attr_key is not None:
            obs_column(adata, self.attr_key)


class TimeField(ColumnField):
    """The time column, with the reading of its labels."""

    def __init__(self, obs_key: str, axis: TimeAxis) -> None:
        super().__init__("time", obs_key)
        self._axis = axis

    @staticmethod
    def saved_axis(registry: dict) -> TimeAxis:
        """Return the reading that a registry records."""
        saved = registry["field_registries"]["time"]["state_registry"]["axis"]
        return TimeAxis(**saved | {"points": dict(saved["points"])})

    def register_field(self, adata: AnnData) -> dict:
        """Record how the labels were read."""
        points = list(self._axis.points.items())  # as pairs, since scvi-tools can show only keys that are plain words
        return super().register_field(adata) | {"axis": asdict(self._axis) | {"points": points}}


class _OrderedDataset(AnnTorchDataset):
    """Gives rows in the order asked for. scvi-tools sorts those of backed data."""

    @property
    def data(self) -> dict:
        if not hasattr(self, "_by_rows"):
            self._by_rows = {key: by_rows(value) for key, value in super().data.items()}
        return self._by_rows

    def __getitem__(self, indexes: Any) -> dict:
        rows, order = np.unique(indexes, return_inverse=True)
        return {key: value[order.ravel()] for key, value in super().__getitem__(rows).items()}


class Manager(AnnDataManager):
    """A manager whose category codes and row order can be relied on."""

    mdata: Any = None  # from which its data was joined

    def validate(self) -> None:
        """Register again if another model has since, with our own codes. scvi-tools would derive new ones."""
        if self.adata.uns.get(_MANAGER_UUID_KEY) != self.id:
            self._source_registry = deepcopy(self.registry)
        super().validate()

    def check_counts_again(self) -> None:
        """Refuse counts that were normalised in place."""
        for field in self.fields:
            if isinstance(field, CountsField):
                field.check_again(self.adata)

    def create_torch_dataset(
        self, indices: Any = None, data_and_attributes: Any = None, load_sparse_tensor: bool = False
    ) -> Dataset:
        """Return the cells as a data set that keeps their order."""
        dataset = _OrderedDataset(self, getitem_tensors=data_and_attributes, load_sparse_tensor=load_sparse_tensor)
        return dataset if indices is None else Subset(dataset, indices)


class ReadOnlyManager(AnnDataManager):
    """For fields that write nothing into the AnnData, so that other models' registrations of it stay valid."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(validation_checks=AnnDataManagerValidationCheck(check_fully_paired_mudata=False), **kwargs)

    def _assign_most_recent_manager_uuid(self) -> None:
        pass

    def validate(self) -> None:
        """Do nothing: there are no codes that another model could have overwritten."""
