"""How curved paths leave and reach each pair of cells, from chains of pairs over the neighbouring time points."""

from collections.abc import Iterator

import numpy as np
from sklearn.metrics import pairwise_distances_argmin

from flatscvi.experiment import Experiment, Segment, typical_gap
from flatscvi.transport import secant_slopes, spline_slopes

# Each rule, and how many time points on either side it looks at. A spline knot's influence falls fourfold with each.
_RULES = {"smooth": (secant_slopes, 1), "spline": (lambda times: spline_slopes(times, typical_gap(times)), 6)}
NO_CELL = -1


def path_slopes(x: np.ndarray, ends: np.ndarray, experiment: Experiment, interpolation: str) -> np.ndarray:
    """Return segments × 2 × pairs × 2 × d: the slopes at both ends of the pairs ``ends``, per interval.

    A path may turn sharply where the arms part, or they would differ before the treatment. It is straight if its chain
    breaks off, skips a time point or changes group: such a step says only that some cells were not sampled.
    """
    cut, group = experiment.n_shared - 1, experiment.group_codes
    spans = np.array([[segment.start, segment.end] for segment in experiment.segments])[:, None, None]
    within = (group[ends[..., 0]] == group[ends[..., 1]]) & (experiment.cells.time[ends] == spans).all(axis=-1)
    stretches = [part for c in experiment.courses.values() for part in (c.segments[:cut], c.segments[cut:]) if part]
    return np.stack([slopes for part in stretches for slopes in _along(x, ends, within, part, interpolation)])


def _along(
    x: np.ndarray, ends: np.ndarray, within: np.ndarray, segments: list[Segment], interpolation: str
) -> Iterator[np.ndarray]:
    (rule, reach), numbers = _RULES[interpolation], [segment.number for segment in segments]
    ends, within = ends[numbers], within[numbers]
    weights = rule(np.array([segments[0].start, *(segment.end for segment in segments)]))
    earlier, later = np.full((2, len(x) + 1), NO_CELL)  # the extra place leads from no cell to no cell
    partners = np.where(within[..., None], ends, NO_CELL)
    for k in range(1, len(segments)):
        _continue(later, x, ends[k - 1, ..., 1], ends[k, 0, :, 0], partners[k, 0, :, 1])
        _continue(earlier, x, ends[k, ..., 0], ends[k - 1, 1, :, 1], partners[k - 1, 1, :, 0])
    for k, segment in enumerate(segments):
        first, last = max(k - reach, 0), min(k + 1 + reach, len(segments))
        chain = [partners[k, ..., 0], partners[k, ..., 1]]
        for _ in range(first, k):
            chain.insert(0, earlier[chain[0]])
        for _ in range(k + 1, last):
            chain.append(later[chain[-1]])
        cells = np.stack(chain, axis=-1)
        near = np.add.reduceat(weights[k : k + 2], [0, *range(first + 1, last + 1)], axis=1)  # it stands still beyond
        broken, straight = (cells == NO_CELL).any(axis=-1), np.diff(x[ends[k]], axis=-2)
        yield np.where(broken[..., None, None], straight, segment.gap * near @ x[cells]).astype(np.float32)


def _continue(lookup: np.ndarray, x: np.ndarray, cells: np.ndarray, paired: np.ndarray, partners: np.ndarray) -> None:
    """Fill in the partner of each of ``cells``, or else that of the nearest ``paired`` cell."""
    lookup[paired] = partners
    if len(unpaired := np.setdiff1d(cells, paired)):
        lookup[unpaired] = partners[pairwise_distances_argmin(x[unpaired], x[paired])]
