"""Which model made an embedding.

An embedding is a bare array, and scvi-tools' columns tell only of the model that was set up last. So a model leaves a
note of each embedding that it makes: in the data, for other processes, and in memory, for other copies of the data.
"""

import json
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData

from flatscvi import _keys
from flatscvi._checks import find_column
from flatscvi.experiment._batches import named_batches

N_MARKS = 128
N_NOTES = 16
_RECENT: deque[dict] = deque(maxlen=N_NOTES)


class Correction(NamedTuple):
    """What an embedding was corrected for."""

    batches: dict[str, Any]  # a label for each cell, by the name that a message gives them
    knew_time: bool


def _marks(z: np.ndarray) -> np.ndarray:
    """Return a number for each cell that no other embedding shares."""
    return z[:, 0].astype(np.float32).astype(float) + np.pi * z[:, -1].astype(np.float32).astype(float)


def _saved(adata: AnnData) -> list[dict]:
    return json.loads(str(adata.uns.get(_keys.EMBEDDINGS, "[]")))


def note_embedding(adata: AnnData, z: np.ndarray, batch_keys: list[str], knew_time: bool) -> None:
    """Record what the model that made ``z`` corrected for."""
    note = {"marks": _marks(z[:: 1 + len(z) // N_MARKS]).tolist(), "batch_keys": batch_keys, "knew_time": knew_time}
    _RECENT.append(note)
    adata.uns[_keys.EMBEDDINGS] = json.dumps([*(other for other in _saved(adata) if other != note), note][-N_NOTES:])


def correction_of(adata: AnnData, z: np.ndarray) -> Correction:
    """Return what ``z`` was corrected for. Another package's embedding is taken to be of the data's last set-up."""
    marks = np.sort(_marks(z))
    for note in reversed([*_saved(adata), *_RECENT]):
        if (marks[np.searchsorted(marks[:-1], note["marks"])] == note["marks"]).any():
            keys = [key for key in note["batch_keys"] if find_column(adata, key) is not None]
            return Correction(named_batches(adata, keys), note["knew_time"])
    covariates = dict(adata.obsm.get(_keys.SCVI_COVARIATES, {}))
    found = {f"the covariate {key!r} that this data was set up with": codes for key, codes in covariates.items()}
    if _keys.SCVI_BATCH in adata.obs:
        found = {"the `batch_key` that this data was set up with": adata.obs[_keys.SCVI_BATCH]} | found
    return Correction(found, knew_time=False)
