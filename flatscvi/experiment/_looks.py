"""What a plot needs to know of the whole data, to draw a subset on the same axes and in the same colours."""

import json
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from flatscvi import _keys
from flatscvi._checks import modalities_of

MAX_CELLS, MAX_CATEGORIES = 30_000, 200


def principal_plane(z: np.ndarray) -> np.ndarray:
    """Return d × 2: the first two principal axes."""
    vectors = np.linalg.eigh(np.atleast_2d(np.cov(z.T)))[1][:, ::-1]
    vectors = vectors * np.sign(np.diag(vectors[np.abs(vectors).argmax(axis=0)]))  # signs are arbitrary
    return np.pad(vectors, ((0, 0), (0, 1)))[:, :2]


def _extent(values: Any) -> list:
    return pd.DataFrame(values).replace([-np.inf, np.inf], np.nan).agg(["min", "max"]).to_numpy(float).tolist()


def note_looks(adata: AnnData, latent_key: str, z: np.ndarray) -> None:
    """Record the latent's plane, each embedding's corners, and each column's categories or range."""
    plane = principal_plane(z[:: 1 + len(z) // MAX_CELLS])
    views = {key: np.asarray(xy)[:, :2] for key, xy in adata.obsm.items() if xy.shape[1:] in ((2,), (3,))}
    views = {key: xy for key, xy in views.items() if xy.dtype.kind == "f"} | {latent_key: z @ plane}
    looks: dict[str, dict] = {"planes": {latent_key: plane.tolist()}, "categories": {}, "ranges": {}}
    looks["corners"] = {key: _extent(xy) for key, xy in views.items()}
    for table in [*(part.obs for part in modalities_of(adata).values()), adata.obs]:
        for key, column in table.items():
            if pd.api.types.is_any_real_numeric_dtype(column):
                looks["ranges"][str(key)] = np.ravel(_extent(column.astype(float))).tolist()
            elif column[:MAX_CELLS].astype(str).nunique() <= MAX_CATEGORIES:
                names = column.cat.categories if column.dtype == "category" else np.unique(column.dropna().astype(str))
                looks["categories"][str(key)] = list(map(str, names[:MAX_CATEGORIES]))
    adata.uns[_keys.LOOKS] = json.dumps(looks)


def noted_look(adata: AnnData | None, kind: str, key: Any) -> list:
    """Return one thing that :func:`note_looks` recorded, or nothing."""
    looks = json.loads(str(getattr(adata, "uns", {}).get(_keys.LOOKS, "{}")))
    return looks.get(kind, {}).get(str(key), [])
