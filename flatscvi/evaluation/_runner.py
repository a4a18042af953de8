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

from flatscvi._counts import chunks
from flatscvi._io import staged
from flatscvi.evaluation._baselines import BASELINES
from flatscvi.evaluation._folds import Fold
from flatscvi.evaluation._methods import Trainer
from flatscvi.evaluation._scorer import Scorer
from flatscvi.flow import Cells

NOISE_FLOOR = "noise_floor"

Run = Callable[[float, int, str, dict | None], list[list]]  # (time, seed, method, its settings) → rows of the table


def with_cache(run: Run, folder: str | os.PathLike, matrix: Any, obs: pd.DataFrame, context: Any) -> Run:
    """Keep each job's rows in ``folder``. They are reused for the same data, ``context`` and release of flatscvi."""
    blocks = [joblib.hash((block.data, block.indices, block.indptr)) for _, block in chunks(matrix)]
    common = joblib.hash((blocks, pd.util.hash_pandas_object(obs).to_numpy(), context, version("flatscvi")))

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

    def __init__(
        self, matrix: Any, obs: pd.DataFrame, cells: Cells, n_top_genes: int, strict: bool, keys: tuple
    ) -> None:
        self._data, self._options, self._keys = (matrix, obs, cells), (n_top_genes, strict), keys
        self._current: tuple = (None, None)
        self._trained: dict = {}

    def run(self, time: float, seed: int, name: str, settings: dict | None) -> list[list]:
        """Return the rows of one method's scores."""
        if time != self._current[0]:
            self._fold = Fold(*self._data, time, *self._options)
        fold = self._fold
        if (time, seed) != self._current:
            self._trainer = Trainer(fold, seed, {} if fold.strict else self._trained, *self._keys)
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
            else:
                scores = {name: scorer.score(BASELINES[name](fold, target, np.random.default_rng(seed)))}
            rows += [
                [time, target.name, m, seed, *key, value] for m, found in scores.items() for key, value in found.items()
            ]
        return rows
