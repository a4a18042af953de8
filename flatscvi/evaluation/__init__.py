"""Judging predictions on time points that the models never saw."""

from flatscvi.evaluation._holdout import holdout
from flatscvi.evaluation._methods import METHODS
from flatscvi.evaluation._summary import HoldoutSummary, summarize_holdout

__all__ = ["METHODS", "HoldoutSummary", "holdout", "summarize_holdout"]
