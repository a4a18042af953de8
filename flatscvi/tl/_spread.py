"""How far an answer depends on which cells happened to be sampled."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from flatscvi._checks import whole
from flatscvi._progress import if_slow
from flatscvi.tl._outcomes import without_unused


class Spread(NamedTuple):
    """An answer, and how it varies when each time point's cells are drawn again. The frames are laid out alike.

    Attributes
    ----------
    estimate
        The answer from all the cells.
    sd
        The root mean square of the resamples' differences from it.
    low, high
        The least and the greatest of the estimate and the resamples.
    """

    estimate: pd.DataFrame
    sd: pd.DataFrame
    low: pd.DataFrame
    high: pd.DataFrame


def with_spread(
    answer: Callable[[int | None, bool], pd.DataFrame], n_resamples: int | None, seed: int | None
) -> pd.DataFrame | Spread:
    """Return ``answer(seed, resample)``, whose last column is the lost or the new, with its spread if that is asked."""
    if n_resamples is None:
        return without_unused(answer(seed, False))
    seeds = np.random.default_rng(seed).integers(2**31, size=whole("n_resamples", n_resamples, 2))
    low = high = estimate = answer(seed, False)
    squares = 0 * estimate
    for other in (answer(int(number), True) for number in if_slow(seeds, "Resampling")):
        low, high, squares = np.minimum(low, other), np.maximum(high, other), squares + (other - estimate) ** 2
    n_columns = without_unused(high).shape[1]
    return Spread(*(table.iloc[:, :n_columns] for table in (estimate, np.sqrt(squares / len(seeds)), low, high)))
