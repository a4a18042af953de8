"""What questions may ask of a trained flow."""

from typing import Any, Protocol

from anndata import AnnData

from flatscvi.experiment import Dynamics, Experiment
from flatscvi.lineage._chain import Lineage


class Flow(Protocol):
    """A trained flow. :class:`~flatscvi.LatentFlowModel` documents each member."""

    @property
    def adata(self) -> AnnData | None:
        """The data that the flow was set up with, unless it was loaded without."""

    @property
    def experiment(self) -> Experiment:
        """The training cells and their design."""

    @property
    def dynamics(self) -> Dynamics:
        """Moves and grows latent points."""

    def get_lineage(
        self,
        condition: Any = None,
        *,
        diffusion: float | None = None,
        seed: int | None = 0,
        resample: bool = False,
    ) -> Lineage:
        """Return one arm's chain."""

    def get_lineages_given(self, clones: Any, conditions: Any) -> list[Lineage]:
        """Return some arms' chains, had the cells these clones."""

    def sample(
        self,
        time: Any,
        *,
        n_cells: int | None = None,
        condition: Any = None,
        group: Any = None,
        start_time: Any = None,
        seed: Any = 0,
        return_sources: bool = False,
        relatives_of: Any = None,
        extrapolate: bool = False,
    ) -> Any:
        """Return the latent population at any time."""

    def get_trajectories(self, z: Any, times: Any, condition: Any = None) -> Any:
        """Return the paths of latent points."""
