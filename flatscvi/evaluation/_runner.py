"""Running the held-out test's jobs, and keeping those that have finished."""

import json
import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd

from flatscvi._counts import digest
from flatscvi._io import staged
from flatscvi.evaluation._baselines import BASELINES
from flatscvi.evaluation._folds import Fold, Study
from flatscvi.evaluation._methods import Trainer
from flatscvi.evaluation._scorer import Scorer

NOISE_FLOOR = "noise_floor"

Run = Callable[[float, int, str, dict | None], list[list]]  # (time, seed, method, its settings) → rows of the table


def with_cache(run: Run, folder: str | os.PathLike, study: Study) -> Run:
    """Keep each job's rows in ``folder``. They are reused for the same study and release of flatscvi, on any device."""
    training = {key: value for key, value in study.train_kwargs.items() if key not in ("accelerator", "devices")}
    options = [
        study.strict,
        study.extrapolate,
        study.modalities,
        study.quotas,
        study.vae_keys,
        study.flow_keys,
        training,
    ]
    common = joblib.hash(
        (digest(study.matrix), pd.util.hash_pandas_object(study.obs).to_numpy(), options, version("flatscvi"))
    )

    def cached(*job: Any) -> list[list]:
        path = Path(folder, f"{joblib.hash([common, *job])}.json")
        if not path.exists():
            rows = run(*job)
            with staged(folder) as stage:
                (stage / path.name).write_text(json.dumps(rows))
        return json.loads(path.read_text())

    return cached


class Runner:
    """Runs jobs, keeping the fold, scorers and representations while consecutive jobs share them."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._current: tuple = (None, None)
        self._trained: dict = {}

    def run(self, time: float, seed: int, name: str, settings: dict | None) -> list[list]:
        """Return the rows of one method's scores."""
        if time != self._current[0]:
            self._fold = Fold(self._study, time)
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
