"""The fates that a user asks about."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from flatscvi._checks import as_list, fits_in_memory, one_of, some
from flatscvi.lineage import Flow, Lineage, shares
from flatscvi.tl._models import clusters, selected

LOST, NEW, MISSED, OTHER = "lost", "new", "missed", "other"


def beside(labels: Iterable[Any], word: str) -> str:
    """Return one of our words, changed if the user's own labels hold it."""
    taken = set(labels)
    while word in taken:
        word = f"({word})"
    return word


@dataclass(frozen=True)
class Fates:
    """Sets of cells in which a lineage can end. Every cell of the end time is in one."""

    asked: list
    columns: pd.Index  # those asked for, then any other cells of the end time, then the lost
    codes: np.ndarray  # each cell's place in `columns`, or −1
    end_time: float | None  # None stands for each arm's last

    @classmethod
    def read(cls, flow: Flow, cluster_key: str | None, fates: Any, end_time: Any, reference: Any = None) -> Self:
        """Read the arguments of ``fate_probabilities``. All cells at a ``reference`` arm's end count as final."""
        experiment, times = flow.experiment, flow.experiment.cells.time
        end_time = None if end_time is None else experiment.axis.resolve(end_time)
        is_final = np.zeros(len(times), bool)
        for course in experiment.reaching(end_time):
            is_final[course.populations[course.end(end_time)]] = True
        if reference is not None:
            course = experiment.course(reference)
            is_final |= times == course.times[course.end(end_time)]
        labels = None if cluster_key is None else clusters(flow, cluster_key)

        if fates is None:
            if labels is None:
                raise ValueError("Give a `cluster_key`, or `fates` that map names to cells.")
            final = labels[is_final].remove_unused_categories().categories
            asked, codes = list(final), np.where(is_final, final.get_indexer(labels), -1)
        else:
            fates = fates if isinstance(fates, Mapping) else {name: [name] for name in as_list(fates)}
            asked, codes = list(fates), np.full(len(times), -1)
            in_time = times <= (np.inf if end_time is None else end_time)
            for number, (name, chosen) in enumerate(fates.items()):
                rows = _cells_of(chosen, labels, is_final, np.where(in_time, times, -np.inf), flow)
                if not in_time[rows].any():
                    raise ValueError(f"Fate {name!r} has no cells at or before `end_time`.")
                if (taken := codes[rows].max()) >= 0:
                    raise ValueError(f"Fates {asked[taken]!r} and {name!r} share cells. A cell can have only one.")
                codes[rows] = number
        rest = is_final & (codes < 0)
        codes[rest] = len(asked)
        names = [*asked, *[beside(asked, OTHER)] * int(rest.any()), beside(asked, LOST)]
        fits_in_memory((len(times), len(names)), 32, "Use coarser clusters.")
        return cls(asked, pd.Index(names, name=cluster_key, tupleize_cols=False), codes, end_time)

    @classmethod
    def read_one(
        cls, flow: Flow, cluster_key: str | None, fate: Any, fates: Any, end_time: Any, reference: Any = None
    ) -> tuple[Self, int]:
        """Return the fates, and the place among them of ``fate``: a name, or else clusters or cells."""
        if fate is None:
            raise ValueError("Give `fate` too for one lineage, or none of `cluster_key` and `fates` for all cells.")
        if pd.api.types.is_list_like(fate):
            return cls.read(flow, cluster_key, {"fate": fate}, end_time, reference), 0
        found = cls.read(flow, cluster_key, fates, end_time, reference)
        one_of("fate", fate, list(found.columns), "A fate is a cluster of the end time, or one of `fates`.")
        return found, found.columns.get_loc(fate)

    def offspring(self, lineage: Lineage) -> dict[int, np.ndarray]:
        """Return, for each time point up to the end, its cells × columns: their descendants, by fate."""
        return lineage.offspring(self.codes, len(self.columns) - 1, lineage.course.end(self.end_time))

    def outcomes(self, lineage: Lineage) -> dict[int, np.ndarray]:
        """Return the same for the chain's states, among which :meth:`Lineage.near` places any point."""
        return lineage.outcomes(self.codes, len(self.columns) - 1, lineage.course.end(self.end_time))

    def probabilities(self, lineages: Iterable[Lineage]) -> np.ndarray:
        """Return all cells × columns. A cell in several arms gets their mean, and one in none gets zeros."""
        total = np.zeros((len(self.codes), len(self.columns)))
        for lineage in lineages:
            for k, found in self.offspring(lineage).items():
                total[lineage.course.populations[k]] += shares(found)
        return shares(total)


def _cells_of(
    chosen: Any, labels: pd.Categorical | None, is_final: np.ndarray, times: np.ndarray, flow: Flow
) -> np.ndarray:
    """Return the cells of one fate. A cluster stands for its final cells or, if it has none, for its latest."""
    values, known = as_list(chosen), [] if labels is None else list(labels.unique())
    is_mask, names = np.asarray(values).dtype == bool and len(values) > 2, flow.experiment.cells.index
    if is_mask or labels is None or not values or not set(values) <= set(known):
        if unknown := [v for v in values if isinstance(v, str) and v not in known and v not in names]:
            raise ValueError(f"`fates` holds {some(unknown)}: neither cells nor clusters, which are {some(known, 30)}.")
        return selected(flow, chosen)
    rows = []
    for cluster in values:
        own = np.asarray(labels == cluster)
        rows.append(np.flatnonzero(own & (is_final if (own & is_final).any() else times == times[own].max())))
    return np.concatenate(rows)


def without_unused(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the last column, that of the lost or the new, if no cell is in it."""
    return table if table.iloc[:, -1].any() else table.iloc[:, :-1]
