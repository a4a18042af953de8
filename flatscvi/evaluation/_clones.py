"""Judging fates on clones that the flow never saw."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from flatscvi._counts import membership
from flatscvi._neighbours import nearest
from flatscvi._threads import in_threads
from flatscvi.evaluation._summary import HoldoutSummary, beats
from flatscvi.experiment import NO_CLONE, Course, Experiment
from flatscvi.lineage import shares

MIN_CLONES = 10
NEIGHBOURS = 30
LEAST_GAIN = 1e-3  # in the Brier score, so that two methods that are nearly perfect are level
SCORED_CELLS = 20_000  # of each time point
WITH, WITHOUT = "flow", "without_barcodes"
_WORDS = {
    WITHOUT: "the flow without barcodes",
    "nearest_clones": "copying the fates of the nearest clones",
    "nearest_final": "copying the nearest cells that have a fate",
    "composition": "giving every cell the overall shares of the fates",
}


class TooFewClones(ValueError):
    """The barcodes cannot test the fates that were asked for."""


def _scored_cells(
    experiment: Experiment, course: Course, clones: np.ndarray, fate: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return an arm's barcoded cells that have no fate yet, and the fates' shares in their clones' later cells."""
    seen, found = np.zeros((clones.max() + 1, fate.shape[1])), []
    for rows in reversed(course.populations):
        rows = rows[clones[rows] >= 0]
        open_ = rows[seen[clones[rows]].any(axis=1) & ~fate[rows].any(axis=1)]
        open_ = open_[:: 1 + len(open_) // SCORED_CELLS]
        found.append((open_, shares(seen[clones[open_]])))
        seen += membership(clones[rows], len(seen)) @ fate[rows]
    return tuple(map(np.concatenate, zip(*found, strict=True)))


def _copied(x: np.ndarray, known: np.ndarray, values: np.ndarray, asked: np.ndarray) -> np.ndarray:
    return values[nearest(x[known], NEIGHBOURS, x[asked])[1]].mean(axis=1)


def _baselines(
    experiment: Experiment, course: Course, fate: np.ndarray, rows: np.ndarray, truth: np.ndarray, fold: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the predictions that need no flow. Each keeps within a cell's group, if that has cells with a fate."""
    x, group, ended = experiment.x, experiment.group_codes, course.rows[fate[course.rows].any(axis=1)]
    found = {name: np.zeros_like(truth) for name in ("nearest_clones", "nearest_final", "composition")}
    for code, own in pd.Series(rows).groupby(group[rows]).indices.items():
        final = ended[group[ended] == code] if code in group[ended] else ended
        found["nearest_final"][own] = _copied(x, final, fate[final], rows[own])
        found["composition"][own] = found["nearest_clones"][own] = fate[final].mean(axis=0)
        for now in pd.Series(own).groupby(experiment.cells.time[rows[own]]).agg(list).map(np.array):
            for hidden in (fold[now] == number for number in np.unique(fold[now])):
                if not hidden.all():
                    found["nearest_clones"][now[hidden]] = _copied(
                        x, rows[now[~hidden]], truth[now[~hidden]], rows[now[hidden]]
                    )
    return found


def score_clones(
    experiment: Experiment,
    courses: list[Course],
    clones: np.ndarray,
    fate: np.ndarray,
    predict: Callable[[np.ndarray], list[np.ndarray]],
    *,
    n_folds: int,
    seed: int | None,
    progress: bool,
) -> HoldoutSummary:
    """Hide the clones in ``n_folds`` turns, and score their cells' fates.

    ``fate`` is cells × fates, with a 1 where a cell has one. ``predict(clones)`` gives the same for each of the arms.
    """
    scored = [_scored_cells(experiment, course, clones, fate) for course in courses]
    rows, truth = map(np.concatenate, zip(*scored, strict=True))
    if len(names := np.unique(clones[rows])) < MIN_CLONES:
        raise TooFewClones(
            f"Only {len(names)} clones have both a cell with one of the fates and an earlier one, and a test needs "
            f"{MIN_CLONES}. Try an earlier `end_time`."
        )
    fold_of = np.full(clones.max() + 2, -1)  # clones that can't be scored are never hidden
    fold_of[names] = np.random.default_rng(seed).permutation(len(names)) % n_folds
    fold, by_arm = (
        fold_of[clones],
        [
            _baselines(experiment, c, fate, own[0], own[1], fold_of[clones[own[0]]])
            for c, own in zip(courses, scored, strict=True)
        ],
    )
    found = {name: np.concatenate([arm[name] for arm in by_arm]) for name in by_arm[0]}

    def ask(known: np.ndarray) -> np.ndarray:
        chances = np.concatenate([arm[own] for arm, (own, _) in zip(predict(known), scored, strict=True)])
        return shares(chances + 1e-9 * found["composition"])  # these clones were not lost, whatever the flow says

    found[WITHOUT] = ask(np.full_like(clones, NO_CLONE))
    found[WITH] = np.empty_like(truth)
    numbers = np.unique(fold[rows])
    with threadpool_limits(1, "blas"):
        answers = in_threads(lambda number: ask(np.where(fold == number, NO_CLONE, clones)), numbers, len(numbers))
        for number, answer in zip(tqdm(numbers, "Hiding clones", disable=not progress), answers, strict=True):
            found[WITH][fold[rows] == number] = answer[fold[rows] == number]
    return _summarise(found, truth, pd.DataFrame({"time": experiment.cells.time[rows], "clone": clones[rows]}))


def _summarise(found: dict[str, np.ndarray], truth: np.ndarray, cells: pd.DataFrame) -> HoldoutSummary:
    errors = pd.DataFrame({name: np.square(chances - truth).sum(axis=1) for name, chances in found.items()})
    tables = {}
    for time, own in ({"all": np.arange(len(cells))} | cells.groupby("time").indices).items():
        by_clone = errors.iloc[own].groupby(cells["clone"].to_numpy()[own]).mean()
        observed, brier = truth[own] - truth[own].mean(axis=0), by_clone.mean()
        centred = {name: chances[own] - chances[own].mean(axis=0) for name, chances in found.items()}
        sizes = {name: np.linalg.norm(c) * np.linalg.norm(observed) for name, c in centred.items()}
        correlation = {
            name: np.vdot(c, observed) / sizes[name] if sizes[name] > 1e-6 else np.nan for name, c in centred.items()
        }
        columns = {"brier": brier, "se": by_clone.sem(), "vs_composition": brier / brier["composition"]}
        tables[time] = pd.DataFrame(columns | {"correlation": correlation, "n_clones": len(by_clone)}).sort_values(
            "brier"
        )
    table = pd.concat(tables, names=["time", "method"])
    return HoldoutSummary(table, _verdict(errors.groupby(cells["clone"]).mean()))


def _verdict(by_clone: pd.DataFrame) -> str:
    ratio, said = by_clone[WITH].mean() / by_clone.mean(), []
    for name, words in _WORDS.items():
        if beats(by_clone, WITH, name, LEAST_GAIN):
            said.append(f"better than {words} ({ratio[name]:.2f} of its error)")
        else:
            said.append(
                f"worse than {words} ({ratio[name]:.2f} times its error)"
                if beats(by_clone, name, WITH, LEAST_GAIN)
                else f"level with {words}"
            )
    return f"On {len(by_clone):,} hidden clones, the flow's fates are {'; '.join(said[:-1])}; and {said[-1]}."
