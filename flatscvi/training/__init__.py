"""What all models share: the loop, loader, weight average, graph replay, checkpoints and saving."""

from flatscvi.training._cluster import Hardware, alone
from flatscvi.training._count_model import CountModel
from flatscvi.training._formats import FORMAT_VERSION, check_format
from flatscvi.training._loader import CellLoader
from flatscvi.training._model import Model
from flatscvi.training._plan import CellPlan, Plan, fixed_seed
from flatscvi.training._schedule import BATCH_SIZES, default_batch_size, default_epochs
from flatscvi.training._stock import StockDecoder, as_decoder

__all__ = [
    "BATCH_SIZES",
    "FORMAT_VERSION",
    "CellLoader",
    "CellPlan",
    "CountModel",
    "Hardware",
    "Model",
    "Plan",
    "StockDecoder",
    "alone",
    "as_decoder",
    "check_format",
    "default_batch_size",
    "default_epochs",
    "fixed_seed",
]
