"""A fold: the data with one time point left out, and the populations on which it is scored."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from flatscvi import _keys
from flatscvi._checks import as_list
from flatscvi.experiment import Experiment, Modality, as_text, read_modalities
from flatscvi.pp._select import Quota, cut_to_variable, with_counts

MIN_CELLS = 12  # in a population that is scored: coverage looks at 10 neighbours
LAST = "last time point"  # ends the name of a target that has no time point after it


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
    fraction: float  # of the way from the earlier time point to the later; 0 if there is none
    modality: str | None = None
    counts: Any = None  # of all the fold's cells, in that modality

    @property
    def is_last(self) -> bool:
        """Whether it lies beyond the training cells. Its ``later`` cells are then the earlier ones."""
        return self.fraction == 0


@dataclass(frozen=True)
class Study:
    """What all folds share: the data, and how the models are set up and trained."""

    matrix: Any
    obs: pd.DataFrame  # the columns that the models need, with each cell's time as a number
    experiment: Experiment
    modalities: list[Modality]  # none for an AnnData
    quotas: list[Quota]
    strict: bool  # whether the left-out cells are hidden from the choice of genes and the representation too
    extrapolate: bool  # whether an arm's last time point is a target
    vae_keys: dict
    flow_keys: dict
    train_kwargs: dict


class Fold:
    """The counts and annotations with which one time is predicted."""

    def __init__(self, study: Study, time: float) -> None:
        self.study, self.time, self.strict = replace(study, matrix=None), time, study.strict  # it must pickle
        cells = study.experiment.cells
        seen = np.flatnonzero((cells.time != time) | (not self.strict))
        counts, columns = cut_to_variable(study.matrix, study.quotas, seen, seed=0)
        self.counts, self._uns = counts[keep := with_counts(counts, cells.index)], {}
        if study.modalities:
            self._uns = {_keys.MODALITIES: as_text(study.modalities, map(len, columns))}
        self.obs = study.obs[keep].set_axis(np.flatnonzero(keep).astype(str))
        self.training = np.flatnonzero(cells.time[keep] != time)
        self.seen = self.training if self.strict else np.arange(keep.sum())
        self.targets: list[Target] = []
        experiment = study.experiment.subset(keep)
        for name, one in (read_modalities(self._uns.get(_keys.MODALITIES)) or {None: None}).items():  # type: ignore[dict-item]
            own = self.counts if one is None else self.counts[:, one.span]
            found = targets(experiment, time, study.extrapolate, name, np.diff(own.indptr) > 0)
            self.targets += [replace(target, modality=name, counts=own) for target in found]

    def as_anndata(self, rows: np.ndarray) -> AnnData:
        """Return cells as an AnnData that has no trace of the others, not even in its categories."""
        obs = self.obs.iloc[rows].copy()
        for key in obs.select_dtypes("category"):
            obs[key] = obs[key].cat.remove_unused_categories()
        return AnnData(self.counts[rows], obs=obs, uns=dict(self._uns))


def targets(
    experiment: Experiment, time: float, extrapolate: bool, modality: str | None = None, has: Any = True
) -> list[Target]:
    """Return each arm and group that has enough cells at ``time`` and at the time points next to it.

    Only those count that ``has`` marks as having the modality.
    """
    found: list[Target] = []
    courses = [c for c in experiment.courses.values() if time in c.times[1:-1] or (extrapolate and time in c.times[2:])]
    trained = experiment.subset(experiment.cells.time != time).courses if courses else {}
    for course in (course for course in courses if course.condition in trained):
        k = course.knot(time)
        after = k + 1 if k < len(course.segments) else k - 1
        start, end = course.times[[k - 1, after]]
        for group in sorted(experiment.groups, key=str):
            inside = experiment.in_group(group) & has
            of_group = [rows[inside[rows]] for rows in course.populations]
            rows = {"held": of_group[k], "earlier": of_group[k - 1], "later": of_group[after]}
            if min(map(len, rows.values())) >= MIN_CELLS:
                labels = (modality, course.condition, *as_list(group), LAST if after < k else None)
                name = " / ".join(str(label) for label in labels if label is not None) or "all"
                rows["training"] = np.concatenate(of_group[:k] + of_group[k + 1 :])
                fraction = 0 if after < k else (time - start) / (end - start)
                found.append(Target(name, course.condition, group, **rows, start=start, fraction=fraction))
    return found
