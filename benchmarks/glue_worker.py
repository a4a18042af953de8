"""moscot and CellRank, with their defaults, from a latent to fates and drivers. Imports are not timed."""

import json
import sys
import time

import anndata as ad
import cellrank as cr
import scanpy as sc
from moscot.problems.time import TemporalProblem

adata, start = ad.read_h5ad(json.loads(sys.argv[1])[0]), time.perf_counter()
sc.pp.normalize_total(adata)
sc.pp.log1p(adata)
sc.pp.neighbors(adata, use_rep="X_flatscvi")
last, adata.obs["time"] = adata.obs["time"] == adata.obs["time"].max(), adata.obs["time"].astype("category")
problem = TemporalProblem(adata).prepare("time", joint_attr="X_flatscvi").solve()
kernel = cr.kernels.RealTimeKernel.from_moscot(problem).compute_transition_matrix()
estimator = cr.estimators.GPCCA(kernel)
estimator.set_terminal_states(adata.obs["cell_type"].where(last).cat.remove_unused_categories())
estimator.compute_fate_probabilities()
estimator.compute_lineage_drivers()
print(json.dumps({"seconds": time.perf_counter() - start}))
