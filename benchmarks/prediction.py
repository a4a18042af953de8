"""The held-out report on the standard folds, with three seeds; with ``--last``, on each set's last time point."""

import argparse

from common import CACHE, quiet, standard_folds

from flatscvi import tl

FLOWS = {
    "balanced": {"unbalanced": False},
    "linear": {"interpolation": "linear"},
    "spline": {"interpolation": "spline"},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=["semrau", "celegans", "lung", "bcell"])
    parser.add_argument("--also", nargs="+", default=[], choices=["nbvae", "geodesic_ae", *FLOWS])
    parser.add_argument("--last", action="store_true")
    args = parser.parse_args()
    quiet()
    also = [{name: {"flow": FLOWS[name]}} if name in FLOWS else name for name in args.also]
    methods = ["flat", *also, "pca_ot", "previous", "mixture", "even_mixture"]
    for name in args.sets:
        adata, times = standard_folds(name)
        options = {"condition_key": "arm" if name == "bcell" else None, "cache_dir": CACHE / "folds", "progress": False}
        results = tl.holdout(adata, "time", [adata.obs["time"].max()] if args.last else times, methods, 3, **options)
        folds = results.query("method == 'flat' and metric == 'interval_coverage'").groupby(["group", "time"])["value"]
        print(name, tl.summarize_holdout(results), "Coverage by fold:", folds.mean().round(3), sep="\n", flush=True)
