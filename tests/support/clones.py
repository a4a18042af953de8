"""Barcoded populations whose truth is known."""

import numpy as np
import pandas as pd
from fitting import as_cells, fit_flow
from sklearn.metrics import roc_auc_score

from flatscvi import datasets, tl


def barcodes(time, kind, rng, share=0.1, collisions=0.03) -> pd.Categorical:
    """Deal a share of each kind's cells to clones of 2.5 cells on average, at any times. A few barcodes collide."""
    clone = np.full(len(time), -1)
    for name in np.unique(kind):
        own = np.flatnonzero((kind == name) & (rng.random(len(time)) < share))
        clone[rng.permutation(own)] = clone.max() + 1 + np.cumsum(rng.random(len(own)) < 0.4)
    names = np.arange(clone.max() + 1)
    names = np.where(rng.random(len(names)) < collisions, rng.permutation(names), names)
    return pd.Categorical(np.where(clone < 0, np.nan, names[clone]))


def crossing(seed=0, n_cells=1000, apart=6.0, share=0.1):
    """Two lineages that move side by side, and change places between the second and the third of four times."""
    rng, time = np.random.default_rng(seed), np.repeat(np.arange(4.0), n_cells)
    kind = rng.choice(["a", "b"], len(time))
    z = rng.normal(size=(len(time), 10))
    z[:, 0] += 2 * time
    z[:, 1] += apart / 2 * np.where(kind == "a", 1, -1) * np.where(time < 2, 1, -1)
    return as_cells(z, time, lineage=kind, clone=barcodes(time, kind, rng, share))


def brownian(diffusion, seed=0, n_clones=1500, n_dims=5):
    """Clones whose cells wander apart from one founder, at a ``diffusion`` in the flow's unit of at most 2."""
    rng, clone = np.random.default_rng(seed), np.repeat(np.arange(n_clones), 4)
    time = rng.integers(4, size=len(clone)).astype(float)
    rate = diffusion / 3 / (1 - diffusion / 2)  # the mean variance is 1 + 1.5 × rate, over a course of 3
    z = rng.normal(size=(n_clones, n_dims))[clone] + np.sqrt(rate * time)[:, None] * rng.normal(
        size=(len(time), n_dims)
    )
    return as_cells(z, time, clone=clone, lineage=np.where(z[:, 0] > 0, "a", "b"))


def shuffled(adata, seed=0):
    adata = adata.copy()
    adata.obs["clone"] = np.random.default_rng(seed).permutation(adata.obs["clone"].to_numpy())
    return adata


def unbarcoded_auroc(adata, **keys) -> float:
    """Score the fates of the cells that have no barcode, at each time before the last, and return the worst."""
    obs, fates = adata.obs, tl.fate_probabilities(fit_flow(adata, max_epochs=1, **keys), "lineage")
    cells = obs.assign(found=fates["a"])[obs["clone"].isna() & (obs["time"] < obs["time"].max())]
    return min(roc_auc_score(own["lineage"] == "a", own["found"]) for _, own in cells.groupby("time"))


def shuffling_cost(seed=0) -> float:
    """Return the AUROC that the ordinary simulation's undecided cells lose to barcodes that mean nothing."""
    obs = (source := datasets.simulate(3000, 20, barcoded=0.3, seed=seed)).obs
    adata = shuffled(
        as_cells(source.obsm["true_state"], obs["day"].to_numpy(), **obs[["clone", "cell_type"]].to_dict("list"))
    )
    early, scores = (obs["cell_type"] == "progenitor").to_numpy(), []
    for keys in ({}, {"clone_key": "clone"}):
        fates = tl.fate_probabilities(fit_flow(adata, max_epochs=1, **keys), "cell_type")
        scores.append(roc_auc_score(obs["fate"][early] == "A", fates["A"][early]))
    return scores[0] - scores[1]
