"""The flow of cells through a latent space."""

from flatscvi.flow._cells import Cells
from flatscvi.flow._design import Course, Design
from flatscvi.flow._dynamics import DEFAULT_DIFFUSION
from flatscvi.flow._lineage import Lineage
from flatscvi.flow._model import LatentFlowModel
from flatscvi.flow._module import FlowModule
from flatscvi.flow._trainingplan import FlowTrainingPlan

__all__ = [
    "DEFAULT_DIFFUSION",
    "Cells",
    "Course",
    "Design",
    "FlowModule",
    "FlowTrainingPlan",
    "LatentFlowModel",
    "Lineage",
]
