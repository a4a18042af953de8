"""The couplings of all arms, with or without clones."""

from functools import cached_property
from typing import Any

import numpy as np

from flatscvi._settings import Settings
from flatscvi.coupling._clonal import ClonalCoupling
from flatscvi.coupling._coupling import Coupling
from flatscvi.coupling._evidence import Evidence, fit_diffusion
from flatscvi.coupling._kin import Kin
from flatscvi.coupling._transport import IslandTransport
from flatscvi.experiment import Course, Experiment


class Couplings:
    """Makes each arm's coupling, given each cell's clone. Those of seed 0, which the networks follow, are kept."""

    def __init__(
        self, experiment: Experiment, clones: np.ndarray, settings: Settings, relaxation: float | None
    ) -> None:
        self._experiment, self._clones, self._settings, self._relaxation = experiment, clones, settings, relaxation
        self._kept: dict[tuple, Coupling] = {}

    def _transport(self, course: Course, seed: int | None, resample: bool, **growth: Any) -> IslandTransport:
        options: dict[str, Any] = {"relaxation": self._relaxation, "seed": seed, "resample": resample}
        return IslandTransport(self._experiment, course, self._settings, **options, **growth)

    def _gather(self, course: Course, seed: int | None = 0, resample: bool = False) -> Evidence:
        kin = Kin(self._experiment, course, self._clones, self._settings, seed, resample)
        return Evidence(kin, self._transport(course, seed, resample, growth=kin.log_growth))

    @cached_property
    def _evidence(self) -> dict[Any, Evidence]:
        return {arm: self._gather(course) for arm, course in self._experiment.courses.items()}

    @cached_property
    def diffusion(self) -> float | None:
        """The diffusion that the clones show, if they show any."""
        has_clones = self._clones.max() >= 0
        return fit_diffusion(list(self._evidence.values()), self._settings.diffusion) if has_clones else None

    def are_informed(self, diffusion: float) -> bool:
        """Return whether the clones agree with transport, or lead any arm elsewhere."""
        couplings = (self.of(course, diffusion) for course in self._experiment.courses.values())
        return self.diffusion is not None or any(isinstance(c, ClonalCoupling) and c.leads for c in couplings)

    def of(self, course: Course, diffusion: float, seed: int | None = 0, resample: bool = False) -> Coupling:
        """Return an arm's coupling. Clones are weighed against transport at this ``diffusion``."""
        key, is_kept = (course.condition, diffusion), seed == 0 and not resample
        if is_kept and key in self._kept:
            return self._kept[key]
        if self._clones.max() < 0:
            coupling: Coupling = self._transport(course, seed, resample)
        else:
            evidence = self._evidence[course.condition] if is_kept else self._gather(course, seed, resample)
            coupling = ClonalCoupling(evidence, diffusion)
        return self._kept.setdefault(key, coupling) if is_kept else coupling
