"""Moving and growing cells with a trained flow, in the user's latent space and unit of time."""

from dataclasses import dataclass, field, replace
from math import ceil
from typing import Any

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from flatscvi._checks import non_negative
from flatscvi._settings import Settings
from flatscvi.experiment import Course, Experiment, Segment
from flatscvi.flow._module import FlowModule
from flatscvi.flow._pace import own_fractions, pace_variance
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
    _paces: dict[Any, float] = field(default_factory=dict)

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

    def carry(self, z: np.ndarray, course: Course, start: float, end: float, pace: np.ndarray) -> np.ndarray:
        """Return where observed cells are at time ``end``, which may be beyond the last time point.

        Each goes at its own ``pace``, from 0 for the slowest to 1.
        """
        if end > (last := float(course.times[-1])):
            return self._beyond(self.move(z, course, start, last), course, (end - last) / course.window, pace)
        if end in course.times or not (variance := self._pace_variance(course)):
            return self.move(z, course, start, end)
        segment = course.segment_at(end)
        z = self.move(z, course, start, segment.end if start > end else segment.start)
        x, entry = self._state(z), float(start > end)
        to_go = own_fractions((end - segment.start) / segment.gap, variance, pace) - entry

        def velocity(share: Tensor, state: Tensor) -> Tensor:  # each cell's way to go is its last coordinate
            way = state[:, -1:]
            slope = self.module.velocity(state[:, None, :-1], segment.number, entry + share * way[:, 0])[:, 0]
            return torch.cat([way * slope, 0 * way], dim=1)

        with torch.no_grad():
            moved = integrate(velocity, torch.column_stack([x, x.new_tensor(to_go)]), 0, 1, self.settings.tolerance)
        return z + (moved[:, :-1] - x).cpu().numpy() * self.experiment.scale

    def _beyond(self, z: np.ndarray, course: Course, share: float, pace: np.ndarray) -> np.ndarray:
        """Let the last time point's cells go on as they came, and slow down, for a ``share`` of the typical gap.

        Nothing holds the far end, so they stray twice as far from the clock as within an interval, and sideways too.
        """
        last = float(course.times[-1])
        step = z - self.move(z, course, last, max(last - course.window, course.times[0]))
        aside = np.sqrt(np.mean(step**2)) * np.random.default_rng(0).normal(size=z.shape)
        stray = np.sqrt(2 * share * self._pace_variance(course)) * (ndtri(pace)[:, None] * step + aside)
        return z + share * (1 - (1 - self.settings.damping) * share) * step + stray

    def _pace_variance(self, course: Course) -> float:
        if course.condition not in self._paces:
            self._paces[course.condition] = pace_variance(self.experiment, course, self.settings.widest_pace)
        return self._paces[course.condition]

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
        move = replace(self, settings=replace(self.settings, tolerance=self.settings.velocity_tolerance)).move
        return (move(z, course, time, high) - move(z, course, time, low)) / (high - low)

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
