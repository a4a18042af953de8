"""A fold: the data with one time point left out, and the populations on which it is scored."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from flatscvi._checks import as_list
from flatscvi.experiment import Experiment
from flatscvi.pp._genes import cut_to_variable_genes

MIN_CELLS = 12  # in a population that is scored: coverage looks at 10 neighbours


@dataclass(frozen=True)
class Target:
    """One arm and group at the left-out time, with its neighbours. Rows are positions in the fold's cells."""

    name: str
    condition: Any
    group: Any
    held: np.ndarray
    earlier: np.ndarray
    later: np.ndarray
    training: np.ndarray
    start: float
    fraction: float  # of the way from the earlier time point to the later


@dataclass(frozen=True)
class Study:
    """What all folds share: the data, and how the models are set up and trained."""

    matrix: Any
    obs: pd.DataFrame  # the columns that the models need, with each cell's time as a number
    experiment: Experiment
    n_top_genes: int
    strict: bool  # whether the left-out cells are hidden from the choice of genes and the representation too
    vae_keys: dict
    flow_keys: dict
    train_kwargs: dict


class Fold:
    """The counts and annotations with which one time is predicted."""

    def __init__(self, study: Study, time: float) -> None:
        self.study, self.time, self.strict = study, time, study.strict
        cells = study.experiment.cells
        seen = np.flatnonzero((cells.time != time) | (not self.strict))
        self.counts, keep, _ = cut_to_variable_genes(study.matrix, cells.index, seen, study.n_top_genes, seed=0)
        self.obs = study.obs[keep].set_axis(np.flatnonzero(keep).astype(str))
        self.training = np.flatnonzero(cells.time[keep] != time)
        self.seen = self.training if self.strict else np.arange(keep.sum())
        self.targets = targets(study.experiment.subset(keep), time)

    def as_anndata(self, rows: np.ndarray) -> AnnData:
        """Return cells as an AnnData that has no trace of the others, not even in its categories."""
        obs = self.obs.iloc[rows].copy()
        for key in obs.select_dtypes("category"):
            obs[key] = obs[key].cat.remove_unused_categories()
        return AnnData(self.counts[rows], obs=obs)


def targets(experiment: Experiment, time: float) -> list[Target]:
    """Return each arm and group that has enough cells at ``time`` and at the time points on both sides."""
    cells, found = experiment.cells, []
    trained = experiment.subset(cells.time != time)
    for condition, course in experiment.courses.items():
        if time not in course.times[1:-1] or condition not in trained.courses:
            continue
        k = course.knot(time)
        start, end = course.times[k - 1], course.times[k + 1]
        for group in sorted(experiment.groups, key=str):
            inside = experiment.in_group(group)
            of_group = [rows[inside[rows]] for rows in course.populations]
            earlier, held, later = of_group[k - 1 : k + 2]
            if min(len(earlier), len(held), len(later)) >= MIN_CELLS:
                name = " / ".join(str(label) for label in (condition, *as_list(group)) if label is not None) or "all"
                rest = np.concatenate(of_group[:k] + of_group[k + 1 :])
                rows = {"held": held, "earlier": earlier, "later": later, "training": rest}
                found.append(
                    Target(name, condition, group, **rows, start=start, fraction=(time - start) / (end - start))
                )
    return found
