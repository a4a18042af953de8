"""How far a new sample's mean may be from a prediction.

Most of the error is a shift that belongs to the time point itself. Nothing about its neighbours shows it, but the
observed time points show how large such shifts are. All is on the square root of a gene's mean count, where the noise
of counting is about the same for every gene.
"""

import numpy as np
import pandas as pd
from scipy import stats

from flatscvi.experiment import typical_gap

MIN_TIME_POINTS = 3
REACH = 2.0  # time points, over which another's weight falls by e
PACE_ERROR = 0.15  # of a gene's change across an interval, midway
DAMPING_ERROR = 0.75  # of its last change, one typical gap beyond the end
SAMPLE_SHARE = 0.5  # of a shift, which is put down to the sample and not to time, unless replicates tell
DEGREES = 4  # of Student's t: a few genes shift far more than their other time points suggest
N_BINS = 20


def half_width(
    times: np.ndarray,
    roots: np.ndarray,
    noise: np.ndarray,
    misfit: np.ndarray,
    *,
    time: float,
    level: float,
    has_replicates: bool,
    has_peers: bool = True,
) -> np.ndarray:
    """Return each gene's half-width at ``time``.

    Parameters
    ----------
    times, roots
        The time points, and the roots of their observed means, times × genes.
    noise
        The variance of those roots, from cells and replicates.
    misfit
        How far the model is from them.
    time, level, has_replicates
        When, how sure, and whether ``noise`` holds the differences between samples.
    has_peers
        Whether other genes say anything of these. They don't of a set, whose genes shift together.
    """
    gaps = np.diff(times)
    w = (gaps[:-1] / (gaps[:-1] + gaps[1:]))[:, None]
    shifts = (roots[1:-1] - (1 - w) * roots[:-2] - w * roots[2:]) ** 2  # from the line through the neighbours
    shifts -= noise[1:-1] + (1 - w) ** 2 * noise[:-2] + w**2 * noise[2:]

    k = min(int(np.searchsorted(times, time, "right")), len(gaps)) - 1
    s, beyond = min((time - times[k]) / gaps[k], 1), max(time - times[-1], 0)
    ends = np.array([1 - s, s])
    # A random walk's variance between two known points, or past the last. Real shifts grow more slowly with it.
    walk = np.sqrt((gaps[k] * s * (1 - s) + beyond) / (gaps[1:] * w[:, 0]))
    of_sample = 0 if has_replicates else SAMPLE_SHARE
    nearness = np.exp(-np.abs(np.arange(1, len(gaps)) - k - s) / REACH)
    own = (nearness / nearness.sum() * (of_sample + (1 - of_sample) * walk)) @ shifts
    own *= 1 + beyond / typical_gap(times)  # a bend that shows as a shift between two points doubles past one
    shift = np.maximum(own + (_among_peers(own, ends @ roots[k : k + 2]) if has_peers else own), 0) / 2

    pace = PACE_ERROR**2 * 4 * s * (1 - s) + (DAMPING_ERROR * beyond / max(gaps[k], typical_gap(times))) ** 2
    model = np.maximum(ends**2 @ noise[k : k + 2], (ends @ misfit[k : k + 2]) ** 2)
    variance = shift + pace * (roots[k + 1] - roots[k]) ** 2 + model + ends @ noise[k : k + 2]
    return stats.t.ppf((1 + level) / 2, DEGREES) * np.sqrt(variance * (DEGREES - 2) / DEGREES)


def _among_peers(values: np.ndarray, expression: np.ndarray) -> np.ndarray:
    """Return the mean of ``values`` over the genes of like expression."""
    n_bins = np.clip(len(values) // 10, 1, N_BINS)
    bins = np.argsort(np.argsort(expression, kind="stable")) * n_bins // len(values)
    return pd.Series(values).groupby(bins).transform("mean").to_numpy()
