"""Fates with lineage barcodes: on LARRY, and on simulations. LARRY runs in a process of its own, for its memory."""

import sys
import time

import common
import numpy as np
from clones import brownian, crossing, shuffling_cost, unbarcoded_auroc
from fates import larry, neutrophil_bias
from fitting import fit_flow

from flatscvi import tl


def on_larry() -> None:
    adata = larry()
    obs = adata.obs
    obs["given"] = obs["clone"].where(~obs["clone"].isin(obs["clone"][obs["test335"]]))
    start, flow = time.perf_counter(), fit_flow(adata, clone_key="given")
    r = neutrophil_bias(tl.fate_probabilities(flow, "lineage"), obs)
    print(f"LARRY: r = {r:.3f} in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    common.quiet()
    if sys.argv[1:] == ["--larry"]:
        sys.exit(on_larry())
    _, memory, output = common.measured(sys.executable, __file__, "--larry")
    print(f"{output.splitlines()[-1]} and {memory:.1f} GB", flush=True)
    for keys in ({}, {"clone_key": "clone"}):
        print(
            "Crossing", keys, np.round([unbarcoded_auroc(crossing(seed), **keys) for seed in range(3)], 3), flush=True
        )
    print("AUROC lost to shuffled barcodes", np.round([shuffling_cost(seed) for seed in range(3)], 3), flush=True)
    print("Diffusion", {d: fit_flow(brownian(d), clone_key="clone", max_epochs=1).diffusion for d in (0.1, 0.3, 1)})
    print(tl.score_fates(fit_flow(larry(), clone_key="clone"), "lineage", progress=False))
