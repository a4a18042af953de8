"""The contestants of ``speed.py``. The argument is a call as a JSON list, and the last line printed is its result."""

import json
import sys
import time
from itertools import islice

import numpy as np
import scvi
import torch
from common import load, quiet, split
from embryoid_body import load as load_embryoid_body
from fitting import as_cells, fit_flow
from lightning.pytorch import Callback
from peers import torchcfm_training, use_autodiff_penalty
from truths import many_times

from flatscvi import FlatSCVI, datasets, metrics

CHECK_EVERY = 25  # torchcfm's steps between two looks at its W1


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class EpochTimer(Callback):
    """Gives the median time of the epochs after the first, which carries the start-up cost."""

    def on_train_start(self, trainer, module):
        self.marks = []

    def on_train_epoch_start(self, trainer, module):
        self.marks.append(now())

    def on_train_end(self, trainer, module):
        self.seconds = np.median(np.diff([*self.marks[1:], now()]))


def new_model(kind: str, adata, batch_key: str | None = None, **settings):
    scvi.settings.seed, cls = 0, scvi.model.SCVI if kind == "stock" else FlatSCVI
    cls.setup_anndata(adata, batch_key=batch_key)
    model = cls(adata, gene_likelihood="nb", **settings)
    if kind == "autodiff":
        use_autodiff_penalty(model.module)
    return model


def epoch(kind: str, n_hidden: int) -> dict:
    model, timer = new_model(kind, load("lung")[:16_000].copy(), n_hidden=n_hidden), EpochTimer()
    model.train(
        max_epochs=2 if kind == "autodiff" else 6,
        train_size=1.0,
        batch_size=128,
        enable_progress_bar=False,
        callbacks=[timer],
    )
    return {"seconds": timer.seconds}


def train(kind: str, data: str, batch_key: str | None = None) -> dict:
    adata, test = split(datasets.simulate(6250, 2000) if data == "simulation" else load(data))
    model, start = new_model(kind, adata, batch_key), now()
    model.train(enable_progress_bar=False)
    return {"seconds": now() - start, "elbo": float(model.get_elbo(test))}


def flow_task(n_times: int):
    """Return the training cells, their times, and a function that gives a flow's W1 at the left-out times."""
    (z, t), held = load_embryoid_body(), [2]
    if n_times != 5:
        # The simulation alone moves less in a step than sampling noise does, so standing still would score as well as
        # any flow. A cycle of 12 steps moves it about as far as the embryoid body's time points are apart.
        (z, t, _), held = many_times(1000 * n_times, n_times), [8, 19, 30]
        z[:, :2] += 2.5 * np.column_stack([np.sin(np.pi * t / 6), np.cos(np.pi * t / 6)])
    kept = ~np.isin(t, held)

    def score(push) -> float:
        return np.mean([metrics.wasserstein(push(z[t == h - 1], h - 1, h), z[t == h], 1, 1000) for h in held])

    return z[kept], t[kept], score


def flow(n_times: int, seed: int, target: float | None = None) -> dict:
    """Time the default schedule, or the shortest of 1, 2 and 4 epochs that comes within 1% of a ``target`` W1."""
    z, t, score = flow_task(n_times)
    fit_flow(as_cells(z[::20], t[::20]), max_epochs=1)  # the late imports, which torchcfm's first step also hides
    for max_epochs in (1, 2, 4, None) if target else (None,):
        start, model = now(), fit_flow(as_cells(z, t), seed=seed, max_epochs=max_epochs)
        found = {"seconds": now() - start, "W1": score(model.transport), "epochs": len(model.history["train_loss"])}
        if target and found["W1"] <= 1.01 * target:
            break
    return found


def torchcfm(n_times: int, seed: int, ours: dict, patience: float) -> dict:
    """Time the loop until it first comes within 1% of our W1, which it is told."""
    (z, t, score), seconds, best = flow_task(n_times), 0.0, np.inf
    np.random.seed(torch.manual_seed(seed).initial_seed())
    next(loop := torchcfm_training(z, t))
    while (behind := best > 1.01 * ours["W1"]) and seconds < patience * ours["seconds"]:
        start, push = now(), next(islice(loop, CHECK_EVERY - 1, None))
        seconds += now() - start
        best = min(best, score(push))
    return {"seconds": seconds, "W1": best} | ({"stopped": True} if behind else {})


if __name__ == "__main__":
    quiet()
    name, *arguments = json.loads(sys.argv[1])
    found = globals()[name](*arguments)
    print(
        json.dumps(found | ({"GPU GB": torch.cuda.max_memory_allocated() / 1e9} if torch.cuda.is_available() else {}))
    )
