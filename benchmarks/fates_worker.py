"""Fate probabilities from a latent, by flatscvi or moscot, in a process of its own. Imports are not timed."""

import json
import sys
import time

import anndata as ad
import numpy as np
import pandas as pd
import psutil

method, path, epsilon = json.loads(sys.argv[1])
data = np.load(path)
obs = pd.DataFrame({"time": data["time"], "cluster": pd.Categorical(data["cluster"])}).rename(index=str)
adata, times = ad.AnnData(data["z"], obs=obs, obsm={"X_flatscvi": data["z"]}), np.unique(data["time"])

if method == "flatscvi":
    from flatscvi import LatentFlowModel, tl

    start, before = time.perf_counter(), psutil.Process().memory_info().rss
    LatentFlowModel.setup_anndata(adata, "time")
    flow = LatentFlowModel(adata)
    flow.train(enable_progress_bar=False)
    fate = tl.fate_probabilities(flow, "cluster")["A"].to_numpy()
else:
    from moscot.problems.time import TemporalProblem

    start, before = time.perf_counter(), psutil.Process().memory_info().rss
    problem = TemporalProblem(adata).prepare("time", joint_attr="X_flatscvi").solve(epsilon=epsilon)
    options = {"normalize": False, "scale_by_marginals": True, "return_all": True, "key_added": None}
    pulled = [problem.pull(times[0], times[-1], "cluster", name, **options) for name in "AB"]
    a, b = (np.concatenate([np.ravel(masses[t]) for t in times]) for masses in pulled)
    fate = a / (a + b)
committed = (data["cluster"] != "progenitor") & (data["time"] < times[-1])
agreement = float(((fate > 0.5) == (data["cluster"] == "A"))[committed].mean())
found = {"seconds": time.perf_counter() - start, "committed cells that keep their fate": round(agreement, 3)}
print(json.dumps(found | {"GB at the start": before / 1e9}))
