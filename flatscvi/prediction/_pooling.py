"""Pooling samples that were taken close together."""

import numpy as np

from flatscvi.experiment import typical_gap


def pooled(times: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return mean counts, times × genes, with the differences between samples smoothed out over short gaps.

    Expression is taken to be a random walk, seen through each sample's own noise. Gaps far under the typical one show
    how large that noise is. Short gaps at the start don't count, since that is how a fast response is sampled.
    """
    if len(times) < 3:
        return means
    gaps, typical = np.diff(times), typical_gap(times)
    is_short = (gaps < typical) & (np.maximum.accumulate(gaps) >= typical)
    if not (is_close := is_short & (gaps < typical / 4)).any():
        return means
    changes = np.square(np.diff(np.sqrt(means), axis=0)).sum(axis=1)
    noise = changes[is_close].mean() / 2
    rate = max((changes - 2 * noise).sum(), 1e-3 * noise, 1e-30) / gaps.sum()
    differences = np.diff(np.eye(len(times)), axis=0)
    stiffness = is_short * noise / (rate * gaps)
    return np.linalg.solve(np.eye(len(times)) + differences.T @ (stiffness[:, None] * differences), means)
