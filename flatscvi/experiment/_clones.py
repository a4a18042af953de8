"""Reading lineage barcodes."""

import logging
from typing import Any

import numpy as np
import pandas as pd

from flatscvi import _keys
from flatscvi._labels import plain, tidy

NO_CLONE = -1
_BLANK = {"", "-", "-1", "-1.0", "na", "n/a", "nan", "<na>", "none", "null", "unassigned", "unknown"}
PLACEHOLDER_SHARE, PLACEHOLDER_RATIO = 0.2, 10  # of the labelled cells at every time, and over the next largest clone


def _is_placeholder(codes: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the cells of a label that no clone could be: one that dwarfs all others, from the first time on."""
    sizes = np.bincount(codes[codes >= 0], minlength=2)
    second, largest = np.argsort(sizes)[-2:]
    shares = pd.Series(codes == largest)[codes >= 0].groupby(times[codes >= 0]).mean()
    return (
        (codes == largest)
        & (sizes[largest] > PLACEHOLDER_RATIO * sizes[second] > 0)
        & (shares.min() > PLACEHOLDER_SHARE)
    )


def read_clones(column: pd.Series, times: np.ndarray, groups: Any) -> np.ndarray:
    """Return each cell's clone as a number, or −1. One barcode in two ``groups`` is two clones."""
    clones, (codes, labels) = np.full(len(column), NO_CLONE), pd.factorize(column)
    codes = np.where(np.array([*(tidy(label) in _BLANK for label in labels), True])[codes], NO_CLONE, codes)
    if (unlabelled := _is_placeholder(codes, times)).any():
        logging.getLogger(_keys.LOGGER).warning(
            f"{plain(labels[codes[unlabelled][0]])!r} in obs[{column.name!r}] is taken to mean no barcode: it "
            f"holds {unlabelled.sum():,} cells, far more than any clone."
        )
    has = (codes >= 0) & ~unlabelled
    clones[has] = pd.factorize(codes[has] + len(labels) * pd.factorize(groups)[0][has])[0]
    return clones


def check_clones(clones: np.ndarray, times: np.ndarray, key: str) -> None:
    """Refuse barcodes that tie no two time points together."""
    if not (pd.Series(times).groupby(clones).nunique().drop(NO_CLONE, errors="ignore") > 1).any():
        raise ValueError(
            f"No clone of obs[{key!r}] is seen at two time points, so they show nothing of what cells become. A clone "
            "must have the same label at every time, with no prefix of its sample."
        )
