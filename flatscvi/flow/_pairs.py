"""The pairs of cells that the flow is trained on, drawn for every interval ahead of training."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from threadpoolctl import threadpool_limits
from torch import Tensor

from flatscvi._threads import in_threads
from flatscvi.coupling import Coupling, Landmarks
from flatscvi.experiment import Course, Experiment
from flatscvi.flow._slopes import path_slopes
from flatscvi.transport import draw_partners, systematic_sample

FROM_SOURCE, FROM_TARGET = 0, 1
NO_PARTNER = -1
THIN_ISLAND = 50  # cells, up to which an island's paths are blurred as widely as it is spread
LEAST_SHARE = 0.01  # of the pairs, for an island: the field must be right for rare types too


class Pairs(NamedTuple):
    """Matched cells, as segments × 2 × pairs.

    Along the second axis, the first set is spread evenly over the earlier cells and the second over the later. They
    differ when shares change; a mixture of both, weighted by nearness, gives the right population at each end. A cell
    that is lost, or new, is paired with itself.
    """

    x: Tensor  # cells × d, standardised
    source: Tensor
    target: Tensor
    blur: Tensor  # the standard deviation of the noise on a pair's path
    log_growth: Tensor  # segments × pairs: of the first set's source cells, over the interval
    slopes: Tensor | None  # segments × 2 × pairs × 2 × d: of curved paths, at both ends


def draw_pairs(experiment: Experiment, couplings: Mapping[Any, Coupling], interpolation: str, seed: int) -> Pairs:
    """Draw pairs from the exact plans of each arm's coupling."""
    n_pairs = int(np.clip(32_768 // len(experiment.segments), 1536, 4096))
    x, group = experiment.x, experiment.group_codes

    def draw(course: Course, k: int) -> tuple[np.ndarray, ...]:
        coupling, rng = couplings[course.condition], np.random.default_rng([seed, course.segments[k].number])
        link, (earlier, later) = coupling.link(k), coupling.landmarks[k : k + 2]
        onward, back = _draw_side(earlier, link.forward, n_pairs, rng), _draw_side(later, link.backward, n_pairs, rng)
        sets = [onward, back[:, ::-1]]
        # A group that is seen at one end only is put in the other's set too, or the others' paths would drown it there.
        for own, other in zip(sets[::-1], [places.copy() for places in sets], strict=True):
            i, j = other[(other != NO_PARTNER).all(axis=1)].T
            crossing = np.column_stack([i, j])[group[earlier.rows[i]] != group[later.rows[j]]]
            n_taken = n_pairs * len(crossing) // (n_pairs + len(crossing))
            own[:n_taken] = crossing[:n_taken]
        i, j = np.moveaxis(np.stack(sets), -1, 0)
        source, target = earlier.rows[i], later.rows[j]
        ends = np.stack([np.where(i == NO_PARTNER, target, source), np.where(j == NO_PARTNER, source, target)], axis=-1)
        blur = np.maximum(np.append(_blur(x, earlier), 0)[i], np.append(_blur(x, later), 0)[j])
        return ends, blur, coupling.log_growth[k][i[FROM_SOURCE]]

    intervals = [(course, k) for course in experiment.courses.values() for k in range(len(course.segments))]
    with threadpool_limits(1, "blas"):  # POT releases the GIL
        drawn = in_threads(lambda job: draw(*job), intervals, len(intervals))
        ends, blur, log_growth = map(np.stack, zip(*drawn, strict=True))
    source, target = torch.from_numpy(ends).unbind(-1)
    return Pairs(
        x=torch.from_numpy(x).float(),
        source=source,
        target=target,
        blur=torch.from_numpy(blur).float(),
        log_growth=torch.from_numpy(log_growth).float(),
        slopes=None if interpolation == "linear" else torch.from_numpy(path_slopes(x, ends, experiment, interpolation)),
    )


def _draw_side(own: Landmarks, plan: sparse.csr_array, n_pairs: int, rng: np.random.Generator) -> np.ndarray:
    """Return pairs × (one of the ``own`` landmarks, its partner in the plan)."""
    share = np.bincount(own.island, own.weight)[own.island] / own.weight.sum()
    chosen = systematic_sample(own.weight * np.maximum(1, LEAST_SHARE / share), n_pairs, rng)
    partners, matched = np.full(n_pairs, NO_PARTNER), plan.sum(axis=1)[chosen] > 0
    partners[matched] = draw_partners(plan, chosen[matched], rng)
    return np.column_stack([chosen, partners])


def _blur(x: np.ndarray, landmarks: Landmarks) -> np.ndarray:
    """Return noise as wide as a thin island, or the field would squeeze every path through its few cells."""
    islands = pd.DataFrame(x[landmarks.rows]).groupby(landmarks.island)
    blur = np.sqrt(islands.var(ddof=0).mean(axis=1)) * np.minimum(1, THIN_ISLAND / islands.size())
    return blur[landmarks.island].to_numpy()
