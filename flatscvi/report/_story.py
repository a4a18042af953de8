"""The findings in words and numbers: what becomes what, and how far that can be trusted."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from flatscvi import tl
from flatscvi.experiment import clusters
from flatscvi.report._findings import Findings

N_RESAMPLES = 5
LEAST_SHARE = 0.05  # that is worth naming
FEW_CELLS = 20
N_GENES = 6


class Start(NamedTuple):
    """A cluster of the first time point."""

    name: Any
    n_cells: int
    fates: list[tuple[Any, float, float, float]]  # each with its share, and the least and most under resampling


class End(NamedTuple):
    """A fate."""

    name: Any
    n_cells: int
    origins: pd.Series  # shares of its ancestors at the first time point, by cluster, and of those with none
    drivers: list[tuple[str, int, list]]  # each modality, its number of significant drivers, and the best


class Story:
    """The reference arm, from its first time point to the end time."""

    def __init__(self, findings: Findings) -> None:
        assert findings.question is not None
        self._findings, self._key, flow = findings, findings.question.cluster_key, findings.flow
        self._course = course = flow.experiment.course(findings.reference)
        self._labels, end = clusters(flow.experiment, flow.adata, self._key), course.end(findings.question.end_time)
        self.first, self.last = course.times[[0, end]]
        self._options = {"condition": findings.reference, "diffusion": findings.question.diffusion}
        self.starts, self.ends = self._starts(), self._ends(course.populations[end])
        self.lost, self.new = (
            self._unmatched("to", "from", "earlier_share"),
            self._unmatched("from", "to", "later_share"),
        )

    def _starts(self) -> list[Start]:
        findings, sizes = self._findings, pd.Series(self._labels[self._course.populations[0]]).value_counts()
        options = self._options | {"fates": findings.asked["fates"], "n_resamples": N_RESAMPLES}
        shares, _, low, high = tl.transition_table(findings.flow, self._key, self.first, self.last, **options)
        found = []
        for name, n_cells in sizes[sizes > 0].items():
            own = shares.loc[name].sort_values(ascending=False)
            fates = [(f, share, low.loc[name, f], high.loc[name, f]) for f, share in own[own >= LEAST_SHARE].items()]
            found.append(Start(name, n_cells, fates))
        return found

    def _ends(self, final: np.ndarray) -> list[End]:
        """Return the fates. Those that arise during the course come first, since they are what cells become."""
        findings, found, passed = self._findings, [], self._findings.significant
        assert findings.fates is not None
        starting = np.asarray(self._labels[self._course.populations[0]], dtype=object)
        for fate, chances in findings.fates.iloc[final].items():
            if not len(cells := final[chances.to_numpy() > 0.999]):
                continue
            weights = tl.ancestors(findings.flow, cells, self.first, **self._options)
            origins = pd.concat(
                [weights.groupby(starting, sort=False).sum(), pd.Series({"none sampled": weights.attrs["new"]})]
            )
            own = passed[passed["fate"] == fate]
            parts = own.groupby("modality", sort=False) if "modality" in own else [("", own)] * bool(len(own))
            drivers = [(name, len(rows), rows["gene"][:N_GENES].tolist()) for name, rows in parts]
            found.append(End(fate, len(cells), origins[origins >= LEAST_SHARE].sort_values(ascending=False), drivers))
        return sorted(
            found, key=lambda end: (end.n_cells < FEW_CELLS, end.origins.get(end.name, 0) > 0.5, -end.n_cells)
        )

    def _unmatched(self, side: str, own: str, share: str) -> list[tuple[Any, float, int]]:
        """Return the clusters of which most cells have no sampled relatives on one side, with when and how many."""
        found, times = [], self._findings.flow.experiment.cells.time[self._course.rows]
        for (start, end), table in (self._findings.flows or {}).items():
            time, word = (start, "lost") if side == "to" else (end, "new")
            is_absent = ~table[side].isin(self._labels.categories) & table[side].astype(str).str.contains(word)
            absent = table[is_absent].groupby(own, sort=False)[share].sum()
            most = absent[absent > table.groupby(own, sort=False)[share].sum().loc[absent.index] / 2]
            found += [
                (name, time, round(part * (times == time).sum())) for name, part in most.items() if end <= self.last
            ]
        return found
