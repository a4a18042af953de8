"""Moving and growing cells with a trained flow, in the user's latent space and unit of time."""

from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flatscvi._checks import non_negative
from flatscvi._settings import Settings
from flatscvi.experiment import Course, Experiment, Segment
from flatscvi.flow._module import FlowModule
from flatscvi.transport import integrate, integrate_stochastic

MAX_DIFFUSION = 100.0
CHUNK_CELLS = 65_536


def check_diffusion(diffusion: float) -> float:
    """Return a diffusion that is within the limit."""
    if non_negative("diffusion", diffusion) > MAX_DIFFUSION:
        raise ValueError(f"`diffusion` is relative to the cells' own spread, and at most {MAX_DIFFUSION:g}.")
    return float(diffusion)


@dataclass(frozen=True)
class NetworkDynamics:
    """The :class:`~flatscvi.experiment.Dynamics` of a flow's networks."""

    module: FlowModule
    experiment: Experiment
    settings: Settings

    @property
    def grows(self) -> bool:
        """Whether growth was fitted."""
        return self.module.growth is not None

    def _state(self, z: np.ndarray) -> Tensor:
        return torch.tensor(self.experiment.standardised(z), dtype=torch.float32, device=self.module.device)

    @torch.no_grad()
    def move(
        self, z: np.ndarray, course: Course, start: float, end: float, *, diffusion: float = 0.0, seed: Any = 0
    ) -> np.ndarray:
        """Return where points at time ``start`` are at time ``end``."""
        diffusion = check_diffusion(diffusion)
        x = x0 = self._state(z)
        generator = torch.Generator(x.device).manual_seed(int(np.random.default_rng(seed).integers(2**62)))
        for segment, entry, leave in course.walk(start, end):
            x = self._cross(x, segment, float(entry), float(leave), diffusion, generator)
        return z + (x - x0).cpu().numpy() * self.experiment.scale

    def _cross(
        self, x: Tensor, segment: Segment, entry: float, leave: float, diffusion: float, generator: torch.Generator
    ) -> Tensor:
        def velocity(s: Tensor, state: Tensor) -> Tensor:
            return self.module.velocity(state, segment.number, s.squeeze())

        def score(s: Tensor, state: Tensor) -> Tensor:
            return self.module.denoiser(state, segment.number, s) / self.settings.score_noise

        if diffusion == 0:
            return integrate(velocity, x, entry, leave, self.settings.tolerance)
        variance = float(diffusion * self.experiment.diffusion_unit * segment.gap) / self.experiment.scale**2
        # The score is as steep as 1/σ², and a step that spreads by more than σ would overshoot it.
        n_steps = ceil(abs(leave - entry) * max(self.settings.min_steps, variance / self.settings.score_noise**2))
        return integrate_stochastic(velocity, score, x, entry, leave, variance, n_steps, generator)

    def velocity(self, z: np.ndarray, course: Course, time: float) -> np.ndarray:
        """Return the displacement over the window around ``time``, per unit of time."""
        low, high = course.velocity_window(time, self.settings.thin_cells)
        return (self.move(z, course, time, high) - self.move(z, course, time, low)) / (high - low)

    @torch.no_grad()
    def log_growth(self, z: np.ndarray, segment: Segment) -> np.ndarray:
        """Return the log of the number of descendants, at an interval's end, of points at its start."""
        chunks = self._state(z).split(CHUNK_CELLS)
        return torch.cat([self.module.log_growth(chunk, segment.number) for chunk in chunks]).cpu().double().numpy()

    def log_growth_along(self, z: np.ndarray, course: Course, time: float, start: float, end: float) -> np.ndarray:
        """Return the log growth from ``start`` to ``end``, along the paths through the points ``z`` at ``time``."""
        total = np.zeros(len(z))
        for segment, entry, leave in course.walk(start, end):
            z, time = self.move(z, course, time, segment.start), segment.start
            total += (leave - entry) * self.log_growth(z, segment)
        return total

    def growth_rate(self, z: np.ndarray, course: Course, time: float) -> np.ndarray:
        """Return the log growth along each point's path, per unit of time."""
        low, high = course.growth_window(time)
        return self.log_growth_along(z, course, time, low, high) / (high - low)
