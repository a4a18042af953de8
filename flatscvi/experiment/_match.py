"""Matching a model's cells with the data that a user holds."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from flatscvi._checks import obs_column, one_of, points, positions, some
from flatscvi.experiment._cells import read_labels, read_latent
from flatscvi.experiment._experiment import Experiment

MAX_CLUSTERS = 1000


def rows_in(experiment: Experiment, names: pd.Index) -> np.ndarray:
    """Return each cell's position among ``names``, or −1 where it is absent or its name is ambiguous."""
    own = experiment.cells.index
    if len(names) == len(own) and (np.asarray(names) == experiment.cells.names).all():
        return np.arange(len(names))
    unique = np.flatnonzero(~names.duplicated(keep=False))
    found = np.append(unique, -1)[names[unique].get_indexer(own)]
    return np.where(own.duplicated(keep=False), -1, found)


def some_found(rows: np.ndarray, n: int) -> np.ndarray:
    """Return about ``n`` evenly spread cells among those that were found."""
    found = np.flatnonzero(rows >= 0)
    return found[:: max(1, len(found) // n)]


def is_embedding(experiment: Experiment, z: np.ndarray, cells: np.ndarray) -> bool:
    """Return whether ``z`` is the embedding of these cells, up to differences between machines."""
    known = experiment.cells.z[cells]
    return z.shape == known.shape and bool(np.abs(z - known).max() < 0.02 * experiment.scale)


def _has_their_times(experiment: Experiment, adata: AnnData, rows: np.ndarray, cells: np.ndarray) -> bool:
    column = obs_column(adata, experiment.keys.time_key).iloc[rows[cells]]
    return bool((experiment.axis.times_of(column) == experiment.cells.time[cells]).all())


def check_embedding(experiment: Experiment, adata: AnnData) -> None:
    """Refuse data that holds the experiment's cells with another embedding."""
    keys, rows = experiment.keys, rows_in(experiment, adata.obs_names)
    checked = some_found(rows, 256)
    if not len(checked) or not _has_their_times(experiment, adata, rows, checked):
        return  # other cells, whatever their names
    if not is_embedding(experiment, read_latent(adata, keys.latent_key)[rows[checked]], checked):
        raise ValueError(
            f"adata.obsm[{keys.latent_key!r}] is no longer the embedding that this flow was trained on, or other cells "
            "have taken these names. Restore it, or set up and train a new flow. To evaluate other points, pass them "
            "as `z`."
        )


def _held(experiment: Experiment, adata: AnnData) -> np.ndarray:
    """Return each cell's position in the flow's own data, or −1, once it is sure that the names mean the same cells."""
    rows = rows_in(experiment, adata.obs_names)
    if not _has_their_times(experiment, adata, rows, np.flatnonzero(rows >= 0)):
        raise ValueError(
            "The flow's data has other cells under the names of those that it was trained on: their times differ. "
            "Load the flow with the original cells and names, or set up and train a new one."
        )
    return rows


def select(experiment: Experiment, adata: AnnData | None, selection: Any) -> np.ndarray:
    """Return chosen cells as positions among the experiment's. Masks and positions refer to the data that is held."""
    if adata is None or (selection is not None and np.asarray(selection).dtype.kind not in "biu"):
        return positions(selection, experiment.cells.index)
    if selection is None:
        return in_held_order(experiment, adata, np.arange(len(experiment.cells.z)))
    rows, own = _held(experiment, adata), np.full(adata.n_obs, -1)
    own[rows[rows >= 0]] = np.flatnonzero(rows >= 0)
    chosen = positions(selection, adata.obs_names)
    if (unknown := own[chosen] < 0).any():
        names = some(adata.obs_names[chosen[unknown]], 3)
        raise ValueError(f"The flow was not trained on {unknown.sum():,} of these cells ({names}).")
    return own[chosen]


def in_held_order(experiment: Experiment, adata: AnnData | None, cells: np.ndarray) -> np.ndarray:
    """Return some of the experiment's cells in the order of the data that is held."""
    return cells if adata is None else cells[np.argsort(_held(experiment, adata)[cells], kind="stable")]


def read_points(experiment: Experiment, adata: AnnData, indices: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the latent points, times and arms of any cells of the data."""
    check_embedding(experiment, adata)
    keys, rows = experiment.keys, positions(indices, adata.obs_names)
    labels = read_labels(adata, keys.condition_key, allow_missing=True)[rows]
    for label in set(labels) - {None} - set(experiment.cells.condition):
        one_of(f"obs[{keys.condition_key!r}]", label, experiment.conditions)
    times = experiment.axis.times_of(obs_column(adata, keys.time_key).iloc[rows])
    return points(read_latent(adata, keys.latent_key)[rows], experiment.cells.z.shape[1]), times, labels


def locate(experiment: Experiment, adata: AnnData | None) -> tuple[AnnData, np.ndarray]:
    """Return the data, and the position in it of each of the experiment's cells, all of which it must hold."""
    if adata is None:
        raise ValueError("This needs the cells' annotations. Pass the data when loading: `load(folder, adata)`.")
    rows = _held(experiment, adata)
    if (rows < 0).any():
        raise ValueError(
            f"The flow's data lacks {(rows < 0).sum():,} of the cells that it was trained on, or repeats their names "
            f"({some(experiment.cells.names[rows < 0], 3)}). Load the flow with all of them."
        )
    return adata, rows


def clusters(experiment: Experiment, adata: AnnData | None, key: str) -> pd.Categorical:
    """Return a column of labels for the experiment's cells. Missing ones become a cluster of their own."""
    adata, rows = locate(experiment, adata)
    labels = pd.Categorical(obs_column(adata, key).iloc[rows])
    if len(labels.categories) > MAX_CLUSTERS:
        raise ValueError(f"obs[{key!r}] has {len(labels.categories):,} distinct values. Give a column of clusters.")
    if labels.isna().any():
        labels = labels.add_categories({"unlabelled"} - set(labels.categories)).fillna("unlabelled")
    return labels
