"""The flat VAE."""

from flatscvi.vae._model import FlatSCVI
from flatscvi.vae._trainingplan import FlatTrainingPlan

__all__ = ["FlatSCVI", "FlatTrainingPlan"]
