"""The simulation's lineage barcodes."""

import numpy as np
import pandas as pd

from flatscvi.datasets._branching import Branching

MEAN_CELLS = 2.5  # of a clone, over all times
COLLISIONS = 0.02  # the share of clones that have another's barcode
LEAD = 0.3  # of an interval, by which a founder precedes the first time point at which its clone can be seen


def deal_clones(
    truth: Branching, branch: np.ndarray, steps: np.ndarray, marks: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return a clone for each of one sample's cells, which are at ``branch`` after ``steps``, one of the ``marks``.

    Each cell is traced back to a founder, who was barcoded shortly before its own time point or an earlier one. Cells
    whose founders are alike make a clone. So sisters share a past and choose alone, and no cell is another's ancestor.
    """
    foundings = np.round(marks - LEAD * np.diff(marks, prepend=0)).astype(int)
    founded = foundings[rng.integers(np.searchsorted(marks, steps) + 1)]
    order = np.lexsort((rng.random(len(steps)), truth.ancestors(branch, steps, founded, rng), founded))
    starts = (rng.random(len(order)) < 1 / MEAN_CELLS) | (np.diff(founded[order], prepend=-1) != 0)
    return (np.cumsum(starts) - 1)[np.argsort(order)]


def barcodes(clone: np.ndarray, rng: np.random.Generator) -> pd.Categorical:
    """Name the clones, a few of them alike. A cell of clone −1 has no barcode."""
    names = np.arange(clone.max() + 1)
    names = np.where(rng.random(len(names)) < COLLISIONS, rng.permutation(names), names)
    return pd.Categorical(np.array([*(f"clone_{name}" for name in names), None])[clone])
