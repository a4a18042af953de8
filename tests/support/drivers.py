"""Whether driver genes are found where there are some, and not where there are none."""

import anndata as ad
import numpy as np
from fitting import fit_flow, fit_vae
from sklearn.cluster import KMeans
from sklearn.metrics import roc_auc_score

from flatscvi import datasets, tl


def shuffled(flow, vae, key, n_runs=50, **options) -> float:
    """Return the share of runs with any discovery, when the last time point's labels are shuffled."""
    obs, found = flow.adata.obs, []
    last = flow.experiment.cells.time == flow.experiment.times[-1]
    for run in range(n_runs):
        labels = obs[key].to_numpy(object, copy=True)
        labels[last] = np.random.default_rng(run).permutation(labels[last])
        obs["shuffled"] = labels
        found.append((tl.driver_genes(flow, vae, "shuffled", **options)["qvalue"] < 0.05).any())
    del obs["shuffled"]
    return float(np.mean(found))


def identical(seed=0, max_epochs=None) -> dict:
    """Discoveries in one unchanging population of independent genes, with labels at random or by clustering it."""
    rng = np.random.default_rng(seed)
    means = rng.lognormal(0, 0.4, (1800, 1)) * rng.lognormal(-0.5, 1.2, 300)
    adata = ad.AnnData(rng.poisson(rng.gamma(5, means / 5)), obs={"time": np.repeat([0, 1, 2], 600)})
    vae = fit_vae(adata, seed=seed, max_epochs=max_epochs)
    adata.obs["random"] = rng.choice(["a", "b"], 1800)
    adata.obs["clustered"] = KMeans(3, random_state=0).fit_predict(adata.obsm["X_flatscvi"])
    flow = fit_flow(adata, seed=seed, max_epochs=1)
    return {key: int((tl.driver_genes(flow, vae, key)["qvalue"] < 0.05).sum()) for key in ("random", "clustered")}


def leaders(seed=0, max_epochs=None) -> dict:
    """The simulation, with genes that lead its decision and stronger ones that only follow it."""
    adata = datasets.simulate(n_followers=20, seed=seed)
    fit_vae(adata, seed=seed, max_epochs=max_epochs, time_key="day")
    flow = fit_flow(adata, "day", seed=seed, max_epochs=1, sample_key="sample")

    def drivers(**options):
        table = tl.driver_genes(flow, None, "cell_type", **options).join(adata.var, on="gene")
        return table[table["driver"] == table["fate"]], table[table["driver"] != table["fate"]]

    (true, _), (early, rest) = drivers(), drivers(uncommitted=True)
    return {
        "true drivers found": (true["qvalue"] < 0.05).mean(),
        "leaders over followers, all cells": roc_auc_score(true["role"] == "leader", true["correlation"]),
        "leaders over followers, uncommitted": roc_auc_score(early["role"] == "leader", early["correlation"]),
        "leaders found, uncommitted": (early.query("role == 'leader'")["qvalue"] < 0.05).mean(),
        "false discoveries, uncommitted": len(rest.query("qvalue < 0.05 and correlation > 0")),
    } | {f"{role}s part at": times.median() for role, times in true.groupby("role", observed=True)["parts_at"]}
