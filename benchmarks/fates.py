"""Whether cells keep their lineage: on lung, C. elegans, LARRY and simulations, beside peers. Means of three seeds.

Arguments, if any, are the methods to run. moscot's need ``MOSCOT_PYTHON``, the interpreter of an environment with it.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from common import FILES, cached_vae, data_path, load, quiet
from fitting import as_cells, fit_flow
from lineages import brier, drift, mixed, rare, retention, static, vanishing
from sklearn.neighbors import NearestNeighbors

from flatscvi import pp, tl

LUNG = {
    ("CD45-", "epithelium"): "AT1 AT2 Epithel Ciliated",
    ("CD45-", "endothelium"): "Endothel",
    ("CD45-", "stroma"): "Fibro Matrix Smooth Pericytes",
    ("CD45+", "myeloid"): "MacI MacII MacIII Mon DC",
    ("CD45+", "neutrophils"): "Neut",
    ("CD45+", "lymphoid"): "B T NK ILC",
}
CELEGANS = {"ADL": "ADL ADL_parent", "ASG": "ASG AWA ASG_AWA Neuroblast_ASG_AWA", "AWB": "AWB", "AWC": "AWC AWC_ON"}


def lung(seed: int, plain: bool = False) -> ad.AnnData:
    adata = load("lung")
    adata = adata[np.sort(np.random.default_rng(seed).permutation(adata.n_obs)[:8000])].copy()
    cached_vae(f"lung_{'plain' if plain else 'flat'}_{seed}", adata, seed, plain)
    of_type = {(gate, name): lineage for (gate, lineage), names in LUNG.items() for name in names.split()}
    obs, whole = adata.obs, ad.read_h5ad(data_path(FILES["lung"]))
    pp.growth_prior(whole, time_unit="days")
    lineage = [of_type.get(key, "other") for key in zip(obs["sort_gate"], obs["cell_type"], strict=True)]
    adata.obs = obs.assign(lineage=lineage, group=obs["sort_gate"], prior=whole.obs["growth_prior"])
    return adata


def celegans(seed: int, plain: bool = False) -> ad.AnnData:
    adata = load("celegans")
    adata = adata[adata.obs["time"] <= 615].copy()
    cached_vae(f"celegans_{'plain' if plain else 'flat'}_{seed}", adata, seed, plain)
    of_type = {name: lineage for lineage, names in CELEGANS.items() for name in names.split()}
    adata.obs["lineage"] = [of_type.get(name, "other") for name in adata.obs["cell_type"]]
    return adata


def larry() -> ad.AnnData:
    adata = ad.read_h5ad(data_path("larry_weinreb2020_layout.h5ad"))
    columns = {name: adata.obs[name].to_numpy() for name in ("neu_share", "test335", "clone")}
    return as_cells(
        adata.obsm["X_spring"], adata.obs["time"].to_numpy(), lineage=adata.obs["cell_type"].array, **columns
    )


def neutrophil_bias(fates, obs) -> float:
    """Return the correlation of the test cells' predicted bias with that of their clones."""
    bias = (fates["Neutrophil"] + 0.01) / (fates["Neutrophil"] + fates["Monocyte"] + 0.02)
    return bias[obs["test335"]].corr(obs["neu_share"])


def ours(adata, seed, model=None, diffusion=None, **keys) -> pd.DataFrame:
    flow = fit_flow(adata, model=model, seed=seed, couple_within="group" if "group" in adata.obs else None, **keys)
    return tl.fate_probabilities(flow, "lineage", diffusion=diffusion, seed=seed)


def by_group(solve, adata, seed) -> pd.DataFrame:
    """Run a peer, ``solve(z, time, final one-hot labels)``, on each group alone."""
    fates, obs = pd.get_dummies(adata.obs["lineage"]).astype(float), adata.obs
    for rows in obs.groupby(obs.get("group", np.zeros(len(obs))), observed=True).indices.values():
        fates.iloc[rows] = solve(adata.obsm["X_flatscvi"][rows], obs["time"].to_numpy()[rows], fates.to_numpy()[rows])
    return fates


def neighbours(z, time, fates) -> np.ndarray:
    times = np.unique(time)
    for earlier, later in zip(times[-2::-1], times[:0:-1], strict=True):
        graph = NearestNeighbors(n_neighbors=10).fit(z[time == later]).kneighbors_graph(z[time == earlier])
        fates[time == earlier] = graph @ fates[time == later] / 10
    return fates


def moscot(tau, z, time, fates) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "cells.npz"), z=z, time=time, fates=fates, tau=tau)
        worker = Path(__file__).parent / "moscot_worker.py"
        subprocess.run([os.environ["MOSCOT_PYTHON"], worker, path], check=True, capture_output=True)
        return np.load(path.with_suffix(".npy"))


METHODS = {
    "default": ours,
    "prior": partial(ours, growth_key="prior"),
    "plain": ours,
    "balanced": partial(ours, model={"unbalanced": False}),
    "diffusion 0.1": partial(ours, diffusion=0.1),
    "diffusion 1": partial(ours, diffusion=1),
    "neighbours": partial(by_group, neighbours),
    "moscot": partial(by_group, partial(moscot, 1.0)),
    "moscot unbalanced": partial(by_group, partial(moscot, 0.95)),
}


def scores(name: str, seed: int) -> dict:
    def run(adata):
        return METHODS[name](adata, seed), adata.obs

    kept = retention(*run(lung(seed, plain=name == "plain")))
    found = {"lung": kept.mean(), "worst": kept.min()}
    if name == "prior":
        return found
    found["C. elegans"] = retention(*run(celegans(seed, plain=name == "plain"))).mean()
    if name == "plain":
        return found
    found |= {make.__name__: retention(*run(make(seed))).mean() for make in (static, mixed)}
    found["drift"] = brier(*run(drift(seed)))
    fates, obs = run(vanishing(seed))
    lost = fates.get("lost", 0 * obs["time"])[obs["time"] < 2].groupby(obs["lineage"] == "other").mean()
    found |= {"lost": lost[True], "others lost": lost[False]}
    if name.startswith("moscot"):  # it takes too long on the two large sets
        return found
    found["rare"] = retention(*run(rare(seed))).filter(like="rare").mean()
    return found | {"LARRY": neutrophil_bias(*run(larry()))}


def transported(seed: int) -> float:
    """Return the retention of the first lung cells when ``transport`` moves them, each ending as its nearest cell."""
    adata = lung(seed)
    z, time, lineage = adata.obsm["X_flatscvi"], adata.obs["time"].to_numpy(), adata.obs["lineage"].to_numpy()
    first, last = time == time.min(), time == time.max()
    ends = fit_flow(adata, seed=seed, couple_within="group").transport(z[first], time.min(), time.max())
    reached = lineage[last][NearestNeighbors(n_neighbors=1).fit(z[last]).kneighbors(ends)[1][:, 0]]
    return pd.Series(reached == lineage[first]).groupby(lineage[first]).mean().drop("other").mean()


if __name__ == "__main__":
    quiet()
    for name in sys.argv[1:] or METHODS:
        print(name, pd.DataFrame([scores(name, seed) for seed in range(3)]).mean().round(3).to_dict(), flush=True)
        if name == "default":
            print("transported", np.mean([transported(seed) for seed in range(3)]).round(3), flush=True)
