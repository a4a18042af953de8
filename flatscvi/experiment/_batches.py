"""Whether correcting for batches would erase time."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from flatscvi import _keys
from flatscvi._checks import obs_column, some


def named_batches(adata: AnnData, keys: list[str | None]) -> dict[str, Any]:
    """Return the ``obs`` columns that a model will be corrected for, by the name that a message gives them."""
    return {f"obs[{key!r}]": obs_column(adata, key) for key in keys if key is not None}


def registered_batches(adata: AnnData) -> dict[str, Any]:
    """Return the batches and categorical covariates that the data was last set up with."""
    covariates = dict(adata.obsm.get(_keys.SCVI_COVARIATES, {}))
    found = {f"the covariate {key!r} that this data was set up with": codes for key, codes in covariates.items()}
    if _keys.SCVI_BATCH in adata.obs:
        return {"the `batch_key` that this data was set up with": adata.obs[_keys.SCVI_BATCH]} | found
    return found


def unconfounded(batches: Any, times: np.ndarray, name: str) -> None:
    """Refuse batches that each belong to one time point, and warn if no batch spans some interval."""
    spans = pd.Series(times).groupby(pd.factorize(np.asarray(batches))[0]).agg(["min", "max"])
    if len(spans) < 2:
        return
    if (spans["min"] == spans["max"]).all():
        raise ValueError(
            f"Each of the {len(spans)} batches in {name} belongs to one time point, so batch correction would erase "
            "the development being studied. Set the data up without that key, or override with "
            "`allow_confounded_batches=True`."
        )
    unbridged = [t for t in np.unique(times)[:-1] if not ((spans["min"] <= t) & (spans["max"] > t)).any()]
    if unbridged:
        warnings.warn(
            f"No batch in {name} spans the interval after time {some(unbridged)}, so batch correction may erase "
            "the change over it.",
            stacklevel=3,
        )
