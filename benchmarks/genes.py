"""Drivers where there are some and where there are none, genes that the VAE never saw, and the drivers' speed."""

import resource
import sys
import time

import anndata as ad
import numpy as np
import pandas as pd
from common import FILES, cached_vae, data_path, load, quiet, standard_folds
from drivers import identical, leaders, shuffled
from fitting import fit_flow, fit_vae
from hidden import hidden_genes
from scipy import sparse
from truths import many_times

from flatscvi import datasets, tl


def simulations() -> None:
    print(pd.DataFrame(leaders(seed) | identical(seed) for seed in range(3)).T.round(3))
    fit_vae(adata := datasets.simulate())
    print("Shuffled runs with a discovery:", shuffled(fit_flow(adata, "day"), None, "cell_type"))


def lung() -> None:
    cached_vae("lung_whole", chosen := load("lung"))
    adata = ad.read_h5ad(data_path(FILES["lung"]))[chosen.obs_names].copy()
    adata.obsm["X_flatscvi"] = chosen.obsm["X_flatscvi"]
    flow = fit_flow(adata, couple_within="sort_gate")
    print("Shuffled runs with a discovery:", shuffled(flow, None, "cell_type"))
    table = tl.driver_genes(flow, None, "cell_type", versus=("AT1", "AT2"), time_window=(16.5, 16.5))
    print(table.groupby("fate").head(10).groupby("fate")["gene"].agg(" ".join).to_string())
    print(table[table["gene"].isin(["Hopx", "Ager", "Etv5", "Sox9", "Sftpc", "Epcam"])].to_string())


def hidden() -> None:
    for name in ("lung", "celegans"):
        adata, times = standard_folds(name)
        genes = np.random.default_rng(0).choice(adata.var_names, 500, replace=False)
        errors = pd.DataFrame([hidden_genes(adata, "time", t, genes) for t in times], times)
        print(name, errors.assign(ratio=errors["read out"] / errors["trained on"]).round(3), sep="\n", flush=True)


def speed() -> None:
    """100,000 cells × 20,000 genes, of which a cell has 1,500. Run it alone, for the sake of the memory."""
    (z, day, kind), rng = many_times(100_000, 7), np.random.default_rng(0)
    genes = rng.integers(13, size=(len(z), 1500), dtype=np.int32)
    genes += 13 * np.arange(1500, dtype=np.int32)
    counts = np.resize(rng.geometric(0.5, 1_000_001).astype(np.float32), genes.size)
    matrix = sparse.csr_matrix((counts, genes.ravel(), 1500 * np.arange(len(z) + 1)), (len(z), 20_000))
    flow = fit_flow(ad.AnnData(matrix, obs={"time": day, "kind": kind}, obsm={"X_flatscvi": z}))
    tl.fate_probabilities(flow, "kind")
    start = time.perf_counter()
    tl.driver_genes(flow, None, "kind")
    print(f"{time.perf_counter() - start:.1f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")


if __name__ == "__main__":
    quiet()
    for task in (speed, simulations, lung, hidden):
        if task.__name__ in sys.argv[1:] or not sys.argv[1:]:
            task()
