"""The paper's Tables 1 and 2 and Figures 2 to 4, on any .h5ad of raw counts or on a standard set by name."""

import argparse
from functools import cache
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scvi
from common import FILES, quiet, split, standard_folds
from known_truth import fit_flow, fit_vae

from flatscvi import metrics, pl, pp, tl
from flatscvi.baselines import GeodesicAE

MODELS = ["geodesic_ae", "nbvae", "flat"]
TERMINAL = {"celegans": ["ADL", "ASG", "AWA", "AWB", "AWC"]}
CELLRANK_CELLS = 2000  # without PETSc, CellRank's Schur step is dense


def subsample(adata: ad.AnnData, n_cells: int) -> ad.AnnData:
    return adata[np.sort(np.random.default_rng(0).permutation(adata.n_obs)[:n_cells])].copy()


class Experiments:
    """The experiments on one data set. Models are trained on four fifths of at most ``--sweep-cells`` cells."""

    def __init__(self, adata: ad.AnnData, args: argparse.Namespace) -> None:
        self.adata, self.args = adata, args
        self.train, self.test = split(subsample(adata, args.sweep_cells))
        self.vae, self.models = cache(self._vae), cache(self._models)

    def epochs(self, batch_size: int) -> int:
        return max(3, round(self.args.sweep_steps / np.ceil(0.9 * self.train.n_obs / batch_size)))

    def _vae(self, weight: float, flatness: str, n_latent: int):
        settings = {"flatness_weight": weight, "flatness": flatness, "n_latent": n_latent}
        return fit_vae(self.train.copy(), settings, max_epochs=self.epochs(128))

    def _models(self, name: str, n_latent: int):
        if name == "geodesic_ae":
            scvi.settings.seed = 0
            GeodesicAE.setup_anndata(adata := self.train.copy())
            model = GeodesicAE(adata, n_latent=n_latent)
            model.train(self.epochs(256), enable_progress_bar=False)
            adata.obsm["X_flatscvi"] = model.get_latent_representation()
        else:
            model = self.vae(10 * (name == "flat"), "relative", n_latent)
        return model, fit_flow(model.adata, self.args.time_key)

    def table_1(self) -> pd.DataFrame:
        rows = {}
        for flatness, weight in [("relative", 0), *((f, w) for f in ("absolute", "relative") for w in (0.1, 1, 10))]:
            vae, test = self.vae(weight, flatness, 10), self.test.copy()
            nll = float(vae.get_reconstruction_error(test)["reconstruction_loss"])
            rows[f"{flatness}, λ = {weight}" if weight else "λ = 0"] = {
                **vae.get_flatness_summary(test, n_pairs=60),
                "nll": nll,
            }
        return pd.DataFrame(rows).T

    def table_2(self) -> pd.DataFrame:
        args = self.args
        options = {"protocol": "paper", "cache_dir": args.out / "folds", "progress": False}
        results = tl.holdout(self.adata, args.time_key, args.times, [*MODELS, "previous"], args.seeds, **options)
        by_seed = results.groupby(["method", "space", "metric", "seed"])["value"].mean().groupby(level=[0, 1, 2])
        table = by_seed.agg(lambda values: f"{values.mean():.2f} ± {values.std():.2f}").unstack([1, 2])
        latent, genes = ("w2", "mmd_polynomial", "mean_distance"), ("density", "coverage", "energy")
        return table[[("latent", m) for m in latent] + [("genes", m) for m in genes]].droplevel(0, axis=1)

    def figure_2(self) -> pd.DataFrame:
        figure, grid = plt.subplots(1, 3, figsize=(14, 3.6), layout="constrained")
        explained = {}
        for ax, name in zip(grid, MODELS, strict=True):
            adata = self.models(name, 10)[0].adata
            variances = np.linalg.eigvalsh(np.cov(adata.obsm["X_flatscvi"].T))
            explained[name] = variances[-2:].sum() / variances.sum()
            pl.embedding(adata, self.args.cluster_key, ax=ax).set_title(
                f"{name}: {explained[name]:.0%} of the variance"
            )
        figure.savefig(self.args.out / "figure_2.png", dpi=70)
        return pd.Series(explained).to_frame("variance in 2 PCs")

    def figure_3(self) -> pd.DataFrame:
        """Push the first time point through all others, and follow the top drivers in real and simulated cells."""
        (vae, flow), key = self.models("flat", 10), self.args.cluster_key
        times, real = np.unique(flow.cells.time), vae.adata
        simulated = ad.concat([tl.predict(flow, vae, t, start_time=times[0]) for t in times])
        tl.transfer_labels(flow, simulated, key)
        fates = real.obs.loc[flow.cells.time == times[-1], key].value_counts().index[:2]
        drivers = tl.driver_genes(flow, vae, key, fates).query("rank == 1")
        figure, grid = plt.subplots(2, 3, figsize=(13, 6.5), layout="constrained")
        pl.embedding(real, key, ax=grid[0, 0]).set_title("real")
        pl.predicted(real, simulated, ax=grid[1, 0]).set_title("simulated from the first time point")
        both, rows = ad.concat({"real": real, "simulated": simulated}, label="kind", index_unique="-"), {}
        for column, (fate, gene) in enumerate(drivers[["fate", "gene"]].to_numpy(), 1):
            depth = np.asarray(both.X.sum(axis=1)).ravel() / vae.reference_library_size
            level = np.log1p(both[:, gene].X.toarray()[:, 0] / depth)
            for row, kind in enumerate(("real", "simulated")):
                chosen = (both.obs["kind"] == kind).to_numpy()
                both.obs[f"log {gene}"] = np.where(chosen, level, np.nan)
                pl.embedding(both, f"log {gene}", ax=grid[row, column]).set_title(f"{kind}: driver of {fate}")
                inside = (both.obs[key] == fate).to_numpy()
                rows[f"{gene} in {fate}", kind] = {
                    "inside": level[chosen & inside].mean(),
                    "outside": level[chosen & ~inside].mean(),
                }
        figure.savefig(self.args.out / "figure_3.png", dpi=70)
        return pd.DataFrame(rows).T

    def terminal_states(self, name: str) -> set[str]:
        """Return the clusters that CellRank finds as macrostates, among 10 to 20, that a walk stays in."""
        from cellrank.estimators import GPCCA

        flow = self.models(name, 10)[1]
        if flow.adata.n_obs > CELLRANK_CELLS:
            flow = fit_flow(subsample(flow.adata, CELLRANK_CELLS), self.args.time_key)
        estimator, found = GPCCA(tl.cellrank_kernel(flow)).compute_schur(20, method="brandts"), set()
        for n_states in (10, 15, 19):
            estimator.compute_macrostates(n_states, cluster_key=self.args.cluster_key)
            estimator.predict_terminal_states("top_n", n_states=n_states // 2, allow_overlap=True)
            found |= {
                state.rstrip("0123456789").removesuffix("_") if state not in self.clusters else state
                for state in estimator.terminal_states.cat.categories
            }
            if self.args.terminal and set(self.args.terminal) <= found:
                break
        return found

    @property
    def clusters(self) -> set:
        return set(self.adata.obs[self.args.cluster_key])

    def figure_4(self) -> pd.DataFrame:
        rows = {name: {} for name in MODELS}
        for name, row in rows.items():
            for d in (10, 20, 30):
                flow = self.models(name, d)[1]
                for similarity in ("cosine", "pearson"):
                    row[f"{similarity} {d}"] = metrics.velocity_consistency(
                        flow.cells.z, flow.get_velocity(), 30, similarity
                    )
        table = pd.DataFrame(rows).T
        curves = table.filter(like="cosine").set_axis([10, 20, 30], axis=1).T
        curves.plot(marker="o", xlabel="latent dimensions", ylabel="velocity consistency", xticks=[10, 20, 30])
        plt.savefig(self.args.out / "figure_4.png", dpi=70)
        return table

    def figure_4a(self) -> pd.DataFrame:
        found, known = {name: self.terminal_states(name) for name in MODELS}, set(self.args.terminal or [])
        rows = {
            n: {"known found": f"{len(s & known)} of {len(known)}", "states": " ".join(sorted(s))}
            for n, s in found.items()
        }
        return pd.DataFrame(rows).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="an .h5ad file, or lung, celegans or semrau")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--time-key", default="time")
    parser.add_argument("--cluster-key", default="cell_type")
    parser.add_argument("--layer")
    parser.add_argument("--times", nargs="+", help="time points to leave out (all inner ones, or the standard folds)")
    parser.add_argument("--terminal", nargs="+", help="the clusters that are known to be terminal")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sweep-cells", type=int, default=2500)
    parser.add_argument("--sweep-steps", type=int, default=1000, help="training steps in all but Table 2")
    args = parser.parse_args()
    quiet()
    if args.data in FILES:
        adata, times = standard_folds(args.data)
        args.times, args.terminal = args.times or times, args.terminal or TERMINAL.get(args.data)
    else:  # Appendix A.6.2: normalize_total, log1p, highly_variable_genes
        adata = pp.select_genes(ad.read_h5ad(args.data), layer=args.layer)
    adata.obs[args.cluster_key] = adata.obs[args.cluster_key].astype(str).astype("category")
    args.out.mkdir(parents=True, exist_ok=True)
    experiments = Experiments(adata, args)
    for name in ("table_1", "figure_2", "figure_3", "figure_4", "figure_4a", "table_2"):
        path = args.out / f"{name}.txt"
        if not path.exists():
            path.write_text(getattr(experiments, name)().to_string(float_format="{:.4g}".format))
        print(name, path.read_text(), sep="\n", flush=True)


if __name__ == "__main__":
    main()
