"""Pairs of cells matched by optimal transport, solved in blocks ahead of training."""

from concurrent.futures import ThreadPoolExecutor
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

    def solve(segment: Segment) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([seed, segment.number])
        return _solve_segment(x, cells.growth_prior, segment, relaxation, n_pairs, rng)

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(torch.get_num_threads()) as pool:  # POT releases the GIL
        ends, log_growth = map(np.stack, zip(*pool.map(solve, design.segments), strict=True))
    slopes = None
    if interpolation != "linear":
        slopes = torch.from_numpy(path_slopes(x, cells.group, ends, design, interpolation))
    source, target = torch.from_numpy(ends).unbind(-1)
    return Pairs(torch.from_numpy(x).float(), source, target, torch.from_numpy(log_growth).float(), slopes)


def _solve_segment(
    x: np.ndarray, prior: np.ndarray, segment: Segment, relaxation: float | None, n_pairs: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    # A group seen at one end only keeps its weight along the whole path, or the others' paths would drown it.
    sizes = np.array(
        [[len(p.source if p.forward else p.target), len(p.target if p.backward else p.source)] for p in segment.parts]
    )
    shares = sizes / sizes.sum(axis=0)
    solved = [
        _solve_part(x, prior * segment.gap, part, relaxation, ceil(n_pairs * share.max()), rng)
        for part, share in zip(segment.parts, shares, strict=True)
    ]
    ends, log_growth = (np.concatenate(arrays, axis=-2) for arrays in zip(*solved, strict=True))
    counts = np.array([len(growth) for _, growth in solved])
    keep = [systematic_sample(np.repeat(share / counts, counts), n_pairs, rng) for share in shares.T]
    return np.stack([ends[side, rows] for side, rows in enumerate(keep)]), log_growth[keep[FROM_SOURCE], 0]


def _solve_part(
    x: np.ndarray, log_prior: np.ndarray, part: Part, relaxation: float | None, n_pairs: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return 2 × pairs × (source, target), and pairs × 1 of log growth."""
    n_blocks = 1 if max(len(part.source), len(part.target)) <= BLOCK_CELLS else ceil(n_pairs / BLOCK_CELLS)
    n_draws = ceil(n_pairs / n_blocks)
    level = logsumexp(log_prior[part.source]) - np.log(len(part.source))  # snapshots can't show the overall growth
    ends, log_growth = [], []
    for _ in range(n_blocks):
        source, target = (rng.choice(rows, min(BLOCK_CELLS, len(rows)), replace=False) for rows in part[:2])
        mass = softmax(log_prior[source]) + 1e-6 / len(source)
        if relaxation is not None:
            mass = relaxed_marginal(x[source], x[target], mass, relaxation)
        plan = exact_plan(cdist(x[source], x[target], "sqeuclidean"), mass)
        i, j = np.arange(n_draws) % len(source), np.arange(n_draws) % len(target)
        ends.append(
            [[source[i], target[draw_partners(plan, i, rng)]], [source[draw_partners(plan.T, j, rng)], target[j]]]
        )
        log_growth.append(np.log(mass[i] * len(source)) + level)
    return np.concatenate(ends, axis=-1).transpose(0, 2, 1), np.concatenate(log_growth)[:, None]
