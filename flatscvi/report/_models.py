"""What the report asks of the models, besides the questions of :mod:`flatscvi.tl`."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from flatscvi.experiment import Decoder
from flatscvi.lineage import Flow


class Trained(Protocol):
    """A model that has been trained."""

    @property
    def history(self) -> dict[str, pd.DataFrame]:
        """Its losses by epoch."""


class TrainedFlow(Flow, Trained, Protocol):
    """A flow, with its history."""

    def get_velocity(self) -> np.ndarray:
        """Return each cell's velocity."""

    def get_growth_rate(self) -> np.ndarray:
        """Return each cell's change in share."""


@runtime_checkable
class FlatDecoder(Decoder, Trained, Protocol):
    """A decoder that knows its own geometry."""

    def get_geometry(self, *, indices: Any = None) -> pd.DataFrame:
        """Return how flat the space is at each cell."""

    def get_modality_shares(self, *, indices: Any = None) -> pd.DataFrame:
        """Return each modality's share of the metric at each cell."""

    def get_geodesic(self, z_start: Any, z_end: Any) -> np.ndarray:
        """Return the shortest curves between pairs of points."""

    def get_flatness_summary(self, *, n_pairs: int) -> pd.Series:
        """Return how Euclidean the space is."""
