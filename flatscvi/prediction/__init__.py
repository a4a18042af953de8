"""Cells, mean expression and intervals at any time. Users' questions and the held-out test both go through here."""

from flatscvi.prediction._cells import PredictedCells
from flatscvi.prediction._trend import Band, Members, Trend

__all__ = ["Band", "Members", "PredictedCells", "Trend"]
