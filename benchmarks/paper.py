"""The paper's Tables 1 and 2 and Figures 2 to 4, on any .h5ad of raw counts or on a standard set by name."""

import argparse
from contextlib import suppress
from functools import cache
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scvi
from common import FILES, quiet, split, standard_folds
from fitting import fit_flow, fit_vae

from flatscvi import metrics, pl, pp, tl
from flatscvi.baselines import GeodesicAE

MODELS = {"geodesic_ae": None, "nbvae": (0, "relative"), "absolute": (1, "absolute"), "flat": (10, "relative")}
PAPER_FLOW = {"interpolation": "linear", "unbalanced": False}
TERMINAL = {"celegans": ["ADL", "ASG", "AWA", "AWB", "AWC"]}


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
            model = self.vae(*MODELS[name], n_latent)
        return model, fit_flow(model.adata, self.args.time_key, PAPER_FLOW)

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
        own = {"absolute": {"vae": {"flatness": "absolute"}}}
        methods = {name: own.get(name, {}) | {"flow": PAPER_FLOW} for name in MODELS}
        results = tl.holdout(self.adata, args.time_key, args.times, [methods, "previous"], args.seeds, **options)
        by_seed = results.groupby(["method", "space", "metric", "seed"])["value"].mean().groupby(level=[0, 1, 2])
        table = by_seed.agg(lambda values: f"{values.mean():.2f} ± {values.std():.2f}").unstack([1, 2])
        latent, genes = ("w2", "mmd_polynomial", "mean_distance"), ("density", "coverage", "energy")
        return table[[("latent", m) for m in latent] + [("genes", m) for m in genes]].droplevel(0, axis=1)

    def figure_2(self) -> pd.DataFrame:
        figure, grid = plt.subplots(2, 2, figsize=(12, 7.5), layout="constrained")
        explained = {}
        for ax, name in zip(grid.flat, MODELS, strict=True):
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
        times, real = np.unique(flow.experiment.cells.time), vae.adata
        simulated = ad.concat([tl.predict(flow, vae, t, start_time=times[0]) for t in times])
        tl.transfer_labels(flow, simulated, key)
        fates = (self.args.terminal or self.final_clusters())[:2]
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

    def terminal_states(self, name: str, n_states: int) -> list[str]:
        """Return the main clusters of the ``n_states`` most stable among up to twice as many CellRank macrostates."""
        from cellrank.estimators import GPCCA

        flow = self.models(name, 10)[1]
        estimator = GPCCA(tl.cellrank_kernel(flow)).compute_schur(2 * n_states + 1, method="brandts")
        for n_macrostates in range(2 * n_states, n_states - 1, -1):
            with suppress(ValueError):  # CellRank refuses a split in which a macrostate has too few cells
                estimator.compute_macrostates(n_macrostates)
                break
        estimator.predict_terminal_states("top_n", n_states=n_states, allow_overlap=True)
        labels = estimator.adata.obs[self.args.cluster_key].groupby(estimator.terminal_states, observed=True)
        return sorted(labels.agg(lambda cells: cells.mode()[0]))

    def figure_4(self) -> pd.DataFrame:
        rows = {name: {} for name in MODELS}
        for name, row in rows.items():
            for d in (10, 20, 30):
                flow = self.models(name, d)[1]
                for similarity in ("cosine", "pearson"):
                    row[f"{similarity} {d}"] = metrics.velocity_consistency(
                        flow.experiment.cells.z, flow.get_velocity(), 30, similarity
                    )
        table = pd.DataFrame(rows).T
        curves = table.filter(like="cosine").set_axis([10, 20, 30], axis=1).T
        curves.plot(marker="o", xlabel="latent dimensions", ylabel="velocity consistency", xticks=[10, 20, 30])
        plt.savefig(self.args.out / "figure_4.png", dpi=70)
        return table

    def figure_4a(self) -> pd.DataFrame:
        known, rows = self.args.terminal or self.final_clusters()[:8], {}
        for name in MODELS:
            states = self.terminal_states(name, len(known))
            rows[name] = {"found": f"{len(set(states) & set(known))} of {len(known)}", "states": ", ".join(states)}
        return pd.DataFrame(rows | {"sought": {"found": "", "states": ", ".join(sorted(known))}}).T

    def final_clusters(self) -> list[str]:
        """Return the clusters that hold at least 5% of the last time point, largest first."""
        flow = self.models("flat", 10)[1]
        shares = flow.adata.obs[self.args.cluster_key][
            flow.experiment.cells.time == flow.experiment.cells.time.max()
        ].value_counts(True)
        return list(shares.index[shares >= 0.05])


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
    parser.add_argument("--sweep-cells", type=int, default=2500, help="CellRank's time is cubic in them")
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
