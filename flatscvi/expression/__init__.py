"""Genes beyond what a decoder gives: batch offsets, time residuals, genes that it never saw, and sets of genes."""

from flatscvi.expression._offsets import batch_effects, strata
from flatscvi.expression._readout import Readout
from flatscvi.expression._residuals import by_time, log_residual
from flatscvi.expression._sets import Features, read_features

__all__ = ["Features", "Readout", "batch_effects", "by_time", "log_residual", "read_features", "strata"]
