"""Whether correcting for batches would erase time, or has."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.sparse.linalg import lsmr

from flatscvi._checks import obs_column, some

STRAY_SHARE, STRAY_CELLS = 0.1, 30  # a batch's cells at one time are strays under both that share of its peak and that
LEAST_KEPT = 0.9  # of the change that is seen within batches, which an embedding must show between the time points
CURE = "Pass `time_key` to `FlatSCVI.setup_anndata` too, and train it again"
OVERRIDE = "or override with `allow_confounded_batches=True`."


def named_batches(adata: AnnData, keys: list[str | None]) -> dict[str, Any]:
    """Return the ``obs`` columns that a model is corrected for, by the name that a message gives them."""
    return {f"obs[{key!r}]": obs_column(adata, key) for key in keys if key is not None}


def strays(batches: Any, times: np.ndarray) -> np.ndarray:
    """Return the cells that are too few, in their batch at their time, to compare that batch with another there."""
    batch = pd.factorize(np.asarray(batches))[0]
    sizes = pd.Series(batch).groupby([batch, times]).transform("size")
    return (sizes < np.minimum(STRAY_CELLS, STRAY_SHARE * sizes.groupby(batch).transform("max"))).to_numpy()


def _spans(batches: Any, times: np.ndarray) -> pd.DataFrame:
    kept = ~strays(batches, times)
    return pd.Series(times[kept]).groupby(pd.factorize(np.asarray(batches))[0][kept]).agg(["min", "max"])


def unconfounded(batches: Any, times: np.ndarray, name: str) -> None:
    """Refuse batches that each belong to one time point."""
    spans = _spans(batches, times)
    if len(spans) > 1 and (spans["min"] == spans["max"]).all():
        but = ", but for a few cells" if strays(batches, times).any() else ""
        raise ValueError(
            f"Each of the {len(spans)} batches in {name} belongs to one time point{but}, so their effects cannot be "
            f"told from the development being studied. Set the data up without that key, {OVERRIDE}"
        )


def time_was_kept(x: np.ndarray, batches: Any, times: np.ndarray, name: str) -> None:
    """Refuse an embedding ``x`` from a model that did not know the times, if its batch correction has erased them."""
    spans, known = _spans(batches, times), np.unique(times)
    if len(spans) < 2:
        return
    if unbridged := [t for t in known[:-1] if not ((spans["min"] <= t) & (spans["max"] > t)).any()]:
        raise ValueError(
            f"No batch in {name} spans the interval after time {some(unbridged)}, so correcting for them has erased "
            f"the change over it. {CURE}, {OVERRIDE}"
        )
    if (kept := share_kept(x, batches, times)) < LEAST_KEPT:
        raise ValueError(
            f"The batches in {name} only partly overlap in time, and correcting for them has erased development: the "
            f"embedding's time points differ by {max(kept, 0):.0%} of the change within each batch. {CURE}, {OVERRIDE}"
        )


def share_kept(x: np.ndarray, batches: Any, times: np.ndarray) -> float:
    """Return the slope of the time points' means on the change that is seen within batches, chained.

    A model that centres each batch leaves every step within a batch intact, and yet the time points get nowhere.
    """
    cells = pd.DataFrame(x).groupby([pd.factorize(times)[0], pd.factorize(np.asarray(batches))[0]])
    means, sizes = cells.mean().to_numpy(), cells.size()
    time, batch = (sparse.csr_array(pd.get_dummies(codes, dtype=float)) for codes in sizes.index.codes)
    n, n_time = sizes.to_numpy(float)[:, None], sizes.to_numpy() @ time
    pooled = time.T @ (n * means) / n_time[:, None]
    unmixed = np.sqrt(n) * (means - time @ pooled)
    noise = (x.var(axis=0).sum() * len(x) - (n * (means - x.mean(axis=0)) ** 2).sum()) / len(x)
    if (unmixed**2).sum() <= 3 * noise * max(len(means) - len(pooled), 1):  # the batches agree at every time
        return 1.0
    design = sparse.hstack([time, batch]).multiply(np.sqrt(n))
    chained = pooled + np.column_stack([lsmr(design, column)[0][: len(pooled)] for column in unmixed.T])
    pooled, chained = (points - n_time @ points / len(x) for points in (pooled, chained))
    return float((n_time @ (pooled * chained)).sum() / (n_time @ chained**2).sum())
