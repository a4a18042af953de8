"""Which cells a count model trains on, and for how long."""

from math import ceil

import numpy as np
from anndata import AnnData

from flatscvi._checks import positions
from flatscvi.training._plan import fixed_seed

MAX_VALIDATION_CELLS = 4096
MIN_CELLS = 10
BATCH_SIZES = (128, 256)  # the defaults for small data and for large
LARGE = 4000  # training cells
STEPS = (2400, 960)  # with each, at 5,000 cells


def default_batch_size(n_cells: int) -> int:
    """Return larger batches for larger data: about half of a step's cost is the same for any number of cells."""
    return BATCH_SIZES[n_cells >= LARGE]


def default_epochs(n_cells: int, batch_size: int, share: float = 1.0) -> int:
    """Return the default length of training: 1,000 steps of 256 cells at 5,000 cells, and 8,000 at a million.

    Small sets take 2,250 smaller steps: fewer reach the same ELBO, but predict left-out time points worse.
    """
    steps = share * np.interp(batch_size, BATCH_SIZES, STEPS) * max(n_cells / 5000, 0.85) ** 0.4
    return int(np.clip(round(steps / ceil(n_cells / batch_size)), 3, 400))


def given_split(sets: list, adata: AnnData) -> list[np.ndarray]:
    """Return a user's training, validation and test cells, checked."""
    padded = [*sets, None, None][:3]
    split = [np.empty(0, int) if s is None or not len(s) else positions(s, adata.obs_names) for s in padded]
    if len(split[0]) < 2 or len(np.unique(np.concatenate(split))) < sum(map(len, split)):
        raise ValueError("`external_indexing` needs at least two training cells, and no cell in it twice.")
    return split


def random_split(n_cells: int, train_size: float | None, validation_size: float | None) -> list[np.ndarray]:
    """Return training, validation and test cells."""
    if n_cells < MIN_CELLS:
        raise ValueError(f"Training needs at least {MIN_CELLS} cells, and the data has {n_cells}.")
    if train_size is None:
        train_size = 1 - (validation_size or min(0.1, MAX_VALIDATION_CELLS / n_cells))
    if not 0 < train_size <= 1 or not 0 <= (validation_size or 0) <= 1 - train_size + 1e-9:
        raise ValueError("`train_size` must be in (0, 1], and `train_size + validation_size` at most 1.")
    n_train = max(2, round(train_size * n_cells))
    n_validation = n_cells - n_train if validation_size is None else round(validation_size * n_cells)
    return np.split(np.random.default_rng(fixed_seed()).permutation(n_cells), [n_train, n_train + n_validation])
