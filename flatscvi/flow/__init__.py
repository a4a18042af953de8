"""The flow of cells through a latent space."""

from flatscvi.flow._dynamics import check_diffusion
from flatscvi.flow._model import LatentFlowModel
from flatscvi.flow._trainingplan import FlowTrainingPlan

__all__ = ["FlowTrainingPlan", "LatentFlowModel", "check_diffusion"]
