"""Optimisation of the geodesic autoencoder."""

from typing import Any

from torch import Tensor

from flatscvi.baselines._module import GeodesicAEModule
from flatscvi.likelihoods import Batch
from flatscvi.training import CellLoader, CellPlan


class GeodesicTrainingPlan(CellPlan):
    """Minimises the reconstruction error plus the geodesic loss."""

    replayable = False

    def __init__(self, module: GeodesicAEModule, cells: CellLoader, *, lr: float = 3e-3, **kwargs: Any) -> None:
        super().__init__(module, cells, lr=lr, **kwargs)

    def terms(self, batch: Batch) -> dict[str, Tensor]:
        """Return the two losses."""
        return self.module.loss(batch[0].dense(batch[0].counts, self.module.encoder[0].in_features))
