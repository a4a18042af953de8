"""Optimal transport between two sets of landmarks, along the routes between their islands."""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from flatscvi._neighbours import nearest
from flatscvi._settings import Settings
from flatscvi.coupling._coupling import Landmarks
from flatscvi.coupling._routes import Shore, find_routes
from flatscvi.transport import ExactPlan, blurred_plan, solve_exact


class Interval:
    """Shares are free between islands, and conserved within each, where they follow the ``prior`` growth factors."""

    def __init__(
        self,
        x: np.ndarray,
        source: Landmarks,
        target: Landmarks,
        *,
        prior: np.ndarray,
        relaxation: float | None,
        settings: Settings,
    ) -> None:
        self.settings = settings
        self.earlier = earlier = Shore(x[source.rows], source.weight * prior, source.island, settings.reach)
        self.later = later = Shore(x[target.rows], target.weight, target.island, settings.reach)
        self.routes = find_routes(earlier, later, relaxation or 0, settings)
        leaving, arriving = self.routes.sum(axis=1), self.routes.sum(axis=0)
        self.is_lost = leaving[earlier.island] == 0
        self.source_mass = earlier.mass * (leaving / earlier.shares)[earlier.island]
        self.target_mass = later.mass * (arriving / later.shares)[later.island]
        self.growth = self.source_mass * source.weight.sum() / source.weight

        # Half a cell is added to each count, so that a lost island's change is finite.
        n_after = target.weight.sum()
        change = np.log((leaving + 0.5 / n_after) / (earlier.shares + 0.5 / n_after))
        noise = 1 / np.bincount(earlier.island, source.weight) + 1 / (np.maximum(leaving, earlier.shares) * n_after)
        self.change, self.noise = change[earlier.island], noise[earlier.island]

    def _cost(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        on_route = self.routes[np.ix_(self.earlier.island[i], self.later.island[j])] > 0
        return np.where(on_route, cdist(self.earlier.x[i], self.later.x[j], "sqeuclidean"), np.inf)

    @cached_property
    def _solved(self) -> list[tuple[np.ndarray, np.ndarray, ExactPlan]]:
        """Each set of islands that routes join is a problem of its own."""
        joined = sparse.block_array([[None, sparse.csr_array(self.routes)], [sparse.csr_array(self.routes.T), None]])
        before, after = np.split(connected_components(joined)[1], [len(self.routes)])
        solved = []
        for name in np.intersect1d(before, after):
            i, j = np.flatnonzero(before[self.earlier.island] == name), np.flatnonzero(after[self.later.island] == name)
            solved.append((i, j, solve_exact(self._cost(i, j), self.source_mass[i], self.target_mass[j])))
        return solved

    def plan(self, variance: float | None) -> sparse.csr_array:
        """Return the masses that go from source to target: exactly, or with noise of ``variance`` on each axis."""
        entries = []
        for i, j, exact in self._solved:
            block = exact.plan
            if variance is not None:
                # Neighbouring cells differ by the noise of measurement too, however short the interval.
                spacing = np.median(nearest(self.later.x[j], 2, self.later.x[j])[0][:, -1] ** 2)
                blur = 2 * variance + self.settings.least_blur * spacing + 1e-12
                dense = blurred_plan(self._cost(i, j), exact, blur, self.settings.sinkhorn_rounds)
                least = self.settings.negligible * np.minimum.outer(dense.sum(axis=1), dense.sum(axis=0))
                block = sparse.coo_array(dense * (dense >= least))
            entries.append((block.data * self.source_mass[i].sum(), i[block.row], j[block.col]))
        return assembled(entries, (len(self.source_mass), len(self.target_mass)))


def assembled(entries: list[tuple[np.ndarray, np.ndarray, np.ndarray]], shape: tuple[int, int]) -> sparse.csr_array:
    """Return one matrix from blocks of (values, rows, columns)."""
    data, rows, columns = map(np.concatenate, zip(*entries, strict=True))
    return sparse.csr_array((data, (rows, columns)), shape)
