"""The pairs of cells that the flow is trained on, drawn for every interval ahead of training."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from flatscvi.coupling import Coupling, Matches
from flatscvi.experiment import Experiment, Segment
from flatscvi.flow._slopes import path_slopes


class Pairs(NamedTuple):
    """Every interval's :class:`~flatscvi.coupling.Matches`, as segments × 2 × pairs."""

    x: Tensor  # cells × d, standardised
    source: Tensor
    target: Tensor
    log_growth: Tensor  # segments × pairs
    slopes: Tensor | None  # segments × 2 × pairs × 2 × d: of curved paths, at both ends


def draw_pairs(experiment: Experiment, coupling: Coupling, interpolation: str, seed: int) -> Pairs:
    """Match cells over every interval."""
    n_pairs = 512 * int(np.clip(64 // len(experiment.segments), 3, 8))

    def match(segment: Segment) -> Matches:
        return coupling.match(segment, n_pairs, np.random.default_rng([seed, segment.number]))

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(torch.get_num_threads()) as pool:  # POT releases the GIL
        ends, log_growth = map(np.stack, zip(*pool.map(match, experiment.segments), strict=True))
    x = experiment.standardised(experiment.cells.z)
    slopes = None if interpolation == "linear" else torch.from_numpy(path_slopes(x, ends, experiment, interpolation))
    source, target = torch.from_numpy(ends).unbind(-1)
    return Pairs(torch.from_numpy(x).float(), source, target, torch.from_numpy(log_growth).float(), slopes)
