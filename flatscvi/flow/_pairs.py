"""Pairs of cells matched by optimal transport, solved in blocks ahead of training."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax
from threadpoolctl import threadpool_limits
from torch import Tensor

from flatscvi.flow._cells import Cells
from flatscvi.flow._design import Design, Part, Segment
from flatscvi.flow._slopes import path_slopes
from flatscvi.transport import draw_partners, exact_plan, relaxed_marginal, systematic_sample

BLOCK_CELLS = 512
MANY_SEGMENTS = 16  # beyond which blocks are half as large, and so pairs cost half as much
FROM_SOURCE, FROM_TARGET = 0, 1


class Pairs(NamedTuple):
    """Matched cells, as segments × 2 × pairs.

    Along the second axis, the first set has one pair for each earlier cell and the second one for each later cell.
    They differ when cells grow or groups change in size; a mixture of both, weighted by nearness, gives the right
    population at each end.
    """

    x: Tensor  # cells × d
    source: Tensor
    target: Tensor
    log_growth: Tensor  # segments × pairs: of the first set's source cells, over the interval
    slopes: Tensor | None  # segments × 2 × pairs × 2 × d: of curved paths, at both ends


def solve_pairs(
    x: np.ndarray, cells: Cells, design: Design, relaxation: float | None, interpolation: str, seed: int
) -> Pairs:
    """Match cells over every interval. No matrix is larger than a block, however many cells there are."""
    n_pairs = BLOCK_CELLS * int(np.clip(64 // design.n_segments, 3, 8))
    block = BLOCK_CELLS if design.n_segments <= MANY_SEGMENTS else BLOCK_CELLS // 2
    matcher = _Matcher(x, cells.growth_prior, np.random.default_rng(seed).random(len(x)), relaxation, block)

    def solve(segment: Segment) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([seed, segment.number])
        return matcher.segment(segment, n_pairs, rng)

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(torch.get_num_threads()) as pool:  # POT releases the GIL
        ends, log_growth = map(np.stack, zip(*pool.map(solve, design.segments), strict=True))
    slopes = None
    if interpolation != "linear":
        slopes = torch.from_numpy(path_slopes(x, cells.group, ends, design, interpolation))
    source, target = torch.from_numpy(ends).unbind(-1)
    return Pairs(torch.from_numpy(x).float(), source, target, torch.from_numpy(log_growth).float(), slopes)


@dataclass
class _Matcher:
    """Solves one interval at a time, and is shared by threads."""

    x: np.ndarray
    growth_prior: np.ndarray
    # The order in which cells are used. A time point then has the same cells in the intervals on both its sides, and
    # the errors of sampling them cancel along a path instead of adding up.
    priority: np.ndarray
    relaxation: float | None
    block: int

    def segment(self, segment: Segment, n_pairs: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return 2 × pairs × (source, target), and the log growth of the first set's sources."""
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
        return np.stack([pairs[side, rows] for side, rows in enumerate(keep)]), log_growth[keep[FROM_SOURCE], 0]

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
