"""The coupling of an arm: landmarks, their islands, and transport within groups."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, reduce
from operator import add
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import logsumexp, softmax
from sklearn.preprocessing import normalize

from flatscvi._neighbours import nearest
from flatscvi._settings import Settings
from flatscvi.coupling._coupling import Landmarks, Link
from flatscvi.coupling._growth import supported_changes
from flatscvi.coupling._interval import Interval, assembled
from flatscvi.coupling._islands import find_islands
from flatscvi.coupling._landmarks import cover
from flatscvi.experiment import Course, Experiment


class _End(NamedTuple):
    """How one end of an :class:`Interval` sits among a time point's landmarks."""

    used: np.ndarray  # the landmarks that the interval is solved on
    served: np.ndarray  # those that take their partners from it
    like: np.ndarray  # for each that is served, the place in `used` of itself or its nearest


class _Part(NamedTuple):
    interval: Interval
    source: _End
    target: _End


class IslandTransport:
    """A :class:`Coupling` in which shares are free between populations that don't touch, and conserved within one.

    Parameters
    ----------
    experiment, course, settings
        The cells, the arm, and the constants.
    relaxation
        The price of a change in an island's share. With None there are no islands, and all shares are conserved.
    seed
        Seed of the landmarks.
    resample
        Draw each time point's cells again, with replacement.
    growth
        Gives further prior log growth, over an interval, of some cells.
    """

    def __init__(
        self,
        experiment: Experiment,
        course: Course,
        settings: Settings,
        *,
        relaxation: float | None,
        seed: int | np.random.Generator | None = 0,
        resample: bool = False,
        growth: Callable[[int, np.ndarray], np.ndarray | float] = lambda k, rows: 0.0,
    ) -> None:
        self.experiment, self.course, self.settings, self.relaxation = experiment, course, settings, relaxation
        self._x, self._rng, self._growth = experiment.x, np.random.default_rng(seed), growth
        affordable = np.sqrt(settings.plan_entries / len(course.segments))
        self._size = int(np.clip(affordable, settings.min_landmarks, settings.max_landmarks))
        self.landmarks = [self._choose(rows, resample) for rows in course.populations]
        self._parts: list[list[_Part]] = []
        self._lost: list[np.ndarray] = []
        for k in range(len(course.segments)):
            self._parts.append(parts := self._split(k))
            lost = np.sort(np.concatenate([p.source.served[p.interval.is_lost[p.source.like]] for p in parts]))
            self._lost.append(lost)
            self.landmarks[k + 1] += replace(self.landmarks[k][lost], carried=np.ones(len(lost), bool))

    def _islands(self, rows: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return (
            np.zeros(len(rows), int) if self.relaxation is None else find_islands(self._x[rows], weight, self.settings)
        )

    def _choose(self, rows: np.ndarray, resample: bool) -> Landmarks:
        """Cover each group. The plans' sizes add up to the same however many groups there are."""
        group = self.experiment.groups_of(rows, self.settings.min_group_cells)
        chosen = []
        for code, places in pd.Series(group).groupby(group).indices.items():
            own = self._rng.choice(rows[places], len(places)) if resample else rows[places]
            own, repeats = np.unique(own, return_counts=True)
            n = max(round(self._size * np.sqrt(len(places) / len(rows))), self.settings.min_group_cells)
            kept, weight = cover(self._x[own], repeats.astype(float), n, self.settings, self._rng)
            labels = {"group": np.full(len(kept), code), "island": self._islands(own[kept], weight)}
            chosen.append(Landmarks(own[kept], weight, **labels, carried=np.zeros(len(kept), bool)))
        return reduce(add, chosen)

    def _split(self, k: int) -> list[_Part]:
        """Couple within each group that both ends have. Other cells go as they would if there were no groups."""
        ends = self.landmarks[k : k + 2]
        groups = [pd.Series(end.group).groupby(end.group).indices for end in ends]
        matched = sorted((groups[0].keys() & groups[1].keys()) - {-1})
        parts = []
        for code in matched:
            i, j = (places[code] for places in groups)
            source, target = (_End(places, places, np.arange(len(places))) for places in (i, j))
            parts.append(_Part(self._interval(k, ends[0][i], ends[1][j]), source, target))
        if not all(np.isin(end.group, matched).all() for end in ends):
            (earlier, source), (later, target) = (self._pooled(end, ~np.isin(end.group, matched)) for end in ends)
            parts.append(_Part(self._interval(k, earlier, later), source, target))
        return parts

    def _pooled(self, landmarks: Landmarks, served: np.ndarray) -> tuple[Landmarks, _End]:
        x, n_seen = self._x[landmarks.rows], int((~landmarks.carried).sum())
        seen, weight = cover(x[:n_seen], landmarks.weight[:n_seen], self._size, self.settings, self._rng)
        pooled = replace(landmarks[seen], weight=weight, island=self._islands(landmarks.rows[seen], weight))
        used = np.concatenate([seen, np.arange(n_seen, len(x))])
        like = nearest(x[used], 1, x)[1][served, 0]
        return pooled + landmarks[landmarks.carried], _End(used, np.flatnonzero(served), like)

    def _log_prior(self, k: int, landmarks: Landmarks) -> np.ndarray:
        given = self.course.segments[k].gap * self.experiment.cells.growth_prior[landmarks.rows]
        return given + self._growth(k, landmarks.rows)

    def _interval(self, k: int, source: Landmarks, target: Landmarks) -> Interval:
        prior = self._log_prior(k, source)
        if self.relaxation is not None:
            # A gene score says how a cell divides now. Compounded over days, it would leave an island a few ancestors.
            islands = pd.Series(prior).groupby(source.island)
            mean, spread = islands.transform("mean").to_numpy(), islands.transform("std", ddof=0).to_numpy()
            prior = mean + (prior - mean) / np.maximum(1, spread / self.settings.widest_prior)
        prior = softmax(prior) + self.settings.least_prior / len(prior)
        return Interval(self._x, source, target, prior=prior, relaxation=self.relaxation, settings=self.settings)

    def _per_source(self, k: int, name: str) -> np.ndarray:
        values = np.empty(len(self.landmarks[k]))
        for interval, source, _ in self._parts[k]:
            values[source.served] = getattr(interval, name)[source.like]
        return values

    @cached_property
    def log_growth(self) -> list[np.ndarray]:
        """For each interval, the log growth of its earlier landmarks: the prior, and the supported change in share."""
        sources = self.landmarks[:-1]
        changes, noise = ([self._per_source(k, name) for k in range(len(sources))] for name in ("change", "noise"))
        weights = [source.weight * ~source.carried for source in sources]
        growth = supported_changes(self.course.times, changes, noise, weights)
        for k, (source, parts) in enumerate(zip(sources, self._parts, strict=True)):
            prior = self._log_prior(k, source)
            growth[k] += prior
            for _, (used, served, _), _ in parts:  # snapshots can't show the overall growth, so it is the prior's
                level = [logsumexp(values[used], b=source.weight[used]) for values in (prior, growth[k])]
                growth[k][served] += level[0] - level[1]
        return growth

    def link(self, k: int, variance: float | None = None) -> Link:
        """Return interval ``k``'s plan: exact, or with noise that adds ``variance`` to each latent axis."""
        n_source, n_target, lost = len(self.landmarks[k]), len(self.landmarks[k + 1]), self._lost[k]
        stay = (np.ones(len(lost)), lost, np.arange(n_target - len(lost), n_target))
        forward, backward = [stay], [(stay[0], stay[2], stay[1])]
        for interval, source, target in self._parts[k]:
            plan = interval.plan(None if variance is None else variance / self.experiment.scale**2)
            forward.append(_placed(normalize(plan, "l1") * interval.growth[:, None], source, target))
            backward.append(_placed(normalize(plan.T, "l1"), target, source))
        return Link(assembled(forward, (n_source, n_target)), assembled(backward, (n_target, n_source)))


def _placed(matrix: sparse.sparray, rows: _End, columns: _End) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    entries = sparse.csr_array(matrix)[rows.like].tocoo()
    return entries.data, rows.served[entries.row], columns.used[entries.col]
