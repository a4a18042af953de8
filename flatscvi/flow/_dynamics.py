"""Moving and growing cells with a trained flow, in the user's latent space and unit of time."""

from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flatscvi._checks import non_negative, some
from flatscvi.flow._cells import Cells
from flatscvi.flow._design import Course, Design, Segment
from flatscvi.flow._module import SCORE_NOISE, FlowModule
from flatscvi.transport import integrate, integrate_stochastic, systematic_sample

DEFAULT_DIFFUSION = 1.0
MAX_DIFFUSION = 100.0
MIN_STEPS = 12  # of a stochastic path over a whole interval
CHUNK_CELLS = 65_536


class Dynamics:
    """A flow's networks together with the cells and the design that give them meaning."""

    module: FlowModule

    def __init__(self, cells: Cells) -> None:
        self.cells, self.design = cells, Design(cells)
        # One scalar: scaling each axis would undo the isometry.
        self.centre, self.scale = cells.z.mean(axis=0), float(np.sqrt(cells.z.var(axis=0).mean()))
        if not self.scale > 1e-12 * np.abs(self.centre).max():
            raise ValueError("All cells are at one point of the embedding, so there is no flow to learn.")
        times = np.unique(cells.time)
        spread = np.mean([cells.z[cells.time == t].var(axis=0).mean() for t in times])
        self.diffusion_unit = float(spread / np.ptp(times))

    def standardised(self, z: np.ndarray) -> np.ndarray:
        """Return latent points as the networks see them."""
        return (z - self.centre) / self.scale

    def _state(self, z: np.ndarray) -> Tensor:
        return torch.tensor(self.standardised(z), dtype=torch.float32, device=self.module.device)

    @torch.no_grad()
    def move(
        self, z: np.ndarray, course: Course, start: float, end: float, diffusion: float = 0.0, seed: Any = 0
    ) -> np.ndarray:
        """Return where points at time ``start`` are at time ``end``."""
        if non_negative("diffusion", diffusion) > MAX_DIFFUSION:
            raise ValueError(f"`diffusion` is relative to the cells' own spread, and at most {MAX_DIFFUSION:g}.")
        x = x0 = self._state(z)
        generator = torch.Generator(x.device).manual_seed(int(np.random.default_rng(seed).integers(2**62)))
        for segment, entry, leave in course.walk(start, end):
            x = self._cross(x, segment, float(entry), float(leave), diffusion, generator)
        return z + (x - x0).cpu().numpy() * self.scale

    def _cross(
        self, x: Tensor, segment: Segment, entry: float, leave: float, diffusion: float, generator: torch.Generator
    ) -> Tensor:
        def velocity(s: Tensor, state: Tensor) -> Tensor:
            return self.module.velocity(state, segment.number, s.squeeze())

        def score(s: Tensor, state: Tensor) -> Tensor:
            return self.module.score(state, segment.number, s)

        if diffusion == 0:
            return integrate(velocity, x, entry, leave)
        variance = float(diffusion * self.diffusion_unit * segment.gap) / self.scale**2
        # The score is as steep as 1/σ², and a step that spreads by more than σ would overshoot it.
        n_steps = ceil(abs(leave - entry) * max(MIN_STEPS, variance / SCORE_NOISE**2))
        return integrate_stochastic(velocity, score, x, entry, leave, variance, n_steps, generator)

    def velocity(self, z: np.ndarray, course: Course, time: float) -> np.ndarray:
        """Return the displacement over the window around ``time``, per unit of time."""
        low, high = course.velocity_window(time)
        return (self.move(z, course, time, high) - self.move(z, course, time, low)) / (high - low)

    @torch.no_grad()
    def log_growth(self, z: np.ndarray, segment: Segment) -> np.ndarray:
        """Return the log of the number of descendants, at an interval's end, of points at its start."""
        chunks = self._state(z).split(CHUNK_CELLS)
        return torch.cat([self.module.log_growth(chunk, segment.number) for chunk in chunks]).cpu().double().numpy()

    def growth_rate(self, z: np.ndarray, course: Course, time: float) -> np.ndarray:
        """Return the log growth along each point's path, per unit of time."""
        low, high = course.growth_window(time)
        total = np.zeros(len(z))
        for segment, _, _ in course.walk(low, high):
            z, time = self.move(z, course, time, segment.start), segment.start
            total += self.log_growth(z, segment)
        return total / (high - low)

    def sources(
        self, course: Course, time: float, start: float | None, chosen: np.ndarray | None
    ) -> dict[float, float]:
        """Return the time points from which a population is pushed to ``time``, with their shares.

        They are both neighbours, weighted by nearness; or ``start``; or those of the ``chosen`` cells (a mask).
        """
        if start is not None:
            return {start: 1.0}
        if chosen is not None:
            return {t: float(chosen[rows].sum()) for t, rows in zip(course.times, course.populations, strict=True)}
        segment = course.segment_at(time)
        s = (time - segment.start) / segment.gap
        return {segment.start: 1 - s, segment.end: s}

    def population(
        self,
        course: Course,
        time: float,
        shares: dict[float, float],
        eligible: np.ndarray,
        n_cells: int | None,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return ``eligible`` cells (a mask) pushed to ``time``, and the observed cell that each comes from."""
        pools = {t: np.intersect1d(course.populations[course.knot(t)], np.flatnonzero(eligible)) for t in shares}
        shares = {t: share + 1e-12 for t, share in shares.items() if len(pools[t])}
        if not shares:
            raise ValueError(f"This arm has no such cells at time {some(pools)}, from which to reach {time:g}.")
        weights = np.array(list(shares.values())) / sum(shares.values())
        n_cells = round(weights @ [len(pools[t]) for t in shares]) if n_cells is None else n_cells
        counts = np.diff(np.round(np.cumsum([0, *weights]) * n_cells)).astype(int)
        drawn = [self._draw(pools[t], course, t, time, n, rng) for t, n in zip(shares, counts, strict=True) if n]
        order = rng.permutation(n_cells)
        return np.concatenate([z for z, _ in drawn])[order], np.concatenate([rows for _, rows in drawn])[order]

    def _draw(
        self, rows: np.ndarray, course: Course, start: float, end: float, n: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return ``n`` of the cells ``rows`` moved from ``start`` to ``end``, weighted by their growth on the way."""
        log_weights = np.zeros(len(rows))
        if self.module.growth is not None:
            rows = rng.permutation(rows)[: max(4 * n, 2000)]
            log_weights, z, time = log_weights[: len(rows)], self.cells.z[rows], start
            for segment, entry, leave in course.walk(start, end):
                z, time = self.move(z, course, time, segment.start), segment.start
                log_weights += (leave - entry) * self.log_growth(z, segment)
        chosen = rows[systematic_sample(np.exp(log_weights - log_weights.max()), n, rng)]
        distinct, copies = np.unique(chosen, return_inverse=True)
        return self.move(self.cells.z[distinct], course, start, end)[copies], chosen
