"""Time and peak memory on large data: `paper`, `100000` and `1000000`. Arguments, if any, are the sizes to run."""

import sys
import time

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


def backed_job(path: str) -> None:
    from fitting import fit_flow, fit_vae

    from flatscvi import tl

    adata, clock = ad.read_h5ad(path, backed="r"), [time.perf_counter()]
    fit_vae(adata)
    clock.append(time.perf_counter())
    flow = fit_flow(adata, "day")
    for step in (lambda: None, flow.get_velocity, lambda: tl.fate_probabilities(flow, "cell_type")):
        step()
        clock.append(time.perf_counter())
    print("VAE, flow, velocities, fates:", *np.diff(clock).round(), "s")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        sys.exit(backed_job(sys.argv[2]))
    for size in sys.argv[1:] or ["paper", "100000", "1000000"]:
        if size == "paper":
            options = ["--time-key", "day", "--out", CACHE / "run", "--overwrite"]
            command = ["-m", "flatscvi", "run", on_disk(166_000, 1500, 39), *options]
        else:
            command = [__file__, "--job", on_disk(int(size), 2000, 7)]
        seconds, memory, output = measured(sys.executable, *command)
        print(
            f"{size}: {seconds:.0f} s, {memory:.2f} GB.", "" if size == "paper" else output.splitlines()[-1], flush=True
        )
