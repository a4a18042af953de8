"""The representation that the paper compares with."""

from flatscvi.baselines._model import GeodesicAE

__all__ = ["GeodesicAE"]
