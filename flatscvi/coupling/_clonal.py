"""A coupling that follows clones where they show that optimal transport is wrong."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn.preprocessing import normalize

from flatscvi._counts import membership
from flatscvi._neighbours import nearest
from flatscvi._settings import Settings
from flatscvi.coupling._coupling import Link
from flatscvi.coupling._evidence import Evidence, Pairs, mixture
from flatscvi.coupling._interval import assembled
from flatscvi.transport import solve_exact

CHUNK_ROWS = 2000


class _Neighbours:
    """The linking clones whose earlier cells are nearest to some points, and in their islands."""

    def __init__(self, pairs: Pairs, rows: np.ndarray, island: np.ndarray, n: int, is_own: bool) -> None:
        station = pairs.earlier
        self._found = nearest(station.x[station.rows[pairs.sources]], n, station.x[rows])[1]
        self._clone, self._n_clones = pairs.source_clone[self._found], pairs.n_clones
        self._counts = _islands(pairs)[self._found] == island[:, None]
        if is_own:  # the points are the clones' own cells, in order
            self._counts &= self._clone != np.arange(len(rows))[:, None]
        self._counts = self._counts / np.bincount(pairs.source_clone)[self._clone]

    def within(self, n: int) -> sparse.csr_array:
        """Return points × clones: the share of each clone's earlier cells that are among a point's nearest ``n``."""
        counts, clone = self._counts[:, :n], self._clone[:, :n]
        entries = (counts.ravel(), clone.ravel(), counts.shape[1] * np.arange(len(counts) + 1))
        return sparse.csr_array(entries, (len(counts), self._n_clones), dtype=np.float32)


def _islands(pairs: Pairs) -> np.ndarray:
    return pairs.earlier.landmarks.island[pairs.places]


@dataclass(frozen=True)
class _Lead:
    """Where the clones lead one interval's earlier landmarks."""

    trust: np.ndarray  # the share of each landmark's descendants that follow them
    forward: sparse.csr_array  # with rows that sum to 1, or to 0
    origin: np.ndarray  # the mean place of the cells whose clones each landmark follows


def _fit_lead(pairs: Pairs, transport: sparse.csr_array, settings: Settings) -> _Lead | None:
    """Explain each clone by optimal transport, by where its neighbours' clones went, or as a collision."""
    earlier, later, sizes = pairs.earlier, pairs.later, settings.neighbourhoods
    dense = pairs.destinations(pairs.weight).toarray()
    first = np.unique(pairs.source_clone, return_index=True)[1]

    def neighbours(n_clones: int, n: int) -> _Neighbours:
        own = first[:n_clones]
        return _Neighbours(pairs, earlier.rows[pairs.sources[own]], _islands(pairs)[own], n + 1, is_own=True)

    def explain(mass: np.ndarray, m: int) -> tuple[float, np.ndarray]:
        own = pairs.clone < len(mass)
        return mixture(np.column_stack([pairs.ratios(later.spread(mass, m)), known[own]]), pairs.weight[own])

    # Barcoded cells may not be a fair sample, so a collision may also be with any other clone of the group.
    group = np.unique(earlier.landmarks.group[pairs.places[first]], return_inverse=True)[1]
    others = np.maximum((membership(group, dtype=np.float32) @ dense)[group] - dense, 0)
    known = np.column_stack([pairs.under(transport), *(pairs.ratios(later.spread(others, m)) for m in sizes[::2])])

    some = neighbours(settings.tuning_clones, max(sizes))
    masses = {n: some.within(n + 1) @ dense for n in sizes}
    n, m = max(product(sizes, repeat=2), key=lambda size: explain(masses[size[0]], size[1])[0])
    score, shares = explain(neighbours(pairs.n_clones, n).within(n + 1) @ dense, m)
    if score - mixture(known, pairs.weight)[0] < settings.least_evidence:
        return None

    landmarks = earlier.landmarks
    near = _Neighbours(pairs, landmarks.rows, landmarks.island, n, is_own=False).within(n)
    by_clone = membership(pairs.clone) @ (pairs.weight[:, None] * shares[:, :2])
    led, transported = (near @ by_clone).T
    trust = led / np.maximum(
        np.maximum(transported + led, settings.least_explained * near.sum(axis=1)),
        settings.least_clones * settings.least_explained,
    )
    dense, blocks = pairs.destinations(pairs.weight * shares[:, 0]).toarray(), []
    for start in range(0, len(landmarks), CHUNK_ROWS):
        block = normalize(later.spread(near[start : start + CHUNK_ROWS] @ dense, m), "l1")
        blocks.append(sparse.csr_array(block * (block > settings.negligible * later.share)))
    forward = sparse.csr_array(normalize(sparse.vstack(blocks).astype(float), "l1"))
    centres = normalize(membership(pairs.source_clone), "l1") @ earlier.x[earlier.rows[pairs.sources]]
    return _Lead(trust * (forward.sum(axis=1) > 0), forward, normalize(near * by_clone[:, 0], "l1") @ centres)


class ClonalCoupling:
    """A :class:`Coupling` in which a cell goes as optimal transport says, or as the clones near it went.

    Each is weighed by how many of those clones it explains, when that clone is left out. So barcodes that agree with
    transport, or that agree with nothing, change nothing.
    """

    def __init__(self, evidence: Evidence, diffusion: float) -> None:
        self._base, self._settings, self._x = evidence.coupling, evidence.kin.settings, evidence.kin.experiment.x
        self._variances = [evidence.variance(k, diffusion) for k in range(len(evidence.kin.course.segments))]
        self.leads: dict[int, _Lead] = {}
        self.landmarks = list(self._base.landmarks)
        for pairs in evidence.trace(lambda k: self.link(k, self._variances[k]).backward):
            link = self._base.link(k := pairs.k, self._variances[k])
            if (lead := _fit_lead(pairs, link.forward, self._settings)) is not None:
                self.leads[k], later = lead, self.landmarks[k + 1]
                is_found = later.carried * (link.backward @ lead.trust)  # its clones show that it was not lost
                self.landmarks[k + 1] = replace(later, weight=later.weight * (1 + 1e-6 - is_found))

    @cached_property
    def log_growth(self) -> list[np.ndarray]:
        """For each interval, the log growth of its earlier landmarks."""
        growth = list(self._base.log_growth)
        for k, lead in self.leads.items():
            weight = self.landmarks[k].weight
            own = np.log(
                np.maximum(
                    self._link(k, self._variances[k], fills_cells=True).forward.sum(axis=1), self._settings.least_prior
                )
            )
            own += logsumexp(growth[k], b=weight) - logsumexp(own, b=weight)
            growth[k] = growth[k] + lead.trust * (own - growth[k])
        return growth

    def link(self, k: int, variance: float | None = None) -> Link:
        """Return interval ``k``'s plan: exact, or with noise that adds ``variance`` to each latent axis."""
        return self._link(k, variance, fills_cells=variance is None)

    def _link(self, k: int, variance: float | None, fills_cells: bool) -> Link:
        link = self._base.link(k, variance)
        if (lead := self.leads.get(k)) is None:
            return link
        (earlier, later), trace = self._base.landmarks[k : k + 2], self._settings.trace
        totals = [pd.Series(end.weight).groupby(end.group).sum() for end in (earlier, later)]
        per_cell = (totals[0] / totals[1]).reindex(later.group).fillna(totals[0].sum() / totals[1].sum())
        needed, is_new = later.weight * per_cell.to_numpy(), link.backward.sum(axis=1) == 0
        led = lead.forward * (lead.trust * earlier.weight * link.forward.sum(axis=1))[:, None]
        supplied = np.bincount(later.island, led.sum(axis=0)) / np.bincount(later.island, needed)
        led = sparse.csr_array(led * ~(is_new & (supplied[later.island] < self._settings.least_growth)))
        led = led if variance is not None else self._sharpened(k, led)

        kept = 1 - lead.trust * np.where(link.forward @ later.carried > 0, 1, 1 - trace**2)
        backward = link.backward * kept * needed[:, None] + led.T
        # The later cells were counted, so their ancestors grow to fill them: every one, for the flow's populations. For
        # fates it is only every island, or the noise of a cell's few clones would outweigh what they show.
        part = np.arange(len(later)) if fills_cells else later.island
        filled = np.bincount(part, needed)[part] / np.bincount(part, backward.sum(axis=1) + 1e-12 * needed)[part]
        filled[later.carried] = 1
        forward = (link.forward * kept[:, None] + led / earlier.weight[:, None]) * filled
        return Link(sparse.csr_array(forward), sparse.csr_array(normalize(backward, "l1")))

    def _sharpened(self, k: int, plan: sparse.csr_array) -> sparse.csr_array:
        """Match the same masses exactly, once each cell has moved as its neighbours' clones did on average."""
        (earlier, later), lead = (self._x[end.rows] for end in self.landmarks[k : k + 2]), self.leads[k]
        moved, entries = earlier - lead.origin + lead.forward @ later, []
        plan.eliminate_zeros()
        before, after = np.split(
            connected_components(sparse.block_array([[None, plan], [plan.T, None]]))[1], [len(moved)]
        )
        for name in np.intersect1d(before, after):
            i, j = np.flatnonzero(before == name), np.flatnonzero(after == name)
            own = plan[i][:, j].toarray()
            cost = np.where(own > 0, cdist(moved[i], later[j], "sqeuclidean"), np.inf)
            block = solve_exact(cost, own.sum(axis=1), own.sum(axis=0)).plan
            entries.append((block.data * own.sum(), i[block.row], j[block.col]))
        return assembled(entries, plan.shape) if entries else plan
