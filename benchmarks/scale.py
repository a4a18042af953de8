"""Time and peak memory of the command on data of the size of the paper's largest."""

import sys

import anndata as ad
import numpy as np
import pandas as pd
from common import CACHE, measured

POOL_CELLS = 50_000


def on_disk(n_cells: int, n_genes: int, n_times: int):
    """Write a simulation, sorted by time as real files are. Beyond 50,000 cells, it repeats them."""
    from flatscvi import datasets

    path = CACHE / f"simulation_{n_cells}.h5ad"
    if not path.exists():
        pool = datasets.simulate(POOL_CELLS, n_genes, np.arange(n_times) / 2, depth=0.2 * n_genes)
        rows = np.linspace(0, POOL_CELLS, n_cells, endpoint=False).astype(int)
        obs = pool.obs.iloc[rows][["day", "cell_type"]].set_axis(pd.RangeIndex(n_cells).astype(str))
        CACHE.mkdir(parents=True, exist_ok=True)
        ad.AnnData(pool.X[rows], obs=obs, var=pool.var).write_h5ad(path)
    return path


if __name__ == "__main__":
    options = ["--time-key", "day", "--out", CACHE / "run", "--overwrite"]
    seconds, memory, _ = measured(sys.executable, "-m", "flatscvi", "run", on_disk(166_000, 1500, 39), *options)
    print(f"{seconds:.0f} s, {memory:.2f} GB")
