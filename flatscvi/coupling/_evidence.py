"""How well a guess at where cells go explains where their clones are later.

A guess is scored by how much likelier it makes each later cell than a barcode that collided would. A clone counts
once, however many cells it has.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.preprocessing import normalize

from flatscvi._counts import membership
from flatscvi._neighbours import nearest
from flatscvi.coupling._coupling import Coupling, Landmarks
from flatscvi.coupling._kin import Kin
from flatscvi.transport import draw_partners

MIXTURE_ROUNDS = 60
BORROWED_PAIRS = 5  # that the other time points' sisters count for
SCATTERS = np.geomspace(0.003, 6, 16)  # of sisters on each axis, as a share of the embedding's variance
BALANCING_ROUNDS = 10
DIFFUSIONS = 4.0 ** np.arange(-2.5, 2)
PRIOR_SPREAD = 1.5  # of the log of the diffusion


def mixture(ratios: np.ndarray, weight: np.ndarray) -> tuple[float, np.ndarray]:
    """Mix guesses (cells × guesses) with collisions, by EM. Return the log-likelihood, and each cell's shares."""
    ratios = np.column_stack([ratios, np.ones(len(ratios))])
    mix = np.full(ratios.shape[1], 1 / ratios.shape[1])
    for _ in range(MIXTURE_ROUNDS):
        mix = mix * ((weight / (ratios @ mix)) @ ratios) / max(weight.sum(), 1e-30) + 1e-9
    return float(weight @ np.log(ratios @ mix)), (ratios * mix / (ratios @ mix)[:, None])[:, :-1]


class Station:
    """One time point's landmarks, with its barcoded cells each placed at the nearest."""

    def __init__(self, kin: Kin, landmarks: Landmarks, k: int) -> None:
        self.landmarks, self.settings, self.x = landmarks, kin.settings, kin.experiment.x
        self.rows, self.clone, _ = kin.cells[k]
        z = kin.experiment.cells.z[self.rows]
        self.places = landmarks.near(kin.experiment, z, self.rows, 1).indices if len(z) else np.empty(0, int)
        self.share = landmarks.weight / pd.Series(landmarks.weight).groupby(landmarks.group).transform("sum").to_numpy()
        self.kernel = cache(self._kernel)

    def _kernel(self, n: int) -> sparse.csr_array:
        """Return landmarks × landmarks: each spread over the ``n`` nearest of its island."""
        blocks, islands = [], pd.Series(self.share).groupby(self.landmarks.island).indices
        for own in islands.values():
            found = own[nearest(x := self.x[self.landmarks.rows[own]], n, x)[1]]
            entries = (self.share[found].ravel(), found.ravel(), found.shape[1] * np.arange(len(own) + 1))
            blocks.append(sparse.csr_array(entries, (len(own), len(self.share)), dtype=np.float32))
        return sparse.csr_array(normalize(sparse.vstack(blocks), "l1"))[
            np.argsort(np.concatenate(list(islands.values())))
        ]

    def spread(self, mass: np.ndarray, n: int) -> np.ndarray:
        """Spread masses (rows × landmarks) over neighbourhoods of ``n``, and a trace of them over whole islands."""
        islands, trace = membership(self.landmarks.island, dtype=np.float32), np.float32(self.settings.trace)
        everywhere = (mass @ islands.T) @ normalize(islands * self.share.astype(np.float32), "l1")
        return (1 - trace) * (mass @ self.kernel(n)) + trace * everywhere

    def sister_kernels(self, scatters: Iterable[float]) -> Iterator[tuple[np.ndarray, Iterator[np.ndarray]]]:
        """Yield each group's landmarks and, for each scatter, where each one's sisters are among them."""
        for own in pd.Series(self.share).groupby(self.landmarks.group).indices.values():
            x, share = self.x[self.landmarks.rows[own]], self.share[own].astype(np.float32)
            squares = cdist(x, x, "sqeuclidean").astype(np.float32)
            yield own, map(partial(_balanced, squares, share), scatters)

    def sisters(self) -> tuple[np.ndarray, int]:
        """Return the log-likelihood of the pairs of sisters under each scatter, and their number."""
        order = pd.Series(self.clone).groupby(self.clone).cumcount().to_numpy()
        second = self.places[order == 1]
        first = self.places[order == 0][pd.Index(self.clone[order == 0]).get_indexer(self.clone[order == 1])]
        ratios = np.zeros((len(SCATTERS), len(first)))
        for own, kernels in self.sister_kernels(SCATTERS):
            if (inside := np.isin(first, own) & np.isin(second, own)).any():
                entries = np.searchsorted(own, first[inside]), np.searchsorted(own, second[inside])
                ratios[:, inside] = [kernel[entries] / self.share[second[inside]] for kernel in kernels]
        return np.array([mixture(ratio, np.ones(len(first)))[0] for ratio in ratios]), len(first)


def _balanced(squares: np.ndarray, share: np.ndarray, variance: float) -> np.ndarray:
    """Return Gaussian steps between points, scaled so that they leave the points' shares as they are."""
    kernel, scale = np.exp(np.maximum(squares / np.float32(-2 * variance), -40)), share
    for _ in range(BALANCING_ROUNDS):
        scale = np.sqrt(scale * share / (kernel @ scale))
    return kernel * scale / (kernel @ scale)[:, None]


class Pairs:
    """The clones that have cells at one time point and at any later one. Each later cell is traced back to the next."""

    def __init__(self, k: int, ends: list[Station], clone: np.ndarray, particles: np.ndarray, scatter: float) -> None:
        self.k, (self.earlier, self.later), self._scatter = k, ends, scatter
        names = np.intersect1d(clone, self.earlier.clone)
        self.n_clones, linked = len(names), np.isin(clone, names)
        self.sources = np.flatnonzero(np.isin(self.earlier.clone, names))  # among the earlier barcoded cells
        self.source_clone = np.searchsorted(names, self.earlier.clone[self.sources])
        self.places = self.earlier.places[self.sources]
        self.clone, self.particles = np.searchsorted(names, clone[linked]), particles[linked]
        self.weight = 1 / np.bincount(self.clone)[self.clone]

    def ratios(self, guess: np.ndarray) -> np.ndarray:
        """Score masses over the later landmarks, for the first clones, on those clones' later cells."""
        own = self.clone < len(guess)
        clone, particles = self.clone[own], self.particles[own]
        found = guess[clone[:, None], particles] / self.later.share[particles]
        return found.mean(axis=1) / np.maximum(guess.sum(axis=1), 1e-30)[clone]

    def under(self, forward: sparse.csr_array) -> np.ndarray:
        """Score a plan. It starts from the true ancestors, of which the earlier cells are only sisters."""
        seen = sparse.csc_array(
            membership(self.source_clone) @ membership(self.places, len(self.earlier.share)).T, dtype=np.float32
        )
        return self.ratios(
            sum(  # type: ignore[arg-type]
                seen[:, own] @ (kernel @ forward[own].astype(np.float32).toarray())
                for own, (kernel,) in self.earlier.sister_kernels([self._scatter])
            )
        )

    def destinations(self, weight: np.ndarray) -> sparse.csr_array:
        """Return clones × later landmarks: where each clone's later cells are, given their weights."""
        n = self.particles.shape[1]
        entries = (weight.repeat(n) / n, (self.clone.repeat(n), self.particles.ravel()))
        return sparse.csr_array(entries, (self.n_clones, len(self.later.share)), dtype=np.float32)


class Evidence:
    """An arm's clones, on the landmarks of a coupling."""

    def __init__(self, kin: Kin, coupling: Coupling) -> None:
        self.kin, self.coupling = kin, coupling
        self._stations = [Station(kin, landmarks, k) for k, landmarks in enumerate(coupling.landmarks)]
        scores, sizes = map(np.array, zip(*(station.sisters() for station in self._stations[:-1]), strict=True))
        scores += scores.sum(axis=0) * min(1, BORROWED_PAIRS / max(sizes.sum(), 1))
        self._scatter = SCATTERS[scores.argmax(axis=1)]

    def variance(self, k: int, diffusion: float) -> float:
        """Return what a diffusion adds to each latent axis over interval ``k``."""
        return diffusion * self.kin.experiment.diffusion_unit * self.kin.course.segments[k].gap

    def trace(self, backward: Callable[[int], sparse.csr_array]) -> Iterator[Pairs]:
        """Yield each interval's pairs, last first. ``backward(k)`` is asked for only once those of ``k`` are used."""
        rng, n = np.random.default_rng(self.kin.seed), self.kin.settings.particles
        clone, particles = np.empty(0, int), np.empty((0, n), int)
        for k in reversed(range(len(self._stations) - 1)):
            later = self._stations[k + 1]
            own = later.places[:, None].repeat(n, axis=1)
            clone, particles = np.concatenate([later.clone, clone]), np.vstack([own, particles])
            if (pairs := Pairs(k, self._stations[k : k + 2], clone, particles, self._scatter[k])).n_clones:
                yield pairs
            if k:
                step, wanted = backward(k), np.concatenate([station.clone for station in self._stations[:k]])
                kept = np.isin(clone, wanted) & (step.sum(axis=1) > 0)[particles].all(axis=1)
                clone, particles = clone[kept], draw_partners(step, particles[kept].ravel(), rng).reshape(-1, n)

    def log_likelihood(self, diffusion: float) -> float:
        """Return how much better the coupling, at this diffusion, explains the clones than collisions do."""
        link = cache(lambda k: self.coupling.link(k, self.variance(k, diffusion)))
        traced = self.trace(lambda k: link(k).backward)
        return sum(mixture(pairs.under(link(pairs.k).forward), pairs.weight)[0] for pairs in traced)


def fit_diffusion(arms: list[Evidence], assumed: float) -> float | None:
    """Return the diffusion under which the couplings best explain the clones, or None if they hardly do under any."""
    scores = np.array([sum(arm.log_likelihood(diffusion) for arm in arms) for diffusion in DIFFUSIONS])
    if scores.max() < arms[0].kin.settings.least_evidence:
        return None
    logs = np.log(DIFFUSIONS)
    scores -= (logs - np.log(assumed)) ** 2 / (2 * PRIOR_SPREAD**2)
    near = np.clip(scores.argmax(), 1, len(logs) - 2) + np.arange(-1, 2)
    between = np.linspace(logs[near[0]], logs[near[-1]], 41)
    return float(f"{np.exp(between[np.polyval(np.polyfit(logs[near], scores[near], 2), between).argmax()]):.2g}")
