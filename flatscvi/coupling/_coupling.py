"""What the flow and the chain ask of a coupling."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
import pandas as pd
from scipy import sparse

from flatscvi._neighbours import nearest
from flatscvi.experiment import Experiment


@dataclass(frozen=True)
class Landmarks:
    """Weighted cells that stand for a time point.

    A cell that has no descendants at the next time point is carried on to it, in case a later one has them. The
    carried landmarks come last.
    """

    rows: np.ndarray  # positions among the experiment's cells
    weight: np.ndarray  # the number of cells that each stands for
    group: np.ndarray  # its group's code, or −1 if that group is too small here
    island: np.ndarray
    carried: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: np.ndarray) -> Self:
        return type(self)(**{name: values[chosen] for name, values in vars(self).items()})

    def __add__(self, other: Self) -> Self:
        """Join two sets, whose islands stay apart."""
        theirs = vars(other) | {"island": other.island + self.island.max(initial=-1) + 1}
        return type(self)(**{name: np.concatenate([ours, theirs[name]]) for name, ours in vars(self).items()})

    def near(self, experiment: Experiment, z: np.ndarray, like: np.ndarray, n: int) -> sparse.csr_array:
        """Return points × landmarks: even weights on the ``n`` nearest of one island, in cells ``like``'s groups."""
        groups, seen = experiment.group_codes[like], np.flatnonzero(~self.carried)
        groups = np.where(np.isin(groups, self.group[seen]), groups, -1)
        blocks, order = [], pd.Series(groups).groupby(groups).indices
        for group, rows in order.items():
            own = seen if group < 0 else seen[self.group[seen] == group]
            found = own[nearest(experiment.cells.z[self.rows[own]], n, z[rows])[1]]
            is_beside = self.island[found] == self.island[found[:, :1]]
            weights, starts = is_beside / is_beside.sum(axis=1)[:, None], found.shape[1] * np.arange(len(rows) + 1)
            blocks.append(sparse.csr_array((weights.ravel(), found.ravel(), starts), (len(rows), len(self))))
        return sparse.csr_array(sparse.vstack(blocks))[np.argsort(np.concatenate(list(order.values())))]


class Link(NamedTuple):
    """How one time point's landmarks lead to the next one's."""

    forward: sparse.csr_array  # earlier × later: descendants, so that a row sums to the cell's relative growth
    backward: sparse.csr_array  # later × earlier: the probability of each ancestor; empty for a cell with none


class Coupling(Protocol):
    """Couples the consecutive time points of one arm."""

    @property
    def landmarks(self) -> list[Landmarks]:
        """Each time point's."""

    @property
    def log_growth(self) -> list[np.ndarray]:
        """For each interval, the log growth of its earlier landmarks, as far as the data supports it."""

    def link(self, k: int, variance: float | None = None) -> Link:
        """Return interval ``k``'s plan: exact, or with noise that adds ``variance`` to each latent axis."""
