"""What a run found."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from flatscvi import tl
from flatscvi.report._models import FlatDecoder, TrainedFlow


@dataclass
class Findings:
    """Both models, and the answers that the command writes and the report shows."""

    flow: TrainedFlow
    vae: FlatDecoder
    velocity: np.ndarray
    cluster_key: str | None = None
    reference: Any = None
    holdout: pd.DataFrame | None = None
    fates: pd.DataFrame | None = None
    drivers: pd.DataFrame | None = None
    comparison: pd.DataFrame | None = None

    @classmethod
    def collect(
        cls, flow: TrainedFlow, vae: FlatDecoder, cluster_key: str | None, reference: Any, holdout: pd.DataFrame | None
    ) -> Self:
        """Ask the trained models. Arms are compared with ``reference``, or else with the first time point's arm."""
        cells, arms = flow.experiment.cells, flow.experiment.conditions
        if reference is None and arms:
            first = cells.condition[cells.time == cells.time.min()]
            reference = max(arms, key=lambda arm: (first == arm).sum())
        found = cls(flow, vae, flow.get_velocity(), cluster_key=cluster_key, reference=reference, holdout=holdout)
        if cluster_key is not None:
            found.fates = tl.fate_probabilities(flow, cluster_key)
            found.drivers = tl.driver_genes(flow, vae, cluster_key)
            own = cells.condition == reference
            if len(arms) > 1 and np.isin(cells.time[~own & (cells.time > cells.time.min())], cells.time[own]).any():
                found.comparison = tl.compare_fates(flow, cluster_key, reference)
        return found
