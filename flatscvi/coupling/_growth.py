"""How much of a change in an island's share is growth, and not noise."""

import numpy as np

from flatscvi.experiment import typical_gap


def supported_changes(
    times: np.ndarray, changes: list[np.ndarray], noise: list[np.ndarray], weights: list[np.ndarray]
) -> list[np.ndarray]:
    """Shrink log changes in share, an array for each interval, towards 0 (empirical Bayes).

    A change is a rate × the gap, plus the ``noise`` of counting cells, plus a difference between samples. Samples that
    are too close in time for anything to grow show how large that difference is; without them it counts as none.
    """
    gaps = np.diff(times)
    excess = np.array([np.average(c**2 - n, weights=w) for c, n, w in zip(changes, noise, weights, strict=True)])
    close = gaps < typical_gap(times) / 4
    between_samples = max(excess[close].mean(), 0) if close.any() else 0
    signals = gaps**2 * max((excess - between_samples).sum() / (gaps**2).sum(), 0)
    return [c * signal / (signal + between_samples + n) for c, n, signal in zip(changes, noise, signals, strict=True)]
