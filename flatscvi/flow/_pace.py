"""How far cells are from where the clock puts them."""

import numpy as np
from scipy import stats

from flatscvi.experiment import Course, Experiment

CAUTION = 3.0  # a few time points measure it poorly, and too little costs more than too much


def pace_variance(experiment: Experiment, course: Course, widest: float) -> float:
    """Return the variance of a cell's fraction of an interval, over s(1 − s), where s is the clock's fraction.

    Each inner time point's cells are placed along the line between their neighbours' means. What counts is how far they
    are from the clock's place, beyond the neighbours' own spread. Cells that keep time give 0, as do two time points.
    """
    x, excess, scale = experiment.x, 0.0, 0.0
    for k in range(1, len(course.segments)):
        s = course.segments[k - 1].gap / (course.times[k + 1] - course.times[k - 1])
        near = [(rows, experiment.group_codes[rows]) for rows in course.populations[k - 1 : k + 2]]
        for code in set.intersection(*(set(codes.tolist()) for _, codes in near)):
            before, now, after = (x[rows[codes == code]] for rows, codes in near)
            start, line, weight = before.mean(axis=0), after.mean(axis=0) - before.mean(axis=0), len(now)
            unit = line / (np.linalg.norm(line) or 1)
            spread = (1 - s) * (before @ unit).var() + s * (after @ unit).var()
            excess += weight * (np.mean(((now - start - s * line) @ unit) ** 2) - spread)
            scale += weight * s * (1 - s) * line @ line
    return float(np.clip(CAUTION * excess / scale, 0, widest)) if scale else 0.0


def own_fractions(s: float, variance: float, pace: np.ndarray) -> np.ndarray:
    """Return the fractions that cells have passed when the clock's is ``s``: the quantiles ``pace`` of a beta."""
    size = 1 / max(variance, 1e-6) - 1
    return stats.beta.ppf(pace, size * s, size * (1 - s))
