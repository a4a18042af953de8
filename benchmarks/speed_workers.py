"""The contestants of ``speed.py``. The argument is a call as a JSON list, and the last line printed is its result."""

import json
import sys
import time
from itertools import islice

import anndata as ad
import numpy as np
import scvi
import torch
from common import load, quiet, split, standard_folds
from embryoid_body import load as load_embryoid_body
from fitting import as_cells, fit_flow, fit_vae
from lightning.pytorch import Callback
from peers import torchcfm_training, use_autodiff_penalty
from truths import many_times

from flatscvi import FlatSCVI, datasets, metrics, tl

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


def epoch(kind: str, n_hidden: int, options: dict | None = None) -> dict:
    model, timer = new_model(kind, load("lung")[:16_000].copy(), n_hidden=n_hidden), EpochTimer()
    model.train(
        max_epochs=2 if kind == "autodiff" else 6,
        train_size=1.0,
        batch_size=128,
        enable_progress_bar=False,
        callbacks=[timer],
        **options or {},
    )
    return {"seconds": timer.seconds}


def train(kind: str, data: str, batch_key: str | None = None, options: dict | None = None) -> dict:
    adata, test = split(datasets.simulate(6250, 2000) if data == "simulation" else load(data))
    model, start = new_model(kind, adata, batch_key), now()
    model.train(enable_progress_bar=False, **options or {})
    return {"seconds": now() - start, "elbo": float(model.get_elbo(test)), "epochs": len(model.history["elbo_train"])}


def trainings(kind: str, options: dict, limits: dict | None = None) -> dict:
    """Time default training on both sets, each for at most its ``limits`` in seconds, and then an epoch."""
    found = {}
    for data in ("lung", "simulation"):
        limit = {"max_time": {"seconds": limits[data]}} if limits else {}
        found |= {f"{data}: {name}": value for name, value in train(kind, data, None, options | limit).items()}
    return found | {"an epoch": epoch(kind, 128, options)["seconds"]}


def holdout() -> dict:
    (adata, times), start = standard_folds("lung"), now()
    results = tl.holdout(adata, "time", times, progress=False)
    return {"seconds": now() - start, "energy": tl.summarize_holdout(results).table.loc[("all", "flat"), "mean"]}


def questions() -> dict:
    """Time three calls on the large case of `functions.py`."""
    import cellrank  # noqa: F401 (imports are not timed)

    adata, found = datasets.simulate(200_000, 500, np.arange(39), arms={"control": 0, "treated": 0.5}), {}
    vae, flow = fit_vae(adata, max_epochs=1), fit_flow(adata, "day", condition_key="condition")
    for name, call in {
        "get_geometry": vae.get_geometry,
        "gene_velocity": lambda: tl.gene_velocity(flow, vae),
        "cellrank_kernel": lambda: tl.cellrank_kernel(flow, condition="control"),
    }.items():
        start = now()
        call()
        found[name] = now() - start
    return found


def backed(path: str) -> dict:
    adata, start = ad.read_h5ad(path, backed="r"), now()
    fit_vae(adata)
    trained, flow = now(), fit_flow(adata, "day")
    flow.get_velocity()
    tl.fate_probabilities(flow, "cell_type")
    return {"seconds": now() - start, "of which the VAE": trained - start}


def whole(path: str) -> dict:
    """Go from lung's counts to fates and drivers, and leave the cells at ``path`` for the peers' later steps."""
    adata, start = load("lung"), now()
    vae, flow = fit_vae(adata, time_key="time"), fit_flow(adata)
    tl.fate_probabilities(flow, "cell_type")
    tl.driver_genes(flow, vae, "cell_type")
    seconds = now() - start
    ad.AnnData(adata.X, adata.obs, adata.var, obsm=dict(adata.obsm)).write_h5ad(path)
    return {"seconds": seconds}


def stock_until(seconds: float) -> dict:
    """Train scVI with its defaults for at most this long."""
    scvi.model.SCVI.setup_anndata(adata := load("lung"))
    model, start = scvi.model.SCVI(adata), now()
    model.train(enable_progress_bar=False, max_time={"seconds": seconds})
    done, wanted = model.trainer.current_epoch, model.trainer.max_epochs
    return {"seconds": now() - start, "scVI's epochs": done, "of": wanted, "stopped": done < wanted}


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
