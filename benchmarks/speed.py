"""Each speed comparison, side by side, with ratios and peak memory. Arguments, if any, are the comparisons to run.

Run it on an idle machine. It uses a GPU if there is one. Every contestant has a process of its own, and imports are
not timed. Fates need ``MOSCOT_PYTHON``, the interpreter of an environment that has moscot.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import cached, measured

HERE = Path(__file__).parent
PATIENCE = 10  # a peer is stopped when it has taken this many times as long as flatscvi


def worker(*call, python=sys.executable, script="speed_workers.py", timeout=np.inf) -> dict:
    _, memory, output = measured(python, HERE / script, json.dumps(call), timeout=timeout)
    found = {"seconds": timeout, "stopped": True} if output is None else json.loads(output.splitlines()[-1])
    return found | {"GB": memory}


def report(work: str, ours: dict, peer: dict) -> None:
    over = "over " if peer.get("stopped") else ""
    print(f"{work}: {over}{peer['seconds'] / ours['seconds']:.1f}× faster")
    for name, figures in (("flatscvi", ours), ("peer", peer)):
        print(f"    {name}:", ", ".join(f"{key} {value:.5g}" for key, value in figures.items()), flush=True)


def interleaved(ours: tuple, peer: tuple, n_rounds: int) -> list[dict]:
    rounds = [(worker(*ours), worker(*peer)) for _ in range(n_rounds)]
    return [sorted(side, key=lambda found: found["seconds"])[n_rounds // 2] for side in zip(*rounds, strict=True)]


def epochs() -> None:
    report("An epoch, beside stock scVI", *interleaved(("epoch", "flat", 128), ("epoch", "stock", 128), 3))
    report("An epoch, beside autodiff", *interleaved(("epoch", "flat", 256), ("epoch", "autodiff", 256), 1))


def simulation() -> None:
    ours, peer = (worker("train", kind, "simulation") for kind in ("flat", "stock"))
    report("Default training, simulation", ours, peer)


def lung() -> None:
    peer = cached("stock_lung_None", lambda: worker("train", "stock", "lung"))  # shared with stock.py: 20 minutes
    report("Default training, lung", worker("train", "flat", "lung"), peer)


def flows() -> None:
    for n_times in (5, 39):
        ours = worker("flow", n_times)
        peer = worker("torchcfm", n_times, ours, PATIENCE)
        report(f"The flow at {n_times} time points, both stopping at one W1", worker("flow", n_times, ours["W1"]), peer)
        report("The same, with our whole default schedule", ours, peer)


def fates() -> None:
    from known_truth import many_times

    with tempfile.TemporaryDirectory() as folder:
        z, time, cluster = many_times(100_000, 10)
        np.savez(path := str(Path(folder, "cells.npz")), z=z, time=time, cluster=cluster)
        ours = worker("flatscvi", path, None, script="fates_worker.py")
        for epsilon in (0.05, 0.001):  # one that converges quickly, and moscot's default
            options = {"python": os.environ["MOSCOT_PYTHON"], "timeout": 2 * PATIENCE * ours["seconds"]}
            peer = worker("moscot", path, epsilon, script="fates_worker.py", **options)
            report(f"Fates of 100,000 cells, beside moscot at ε = {epsilon}", ours, peer)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["epochs", "simulation", "lung", "flows", "fates"]:
        globals()[name]()
