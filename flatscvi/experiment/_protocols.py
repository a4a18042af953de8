"""What the rest of the package may ask of a model."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
from anndata import AnnData

from flatscvi.experiment._course import Course
from flatscvi.experiment._modalities import Modality


class Dynamics(Protocol):
    """Moves and grows latent points, in the user's latent space and unit of time."""

    @property
    def grows(self) -> bool:
        """Whether growth was fitted."""

    def move(
        self, z: np.ndarray, course: Course, start: float, end: float, *, diffusion: float = 0.0, seed: Any = 0
    ) -> np.ndarray:
        """Return where points at time ``start`` are at time ``end``."""

    def carry(self, z: np.ndarray, course: Course, start: float, end: float, pace: np.ndarray) -> np.ndarray:
        """Return where observed cells are at any time up to the horizon, each at its own pace, from 0 to 1."""

    def velocity(self, z: np.ndarray, course: Course, time: float) -> np.ndarray:
        """Return the displacement over the window around ``time``, per unit of time."""

    def growth_rate(self, z: np.ndarray, course: Course, time: float) -> np.ndarray:
        """Return the log growth along each point's path, per unit of time."""


@runtime_checkable
class Decoder(Protocol):
    """Goes between counts and latent points. :class:`~flatscvi.FlatSCVI` documents each member."""

    @property
    def adata(self) -> AnnData | None:
        """The data that the model was set up with, unless it was loaded without."""

    @property
    def n_latent(self) -> int:
        """The dimension of the latent space."""

    @property
    def encodes_covariates(self) -> bool:
        """Whether a cell's latent point depends on its batch and covariates."""

    @property
    def reference_library_size(self) -> float:
        """The total count at which expression is reported."""

    @property
    def modalities(self) -> dict[str, Modality]:
        """Those of the MuData that it was set up with, by name. Without one it is empty."""

    @property
    def is_corrected(self) -> bool:
        """Whether decoding depends on a batch or covariates."""

    @property
    def batches(self) -> list:
        """The batches that it can decode in."""

    @property
    def time_residuals(self) -> dict[Any, np.ndarray]:
        """What it misses of each time point, by label, as a log ratio for each gene. It may be empty."""

    @property
    def readout(self) -> Any:
        """Its :class:`~flatscvi.expression.Readout` of further genes, or None."""

    def batch_codes(self, n_cells: int, transform_batch: Any = None, covariates_of: Any = None) -> np.ndarray:
        """Return the place in :attr:`batches` of the batch that each of some points is decoded in."""

    def get_var_names(self) -> np.ndarray:
        """Return the genes, in order."""

    def get_setup_arg(self, setup_arg: str) -> Any:
        """Return an argument of ``setup_anndata``."""

    def get_latent_representation(self, adata: AnnData | None = None, indices: Any = None) -> np.ndarray:
        """Return cells' latent points."""

    def encode(self, counts: Any, covariates_of: Any = None) -> np.ndarray:
        """Return the latent points of a matrix of counts."""

    def decode(
        self,
        z: np.ndarray,
        *,
        library_size: float | np.ndarray | None = None,
        transform_batch: Any = None,
        sample_counts: bool = False,
        seed: int | np.random.Generator | None = 0,
        covariates_of: Any = None,
        posterior_spread: bool = False,
        log_fold_change: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return the mean or sampled counts of latent points."""


class SmoothDecoder(Decoder, Protocol):
    """A decoder that also gives its derivative."""

    def decode_velocity(
        self, z: np.ndarray, velocity: np.ndarray, gene_list: Any = None, covariates_of: Any = None
    ) -> np.ndarray:
        """Return how fast each mean count changes along latent velocities."""
