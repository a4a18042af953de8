"""What the models need from scvi-tools. No other package imports its private names."""

from flatscvi._scvi._decoding import DecodingModel
from flatscvi._scvi._fields import ColumnField, Manager, ReadOnlyManager, TimeField
from flatscvi._scvi._loader import CellLoader, SparseBatch
from flatscvi._scvi._model import Model, quietly, release
from flatscvi._scvi._plan import CellPlan, Plan, fixed_seed

__all__ = [
    "CellLoader",
    "CellPlan",
    "ColumnField",
    "DecodingModel",
    "Manager",
    "Model",
    "Plan",
    "ReadOnlyManager",
    "SparseBatch",
    "TimeField",
    "fixed_seed",
    "quietly",
    "release",
]
