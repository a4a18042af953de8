"""Cells, mean expression and intervals at any time. Users' questions and the held-out test both go through here."""

from flatscvi.prediction._cells import PredictedCells
from flatscvi.prediction._panel import Observed, Panel
from flatscvi.prediction._trend import Band, Members, Trend, observe

__all__ = ["Band", "Members", "Observed", "Panel", "PredictedCells", "Trend", "observe"]
