"""Each speed comparison, side by side, with ratios and peak memory. Arguments, if any, are the comparisons to run.

Run it on an idle machine. It uses a GPU if there is one. Every contestant has a process of its own, and imports are
not timed. Fates need ``MOSCOT_PYTHON``, the interpreter of an environment that has moscot, CellRank and psutil.
Release 0.3.0 is taken from the repository's history.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from common import CACHE, measured

HERE = Path(__file__).parent
PATIENCE = 30  # a peer is stopped when it has taken this many times as long as flatscvi
GLUE_PATIENCE = 10
ROUNDS = 3
RELEASE = "262679e"  # 0.3.0


def worker(*call, python=sys.executable, script="speed_workers.py", timeout=np.inf) -> dict:
    _, memory, output = measured(python, HERE / script, json.dumps(call), timeout=timeout)
    found = {"seconds": timeout, "stopped": True} if output is None else json.loads(output.splitlines()[-1])
    return found | {"GB": memory}


def released(*call) -> dict:
    """Run a contestant on release 0.3.0."""
    if not (folder := CACHE / "release").exists():
        archive = subprocess.check_output(["git", "archive", RELEASE, "flatscvi"], cwd=HERE.parent)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])):
        return worker(*call)


def report(work: str, ours: dict, peer: dict) -> None:
    over = "over " if peer.get("stopped") else ""
    print(f"{work}: {over}{peer['seconds'] / ours['seconds']:.1f}× faster")
    for name, figures in (("flatscvi", ours), ("peer", peer)):
        print(f"    {name}:", ", ".join(f"{key} {value:.5g}" for key, value in figures.items()), flush=True)


def medians(rounds: list[tuple]) -> list[dict]:
    return [sorted(side, key=lambda found: found["seconds"])[len(side) // 2] for side in zip(*rounds, strict=True)]


def epochs(peer: str = "stock", n_hidden: int = 128) -> None:
    rounds = [(worker("epoch", "flat", n_hidden), worker("epoch", peer, n_hidden)) for _ in range(ROUNDS)]
    report(f"An epoch at {n_hidden} hidden units, beside {peer}", *medians(rounds))


autodiff = partial(epochs, "autodiff", 256)


def stock() -> None:
    for data in ("simulation", "lung"):  # scVI takes 7 and 20 minutes
        report(f"Default training, {data}", *(worker("train", kind, data) for kind in ("flat", "stock")))


def training() -> None:
    for data in ("simulation", "lung"):
        report(f"Default training, {data}, beside 0.3.0", *(run("train", "flat", data) for run in (worker, released)))


def holdout() -> None:
    report("The held-out test on lung, beside 0.3.0", worker("holdout"), released("holdout"))


def questions() -> None:
    ours, theirs = worker("questions"), released("questions")
    for name in ("get_geometry", "gene_velocity", "cellrank_kernel"):
        report(f"{name} at 200,000 cells, beside 0.3.0", {"seconds": ours[name]}, {"seconds": theirs[name]})


def million() -> None:
    from scale import on_disk

    path = str(on_disk(1_000_000, 2000, 7))
    report("A million cells, beside 0.3.0", worker("backed", path), released("backed", path))


def glue() -> None:
    """Time lung's counts to fates and drivers. scVI is given what is left of the patience after moscot and CellRank."""
    with tempfile.TemporaryDirectory() as folder:
        ours = worker("whole", path := str(Path(folder, "lung.h5ad")))
        limit = GLUE_PATIENCE * ours["seconds"]
        rest = worker(path, python=os.environ["MOSCOT_PYTHON"], script="glue_worker.py", timeout=0.6 * limit)
    first = worker("stock_until", limit - rest["seconds"])
    figures = {"moscot and CellRank": rest["seconds"], "those were stopped": rest.get("stopped", False)}
    report("From counts to fates and drivers", ours, first | figures | {"seconds": first["seconds"] + rest["seconds"]})


def flows() -> None:
    for n_times in (5, 39):
        rounds = []
        for seed in range(ROUNDS):
            ours = worker("flow", n_times, seed)
            peer = worker("torchcfm", n_times, seed, ours, PATIENCE)
            rounds.append((ours, peer, worker("flow", n_times, seed, ours["W1"])))
            print(f"    seed {seed}:", *(f"{found['seconds']:.1f} s" for found in rounds[-1]), flush=True)
        ours, peer, stopping = medians(rounds)
        report(f"The default flow at {n_times} time points", ours, peer)
        report("The same, if we too stop at that W1", stopping, peer)


def fates() -> None:
    from truths import many_times

    with tempfile.TemporaryDirectory() as folder:
        z, time, cluster = many_times(100_000, 10)
        np.savez(path := str(Path(folder, "cells.npz")), z=z, time=time, cluster=cluster)
        ours = worker("flatscvi", path, None, script="fates_worker.py")
        for epsilon in (0.05, 0.001):  # one that converges quickly, and moscot's default
            options = {"python": os.environ["MOSCOT_PYTHON"], "timeout": PATIENCE * ours["seconds"]}
            peer = worker("moscot", path, epsilon, script="fates_worker.py", **options)
            report(f"Fates of 100,000 cells, beside moscot at ε = {epsilon}", ours, peer)


if __name__ == "__main__":
    everything = [epochs, autodiff, stock, training, holdout, questions, million, glue, flows, fates]
    for comparison in [globals()[name] for name in sys.argv[1:]] or everything:
        comparison()
