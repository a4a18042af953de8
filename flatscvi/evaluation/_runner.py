"""Scoring one method on one fold."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flatscvi.evaluation._baselines import BASELINES
from flatscvi.evaluation._folds import Fold
from flatscvi.evaluation._methods import Trainer
from flatscvi.evaluation._scorer import Scorer

NOISE_FLOOR = "noise_floor"


class Job(NamedTuple):
    """A method, with its settings if it needs a model, on one fold."""

    time: float
    seed: int
    name: str
    settings: dict | None


class Runner:
    """Runs jobs, keeping the fold, scorers and representations while consecutive jobs share them."""

    def __init__(self, fold_at: Callable[[float], Fold]) -> None:
        self._fold_at = fold_at
        self._current: tuple = (None, None)
        self._trained: dict = {}

    def run(self, time: float, seed: int, name: str, settings: dict | None) -> list[list]:
        """Return the rows of one method's scores."""
        if time != self._current[0]:
            self._fold = self._fold_at(time)
        fold = self._fold
        if (time, seed) != self._current:
            self._trainer = Trainer(fold, seed, trained={} if fold.strict else self._trained)
            self._scorers = [Scorer(fold, target, seed) for target in fold.targets]
        self._current = (time, seed)

        predictions = {} if settings is None else self._trainer.predict(settings)
        rows = []
        for scorer in self._scorers:
            target = scorer.target
            if settings is not None:
                prediction = predictions[target.name]
                scores = {name: scorer.score(prediction)}
                if not fold.strict and (z := prediction.embedding) is not None:  # the paper's baseline, in this space
                    scores[f"previous in {name}"] = scorer.score_latent(z[target.earlier], z)
            elif name == NOISE_FLOOR:
                scores = {name: scorer.noise_floor()}
            elif target.is_last and name != "previous":  # the others need a later time point
                continue
            else:
                scores = {name: scorer.score(BASELINES[name](target, np.random.default_rng(seed)))}
            rows += [
                [time, target.name, m, seed, *key, value] for m, found in scores.items() for key, value in found.items()
            ]
        return rows
