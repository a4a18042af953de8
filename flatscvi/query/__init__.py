"""Placing a new sample on a trained flow."""

from flatscvi.query._clock import Clock
from flatscvi.query._reader import Reader

__all__ = ["Clock", "Reader"]
