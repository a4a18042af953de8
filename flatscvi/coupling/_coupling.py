"""What the flow asks of a coupling."""

from typing import NamedTuple, Protocol

import numpy as np

from flatscvi.experiment import Segment

FROM_SOURCE, FROM_TARGET = 0, 1


class Matches(NamedTuple):
    """Two sets of pairs of cells: ``FROM_SOURCE`` is spread evenly over the earlier cells, ``FROM_TARGET`` the later.

    They differ when cells grow or groups change in size. A mixture of both, weighted by nearness, gives the right
    population at each end.
    """

    ends: np.ndarray  # 2 × pairs × (source, target): positions among the experiment's cells
    log_growth: np.ndarray  # of each source in the first set, over the interval


class Coupling(Protocol):
    """Matches the cells at the two ends of an interval. Threads share it."""

    def match(self, segment: Segment, n_pairs: int, rng: np.random.Generator) -> Matches:
        """Draw ``n_pairs`` pairs for each set."""
