"""Staggered batches, few cells and shallow cells, as the mean of three seeds."""

import sys

import numpy as np
import pandas as pd
from common import load, quiet
from fitting import fit_flow, fit_vae
from overlaps import development_kept, staggered
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier


def batches(seed: int) -> dict:
    found = {}
    for effect in (0, 0.5):
        for time_key in ("day", None):
            adata = staggered(effect=effect, seed=seed)
            vae = fit_vae(adata, seed=seed, batch_key="batch", time_key=time_key)
            flow = fit_flow(adata, "day", seed=seed, allow_confounded_batches=time_key is None)
            scores = development_kept(adata, vae, flow)
            found |= {f"{name}, effect {effect}, time_key={time_key}": value for name, value in scores.items()}
    return found


def few(seed: int) -> dict:
    lung = load("lung")
    vae = fit_vae(lung[np.random.default_rng(seed).permutation(lung.n_obs)[:800]].copy(), seed=seed)
    return vae.get_flatness_summary(n_pairs=300)[["geodesic_spearman", "condition_number"]].to_dict()


def shallow(seed: int) -> dict:
    """Train on 5,000 lung cells, thin half of 4,000 others tenfold, and try to tell which from their latent points."""
    lung, rng = load("lung"), np.random.default_rng(seed)
    order = rng.permutation(lung.n_obs)
    vae, is_thinned = fit_vae(lung[order[:5000]].copy(), seed=seed), np.arange(4000) % 2 == 1
    counts = rng.binomial(lung.X[order[-4000:]].toarray().astype(int), np.where(is_thinned, 0.1, 1)[:, None])
    z, is_thinned = vae.encode(counts[counts.any(axis=1)]), is_thinned[counts.any(axis=1)]
    judges = {"linear": LogisticRegression(), "30 neighbours": KNeighborsClassifier(30)}
    return {f"AUROC, {k}": cross_val_score(j, z, is_thinned, scoring="roc_auc").mean() for k, j in judges.items()}


if __name__ == "__main__":
    quiet()
    for task in (batches, few, shallow):
        if task.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(pd.DataFrame(map(task, range(3))).agg(["mean", "min"]).T.round(4), flush=True)
