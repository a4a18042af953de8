"""Optimal transport in blocks, so that no matrix is larger than a block however many cells there are."""

from math import ceil

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax

from flatscvi.coupling._coupling import FROM_SOURCE, Matches
from flatscvi.experiment import Experiment, Part, Segment
from flatscvi.transport import draw_partners, exact_plan, relaxed_marginal, systematic_sample

BLOCK_CELLS = 512
MANY_SEGMENTS = 16  # beyond which blocks are half as large, and so pairs cost half as much


class BlockTransport:
    """A :class:`Coupling` by exact transport, from earlier masses that may leave their prior at a ``relaxation``."""

    def __init__(self, experiment: Experiment, relaxation: float | None, seed: int) -> None:
        self.x, self.growth_prior = experiment.standardised(experiment.cells.z), experiment.cells.growth_prior
        # The order in which cells are used. A time point then has the same cells in the intervals on both its sides,
        # and the errors of sampling them cancel along a path instead of adding up.
        self.priority = np.random.default_rng(seed).random(len(self.x))
        self.relaxation = relaxation
        self.block = BLOCK_CELLS if len(experiment.segments) <= MANY_SEGMENTS else BLOCK_CELLS // 2

    def match(self, segment: Segment, n_pairs: int, rng: np.random.Generator) -> Matches:
        """Draw ``n_pairs`` pairs for each set."""
        # A group seen at one end only keeps its weight along the whole path, or the others' paths would drown it.
        ends = [(p.source if p.forward else p.target, p.target if p.backward else p.source) for p in segment.parts]
        sizes = np.array([[len(rows) for rows in both] for both in ends])
        shares = sizes / sizes.sum(axis=0)
        solved = [
            self._part(part, segment.gap, ceil(n_pairs * share.max()), rng)
            for part, share in zip(segment.parts, shares, strict=True)
        ]
        pairs, log_growth = (np.concatenate(arrays, axis=-2) for arrays in zip(*solved, strict=True))
        counts = np.array([len(growth) for _, growth in solved])
        keep = [systematic_sample(np.repeat(share / counts, counts), n_pairs, rng) for share in shares.T]
        kept = np.stack([pairs[side, rows] for side, rows in enumerate(keep)])
        return Matches(kept, log_growth[keep[FROM_SOURCE], 0])

    def _part(self, part: Part, gap: float, n_pairs: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return 2 × pairs × (source, target), and pairs × 1 of log growth."""
        n_blocks = 1 if max(len(part.source), len(part.target)) <= self.block else ceil(n_pairs / self.block)
        n_draws, x = ceil(n_pairs / n_blocks), self.x
        # Snapshots can't show the overall growth.
        level = logsumexp(gap * self.growth_prior[part.source]) - np.log(len(part.source))
        ends, log_growth = [], []
        for source, target in zip(*(self._blocks(rows, n_blocks, rng) for rows in part[:2]), strict=True):
            mass = softmax(gap * self.growth_prior[source]) + 1e-6 / len(source)
            if self.relaxation is not None:
                mass = relaxed_marginal(x[source], x[target], mass, self.relaxation)
            plan = exact_plan(cdist(x[source], x[target], "sqeuclidean"), mass)
            i, j = np.arange(n_draws) % len(source), np.arange(n_draws) % len(target)
            ends.append(
                [[source[i], target[draw_partners(plan, i, rng)]], [source[draw_partners(plan.T, j, rng)], target[j]]]
            )
            log_growth.append(np.log(mass[i] * len(source)) + level)
        return np.concatenate(ends, axis=-1).transpose(0, 2, 1), np.concatenate(log_growth)[:, None]

    def _blocks(self, rows: np.ndarray, n_blocks: int, rng: np.random.Generator) -> np.ndarray:
        """Deal cells into blocks, each of them once before any comes again."""
        rows, total = rows[np.argsort(self.priority[rows])], n_blocks * min(self.block, len(rows))
        passes = [rng.permutation(rows[: total - dealt]) for dealt in range(0, total, len(rows))]
        return np.concatenate(passes).reshape(n_blocks, -1)
