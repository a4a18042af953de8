"""Batch effects on genes, from what differs between batches at one time."""

import numpy as np
import pandas as pd

from flatscvi._counts import membership
from flatscvi.experiment import strays

PRIOR_COUNTS = 5.0  # which say that a batch has no effect on a gene
MAX_ROUNDS = 300


def strata(times: np.ndarray, categories: np.ndarray) -> np.ndarray:
    """Return the sets within which cells are compared: a time point, less any batch's few strays, which stand alone."""
    apart = [np.where(strays(column, times), column, -1) for column in categories.T]
    return pd.Series(times).groupby([times, *apart]).ngroup().to_numpy()


def batch_effects(counts: np.ndarray, totals: np.ndarray, design: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    """Return each categorical covariate's categories × genes: log effects from a Poisson fit of stratum + covariates.

    ``counts`` and their ``totals`` are summed over the cells of each row of ``design``: a stratum, and then each
    covariate's code, of which there are ``sizes``. What the design leaves open goes to the strata, fitted first.
    """
    members = [membership(codes, size, np.float32) for codes, size in zip(design.T, [None, *sizes], strict=True)]
    observed = [member @ counts.astype(np.float32) for member in members]
    effects = [np.ones_like(sums) for sums in observed]
    fitted = np.broadcast_to(totals[:, None].astype(np.float32), counts.shape)
    for _ in range(MAX_ROUNDS):  # iterative proportional fitting
        for factor, (member, sums) in enumerate(zip(members, observed, strict=True)):
            prior = PRIOR_COUNTS if factor else 1e-3
            step = (sums + prior) / (member @ fitted + prior * effects[factor])
            effects[factor], fitted = effects[factor] * step, fitted * step[design[:, factor]]
        if np.abs(step - 1).max() < 1e-4:
            break
    return [np.log(effect) for effect in effects[1:]]
