"""Judging predictions on time points, and fates on clones, that the models never saw."""

from flatscvi.evaluation._clones import TooFewClones, score_clones
from flatscvi.evaluation._holdout import holdout
from flatscvi.evaluation._methods import METHODS
from flatscvi.evaluation._summary import HoldoutSummary, summarize_holdout

__all__ = ["METHODS", "HoldoutSummary", "TooFewClones", "holdout", "score_clones", "summarize_holdout"]
