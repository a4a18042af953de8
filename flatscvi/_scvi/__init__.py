"""Shims for scvi-tools. No other package imports its private names."""

from flatscvi._scvi._fields import ColumnField, CountsField, Manager, ReadOnlyManager, TimeField, check_genes
from flatscvi._scvi._private import (
    ResumableTrainer,
    as_not_minified,
    choose_devices,
    infer,
    infer_cells,
    minified_type,
    quietly,
    release,
    saved_attributes,
)

__all__ = [
    "ColumnField",
    "CountsField",
    "Manager",
    "ReadOnlyManager",
    "ResumableTrainer",
    "TimeField",
    "as_not_minified",
    "check_genes",
    "choose_devices",
    "infer",
    "infer_cells",
    "minified_type",
    "quietly",
    "release",
    "saved_attributes",
]
