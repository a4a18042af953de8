"""Sharing the held-out test's jobs among processes, and keeping those that have finished."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from importlib.metadata import version
from pathlib import Path

import joblib
import pandas as pd
import torch

from flatscvi._checks import memory_limit, whole
from flatscvi._counts import digest
from flatscvi._io import staged
from flatscvi._scvi import quietly
from flatscvi.evaluation._folds import Fold, Study
from flatscvi.evaluation._methods import representation_key
from flatscvi.evaluation._runner import Job, Runner
from flatscvi.training import Hardware

PROCESS_BYTES, CELL_BYTES = 2e9, 1e4  # that a process needs, and for each cell

Numbered = list[tuple[int, Job, Path | None]]  # jobs, each with its place in the table and the file that keeps it
Finished = tuple[int, list[list]]  # a job's place, and its rows


def _files(jobs: list[Job], folder: str | os.PathLike, study: Study) -> list[Path]:
    """Return where each job's rows are kept. They are reused for the same study and release, on any device."""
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
    return [Path(folder, f"{joblib.hash([common, *job])}.json") for job in jobs]


def _in_turn(fold_at: Callable[[float], Fold], jobs: Numbered) -> Iterator[Finished]:
    runner = Runner(fold_at)
    for number, job, path in jobs:
        with quietly():
            rows = runner.run(*job)
        if path is not None:
            with staged(path.parent) as stage:
                (stage / path.name).write_text(json.dumps(rows))
        yield number, rows


def _task(folds: dict[float, Fold], jobs: Numbered) -> list[Finished]:
    return list(_in_turn(folds.__getitem__, jobs))


def _n_processes(study: Study, n_models: int, asked: int | None) -> int:
    """Return one for each core, as far as memory allows. A GPU is used by one."""
    if asked is not None:
        return min(whole("n_jobs", asked), n_models)
    hardware = Hardware.choose(study.train_kwargs.get("accelerator", "auto"), study.train_kwargs.get("devices", "auto"))
    if hardware.accelerator != "cpu" or hardware.is_several:
        return 1
    return min(
        torch.get_num_threads(), n_models, int(memory_limit() / (PROCESS_BYTES + CELL_BYTES * len(study.obs))) - 1
    )


def run_jobs(study: Study, jobs: list[Job], folder: str | os.PathLike | None, n_jobs: int | None) -> Iterator[Finished]:
    """Yield each job as it finishes. A step is too small to fill two cores, so processes are faster than threads."""
    tasks: dict[tuple, Numbered] = defaultdict(list)  # jobs that share a representation stay together
    for number, (job, path) in enumerate(
        zip(jobs, [None] * len(jobs) if folder is None else _files(jobs, folder, study), strict=True)
    ):
        if path is not None and path.exists():
            yield number, json.loads(path.read_text())
        else:
            model = None if job.settings is None else representation_key(job.seed, job.settings)
            tasks[job.time if study.strict or model is None else None, model].append((number, job, path))
    fold_at = lru_cache(1)(partial(Fold, study))
    if (n := _n_processes(study, sum(model is not None for _, model in tasks), n_jobs)) < 2:
        yield from _in_turn(fold_at, sorted(entry for task in tasks.values() for entry in task))
        return
    calls = (
        joblib.delayed(_task)({job.time: fold_at(job.time) for _, job, _ in task}, task) for task in tasks.values()
    )
    with joblib.parallel_config("loky", inner_max_num_threads=max(1, torch.get_num_threads() // n)):
        for finished in joblib.Parallel(n, return_as="generator_unordered", batch_size=1, max_nbytes=None)(calls):
            yield from finished
