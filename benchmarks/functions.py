"""Seconds for every public function and command, on a small and a large simulation, at 10 and 50 latent dimensions.

The models are trained briefly: `speed.py` and `scale.py` time training and `flatscvi run`. Plots are saved, as
drawing is most of their time; with a folder as the argument they are kept there.
"""

import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scvi
from common import measured, quiet
from fitting import fit_flow, fit_vae

from flatscvi import FlatSCVI, datasets, metrics, pl, pp, tl
from flatscvi._io import write_h5ad

CASES = [(3000, 7, 10), (200_000, 39, 10), (50_000, 7, 50)]  # cells, times, latent dimensions; 500 genes
ARM, KEY = "control", "cell_type"


class Clock(dict):
    """Seconds by name."""

    @contextmanager
    def timing(self, name: str):
        start = time.perf_counter()
        yield
        self[name] = time.perf_counter() - start

    def __call__(self, function, *args, **kwargs):
        with self.timing(function.__qualname__.rpartition(".")[2]):
            return function(*args, **kwargs)


def questions(timed: Clock, adata, vae, flow) -> dict:
    """Ask everything once, and return each plot's arguments."""
    z, genes, last = adata.obsm["X_flatscvi"], list(adata.var_names[:4]), adata.obs["day"].max()
    first = z[adata.obs["day"] == 0]
    adata.obsm["velocity_flatscvi"] = velocity = timed(flow.get_velocity)
    for function in (flow.get_growth_rate, vae.get_flatness_summary):
        timed(function)
    timed(vae.get_pullback_metric, indices=np.arange(2000))
    timed(vae.decode, z[:20_000], sample_counts=True)
    timed(flow.transport, first, 0, last, ARM)
    timed(flow.sample, 1.5, condition=ARM)
    timed(tl.gene_velocity, flow, vae)
    mapped = timed(tl.map_query, flow, vae, query := adata[::10].copy(), KEY, sample_key="sample", condition=ARM)
    plots = {
        "history": (vae.history,),
        "embedding": (adata, KEY),
        "velocity": (adata, "day"),
        "geometry": (adata, timed(vae.get_geometry)),
        "geodesics": (adata, timed(vae.get_geodesic, z[:100], z[-100:])[:8]),
        "paths": (adata, timed(flow.get_trajectories, first[:100], np.linspace(0, last, 40), ARM), KEY),
        "predicted": (adata, predicted := timed(tl.predict, flow, vae, 1.5, condition=ARM), "day"),
        "fates": (adata, timed(tl.fate_probabilities, flow, KEY)),
        "sankey": (tables := timed(tl.cluster_flows, flow, KEY, ARM), adata, KEY),
        "lineage_tree": (tables, adata, KEY),
        "query": (adata, query, mapped, "sample"),
        "drivers": (timed(tl.driver_genes, flow, vae, KEY),),
        "arms": (timed(tl.compare_fates, flow, KEY, ARM),),
        "gene_trends": [
            timed(f, flow, vae, genes, KEY, "A", condition=ARM) for f in (tl.gene_trends, tl.observed_trends)
        ],
    }
    timed(tl.transfer_labels, flow, predicted, KEY)
    timed(tl.transition_table, flow, KEY, 0, last, ARM)
    timed(tl.descendants, flow, np.arange(50), last, ARM)
    timed(tl.ancestors, flow, (adata.obs["day"] == last).to_numpy(), 0, ARM)
    timed(tl.compare_trends, flow, vae, ARM, genes, KEY, "A")
    timed(tl.perturb, flow, vae, KEY, genes[0])
    timed(tl.screen, flow, vae, KEY, genes[0])
    timed(tl.predict_expression, flow, vae, 1.5, condition=ARM)
    timed(tl.feature_timing, flow, vae, KEY, "A", condition=ARM)
    timed(tl.cellrank_kernel, flow, condition=ARM)
    timed(metrics.velocity_consistency, z, velocity)
    for name in sorted(set(metrics.__all__) - {"velocity_consistency"}):
        timed(getattr(metrics, name), z[::2], z[1::2])
    return plots


def extras(timed: Clock, adata, n_latent: int) -> dict:
    """Time what needs barcodes, a stock model or a second modality, and return the plots' arguments."""
    with timed.timing("train the flow with clones"):
        flow = fit_flow(adata.copy(), "day", condition_key="condition", clone_key="clone")
    timed(tl.score_fates, flow, KEY, condition=ARM, progress=False)
    scvi.model.SCVI.setup_anndata(own := adata.copy())
    (stock := scvi.model.SCVI(own, n_latent=n_latent)).train(1, limit_train_batches=10, enable_progress_bar=False)
    timed(FlatSCVI.from_scvi_model, stock)
    mdata = datasets.simulate(adata.n_obs // 4, 500, n_peaks=2000)
    timed(pp.select_peaks, mdata["atac"], 1000)
    timed(FlatSCVI.setup_mudata, mdata)
    joint = fit_vae(mdata, {"n_latent": n_latent}, max_epochs=1)
    return {"modality_shares": (mdata, timed(joint.get_modality_shares))}


def commands(timed: Clock, adata, vae, flow, run: Path) -> None:
    with timed.timing("save both"):
        vae.save(run / "vae")
        flow.save(run / "flow")
    write_h5ad(results := ad.AnnData(adata.X, adata.obs, adata.var, obsm=dict(adata.obsm)), run / "results.h5ad")
    write_h5ad(results[::10].copy(), run / "query.h5ad")
    for name, options in {
        "predict": ["--time", "1.5", "--condition", ARM, "--out", run / "predicted.h5ad"],
        "map": [run / "query.h5ad", "--cluster-key", KEY, "--condition", ARM, "--out", run / "mapped"],
        "report": ["--cluster-key", KEY, "--reference", ARM, "--out", run / "report.html"],
    }.items():
        timed[f"flatscvi {name}"] = measured(sys.executable, "-m", "flatscvi", name, run, *options)[0]


def case(n_cells: int, n_times: int, n_latent: int, folder: Path) -> dict:
    timed, arms = Clock(), {ARM: 0, "treated": 0.5}
    adata = timed(datasets.simulate, n_cells, 500, np.arange(n_times), arms=arms, barcoded=0.2)
    del adata.layers["counts"]
    timed(pp.select_genes, adata, 300)
    timed(FlatSCVI.setup_anndata, adata)
    vae = FlatSCVI(adata, n_latent=n_latent)
    vae.train(max(1, 60_000 // n_cells), enable_progress_bar=False)
    adata.obsm["X_flatscvi"] = timed(vae.get_latent_representation)
    flow = timed(fit_flow, adata, "day", condition_key="condition", sample_key="sample")
    for name, arguments in (questions(timed, adata, vae, flow) | extras(timed, adata, n_latent)).items():
        with timed.timing(f"pl.{name}"):
            np.ravel(getattr(pl, name)(*arguments))[0].figure.savefig(folder / f"{name}_{n_cells}.png", dpi=80)
        plt.close("all")
    with tempfile.TemporaryDirectory() as run:
        commands(timed, adata, vae, flow, Path(run))
    return timed


if __name__ == "__main__":
    quiet()
    for statement in ("import flatscvi", "from flatscvi import FlatSCVI, LatentFlowModel, pl, tl", "import scvi"):
        print(f"{statement}: {measured(sys.executable, '-c', statement)[0]:.2f}", flush=True)
    print(f"flatscvi --help: {measured(sys.executable, '-m', 'flatscvi', '--help')[0]:.2f}")
    with tempfile.TemporaryDirectory() as spare:
        table = {sizes: case(*sizes, Path(*sys.argv[1:] or [spare])) for sizes in CASES}
    print(pd.DataFrame(table).rename_axis(columns=["cells", "times", "d"]).round(2).to_string())
