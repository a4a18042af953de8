"""moscot's fates for ``fates.py``, in moscot's own environment. It writes them beside the file that it is given."""

import sys
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from moscot.problems.time import TemporalProblem

data = np.load(path := Path(sys.argv[1]))
z, time, fates = data["z"], data["time"], data["fates"]
adata = ad.AnnData(z, obs=pd.DataFrame({"time": time}).rename(index=str), obsm={"latent": z})
problem = TemporalProblem(adata).prepare("time", joint_attr="latent").solve(epsilon=0.01, tau_a=float(data["tau"]))
for earlier, later in sorted(problem.solutions, reverse=True):
    plan = np.asarray(problem.solutions[earlier, later].transport_matrix, dtype=float)
    fates[time == earlier] = plan @ fates[time == later] * len(plan)
np.save(path.with_suffix(".npy"), fates / np.maximum(fates.sum(axis=1, keepdims=True), 1e-300))
