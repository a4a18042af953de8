"""The cells of any time."""

from typing import Any

import numpy as np

from flatscvi.lineage import Flow
from flatscvi.prediction._panel import Panel


class PredictedCells:
    """A latent population, which can be sequenced at any depth. ``options`` are those of the flow's ``sample``."""

    def __init__(self, flow: Flow, time: Any, condition: Any, **options: Any) -> None:
        z, self.sources = flow.sample(time, condition=condition, return_sources=True, **options)
        self.z, self.time = z.astype(np.float32), flow.experiment.axis.resolve(time)
        self._course = flow.experiment.course(condition)

    def means(self, panel: Panel, **options: Any) -> np.ndarray:
        """Return cells × genes. ``options`` are those of the VAE's ``decode``."""
        return panel.decode(self.z, (self._course, self.time), **options)[:, panel.asked]

    def counts(
        self, panel: Panel, library_size: Any, rng: np.random.Generator, transform_batch: Any = None
    ) -> np.ndarray:
        """Draw counts, with the posterior's spread around each point as well as the likelihood's noise."""
        sequencing = {"library_size": library_size, "transform_batch": transform_batch}
        return self.means(panel, sample_counts=True, seed=rng, posterior_spread=True, **sequencing)
