"""Each speed comparison, side by side, with ratios and peak memory. Arguments, if any, are the comparisons to run.

Run it on an idle machine. Fates need ``MOSCOT_PYTHON``, the interpreter of an environment that has moscot.
"""

import json
import os
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import scvi
import torch
from common import load, measured, quiet, split
from embryoid_body import load as load_embryoid_body
from known_truth import as_cells, fit_flow, fit_vae
from lightning.pytorch import Callback
from peers import torchcfm_training, use_autodiff_penalty
from stock import fit_stock, stock

from flatscvi import FlatSCVI, datasets, metrics


def timed(function, *args, **kwargs) -> tuple[float, object]:
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def report(work: str, ours: float, peer: float, note: str = "") -> None:
    print(f"{work}: {ours:.2f} s against {peer:.2f} s, {peer / ours:.1f}× faster. {note}", flush=True)


class EpochTimer(Callback):
    """Times the second epoch, which carries no start-up cost."""

    def on_train_epoch_start(self, trainer, module):
        self.start = time.perf_counter()

    def on_train_end(self, trainer, module):
        self.seconds = time.perf_counter() - self.start


def epoch(adata, cls, n_hidden: int, prepare=None) -> float:
    cls.setup_anndata(adata)
    model, timer = cls(adata, n_hidden=n_hidden, gene_likelihood="nb"), EpochTimer()
    if prepare:
        prepare(model.module)
    model.train(max_epochs=2, train_size=1.0, batch_size=128, enable_progress_bar=False, callbacks=[timer])
    return timer.seconds


def epochs() -> None:
    adata = load("lung")[:16_000].copy()
    for work, n_hidden, peer in (
        ("Epoch, beside stock scVI", 128, (scvi.model.SCVI, 128)),
        ("Epoch at 256 hidden units, beside autodiff at every cell", 256, (FlatSCVI, 256, use_autodiff_penalty)),
    ):
        rounds = [(epoch(adata, FlatSCVI, n_hidden), epoch(adata, *peer)) for _ in range(3 if n_hidden == 128 else 1)]
        report(work, *np.median(rounds, axis=0))


def training() -> None:
    simulated = split(datasets.simulate(6250, 2000))
    for name, (train, test), peer in (
        ("lung", split(load("lung")), stock("lung")),
        ("5,000 simulated cells", simulated, None),
    ):
        seconds, vae = timed(fit_vae, train)
        elbo, peer = float(vae.get_elbo(test)), peer or fit_stock(train, test)
        report(f"Default training on {name}", seconds, peer["seconds"], f"ELBO {elbo:.1f} against {peer['elbo']:.1f}.")


def many_times(n_cells: int, n_times: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the simulation's true states, mixed into 10 dimensions, with their times and clusters."""
    adata, rng = datasets.simulate(n_cells, 10, np.arange(n_times)), np.random.default_rng(0)
    z = (adata.obsm["true_state"] * [6, 2, 0.5, 0.5, 0.5]) @ np.linalg.qr(rng.normal(size=(10, 5)))[0].T
    z = z + 0.2 * rng.normal(size=z.shape)
    return (z - z.mean(axis=0)) / z.std(), adata.obs["day"].to_numpy(), adata.obs["cell_type"].to_numpy(str)


def flows(every: int = 25, limit: float = 8.0) -> None:
    """Time torchcfm until it first comes within 1% of our held-out W1, or has taken ``limit`` times as long."""
    for (z, t), held in ((load_embryoid_body(), [2]), (many_times(39_000, 39)[:2], [8, 19, 30])):
        kept = ~np.isin(t, held)

        def score(push, z=z, t=t, held=held):
            return np.mean([metrics.wasserstein(push(z[t == h - 1], h - 1, h), z[t == h], 1, 1000) for h in held])

        for unbalanced in (True, False):
            ours, flow = timed(fit_flow, as_cells(z[kept], t[kept]), model={"unbalanced": unbalanced})
            np.random.seed(torch.manual_seed(0).initial_seed())
            target, loop, peer, best = score(flow.transport), torchcfm_training(z[kept], t[kept]), 0.0, np.inf
            while best > 1.01 * target and peer < limit * ours:
                seconds, push = timed(next, islice(loop, every - 1, None))
                peer, best = peer + seconds, min(best, score(push))
            note = f"W1 {target:.3f} against {best:.3f}{', which was cut off' * bool(best > 1.01 * target)}."
            report(f"{'Default' if unbalanced else 'Balanced'} flow at {len(set(t))} time points", ours, peer, note)


def fates() -> None:
    z, t, clusters = many_times(100_000, 10)
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "cells.npz"), z=z, time=t, cluster=clusters)
        for name, python in (("flatscvi", sys.executable), ("moscot", os.environ["MOSCOT_PYTHON"])):
            _, memory, output = measured(python, Path(__file__).with_name("fates_worker.py"), name, path)
            found[name] = json.loads(output.splitlines()[-1]) | {"GB": round(memory, 2)}
    report("Fates of 100,000 cells", found["flatscvi"].pop("seconds"), found["moscot"].pop("seconds"), str(found))


if __name__ == "__main__":
    quiet()
    for name in sys.argv[1:] or ["epochs", "training", "flows", "fates"]:
        globals()[name]()
