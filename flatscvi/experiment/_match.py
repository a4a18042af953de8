"""Matching a model's cells with the data that a user holds, and with the decoder that embedded them."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from flatscvi._checks import obs_column, one_of, points, positions, some
from flatscvi._counts import CHUNK_ENTRIES, check_counts, count_matrix, normalised, read_rows, row_sums
from flatscvi.experiment._cells import read_labels, read_latent
from flatscvi.experiment._course import Course
from flatscvi.experiment._experiment import Experiment
from flatscvi.experiment._protocols import Decoder

CHECKED_CELLS = 32
MAX_CLUSTERS = 1000


def _rows_in(experiment: Experiment, names: pd.Index) -> np.ndarray:
    """Return each cell's position among ``names``, or −1 where it is absent or its name is ambiguous."""
    own = experiment.cells.index
    if len(names) == len(own) and (np.asarray(names) == experiment.cells.names).all():
        return np.arange(len(names))
    unique = np.flatnonzero(~names.duplicated(keep=False))
    found = np.append(unique, -1)[names[unique].get_indexer(own)]
    return np.where(own.duplicated(keep=False), -1, found)


def _some_found(rows: np.ndarray, n: int) -> np.ndarray:
    """Return about ``n`` evenly spread cells among those that were found."""
    found = np.flatnonzero(rows >= 0)
    return found[:: max(1, len(found) // n)]


def _is_embedding(experiment: Experiment, z: np.ndarray, cells: np.ndarray) -> bool:
    """Return whether ``z`` is the embedding of these cells, up to differences between machines."""
    known = experiment.cells.z[cells]
    return z.shape == known.shape and bool(np.abs(z - known).max() < 0.02 * experiment.scale)


def _has_their_times(experiment: Experiment, adata: AnnData, rows: np.ndarray, cells: np.ndarray) -> bool:
    column = obs_column(adata, experiment.keys.time_key).iloc[rows[cells]]
    return bool((experiment.axis.times_of(column) == experiment.cells.time[cells]).all())


def check_embedding(experiment: Experiment, adata: AnnData) -> None:
    """Refuse data that holds the experiment's cells with another embedding."""
    keys, rows = experiment.keys, _rows_in(experiment, adata.obs_names)
    checked = _some_found(rows, 256)
    if not len(checked) or not _has_their_times(experiment, adata, rows, checked):
        return  # other cells, whatever their names
    if not _is_embedding(experiment, read_latent(adata, keys.latent_key)[rows[checked]], checked):
        raise ValueError(
            f"adata.obsm[{keys.latent_key!r}] is no longer the embedding that this flow was trained on, or other cells "
            "have taken these names. Restore it, or set up and train a new flow. To evaluate other points, pass them "
            "as `z`."
        )


def _held(experiment: Experiment, adata: AnnData) -> np.ndarray:
    """Return each cell's position in the flow's own data, or −1, once it is sure that the names mean the same cells."""
    rows = _rows_in(experiment, adata.obs_names)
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


class Join:
    """The counts behind a flow's cells. Making one checks that this VAE gives the flow's embedding."""

    def __init__(self, experiment: Experiment, flow_data: AnnData | None, vae: Decoder) -> None:
        self.vae, self.experiment, self.cells = vae, experiment, experiment.cells
        self.genes = pd.Index(vae.get_var_names())
        self._matrix: Any = None
        self._rows = np.full(len(self.cells.z), -1)  # of the flow's cells, in the matrix
        self._in_vae = False
        verdicts = []
        for adata in (vae.adata, flow_data):  # the flow may be of a subset of the VAE's cells, or of query cells
            if adata is not None and (verdict := self._try(adata)) is not None:
                verdicts.append(verdict)
                if verdict and (self._rows >= 0).all():
                    break
        if (verdicts and not any(verdicts)) or vae.n_latent != self.cells.z.shape[1]:
            raise ValueError(
                "This VAE does not give the embedding that the flow was trained on: it is another model, or trained "
                "further since. Use the original, or store `vae.get_latent_representation()` and train a new flow."
            )
        if not verdicts:
            warnings.warn(
                "The models share no cells with counts, so they could not be checked against each other.", stacklevel=4
            )

    def _try(self, adata: AnnData) -> bool | None:
        """Return whether the VAE embeds this data's cells as the flow has them, or None if it can't tell."""
        vae, layer = self.vae, self.vae.get_setup_arg("layer")
        rows, is_own = _rows_in(self.experiment, adata.obs_names), adata is vae.adata
        shared = _some_found(rows, CHECKED_CELLS)
        has_counts = adata.var_names.equals(self.genes) and (layer in adata.layers if layer else adata.X is not None)
        if not len(shared) or not (is_own or has_counts):
            return None
        matrix = count_matrix(adata, layer)
        counts = read_rows(matrix, rows[shared])
        if not is_own and (not counts.nnz or vae.encodes_covariates):
            return None
        z = vae.get_latent_representation(indices=rows[shared]) if is_own else vae.encode(counts)
        if agrees := _is_embedding(self.experiment, z, shared):
            self._matrix, self._rows, self._in_vae = matrix if counts.nnz else None, rows, is_own
        elif not is_own:
            check_counts(adata, layer)  # or the VAE would be blamed for data that was normalised
        return agrees

    def covariates_of(self, cells: np.ndarray) -> np.ndarray | None:
        """Return the flow's cells as positions in the VAE's data, if they are all there."""
        return self._rows[cells] if self._in_vae and (self._rows[cells] >= 0).all() else None

    def residual(self, course: Course, time: float) -> np.ndarray | None:
        """Return what the VAE misses of the time points on either side, weighted by nearness, if it knows."""
        known, total = self.vae.time_residuals, np.zeros(len(self.genes), np.float32)
        for point, weights in zip(course.times, np.eye(len(course.times)), strict=True):
            labels = [label for label, t in self.experiment.axis.points.items() if t == point and label in known]
            if labels and (nearness := np.interp(time, course.times, weights)):
                total += nearness * np.mean([known[label] for label in labels], axis=0)
        return total if known else None

    def counts(self, cells: np.ndarray) -> Iterator[tuple[slice, sparse.csr_matrix]]:
        """Yield the counts of the flow's cells in chunks, each with its place in ``cells``."""
        if self._matrix is None or (self._rows[cells] < 0).any():
            raise ValueError("This needs the cells' counts. Load the VAE with its full data: `load(folder, adata)`.")
        step = max(1, CHUNK_ENTRIES // len(self.genes))
        for start in range(0, len(cells), step):
            yield slice(start, start + step), read_rows(self._matrix, self._rows[cells[start : start + step]])

    def moments(self, cells: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted mean of cells' counts, each scaled to the reference library size, and its variance."""
        size, weights = self.vae.reference_library_size, weights / weights.sum()
        cells, weights = cells[weights > 0], weights[weights > 0]
        (mean, first, second), one_count = np.zeros((3, len(self.genes))), 0.0
        for part, block in self.counts(cells):
            scaled, squares = normalised(block, size), weights[part] ** 2
            mean, first = mean + weights[part] @ scaled, first + squares @ scaled
            second, one_count = second + squares @ scaled.power(2), one_count + squares @ (size / row_sums(block))
        scatter = second - 2 * mean * first + mean**2 * (weights @ weights)
        return mean, np.maximum(scatter, one_count * (mean + one_count))  # a few cells may agree by chance
