"""The held-out report on the standard folds, with three seeds."""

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
    parser.add_argument("sets", nargs="*", default=["semrau", "celegans", "lung"])
    parser.add_argument("--also", nargs="+", default=[], choices=["nbvae", "geodesic_ae", *FLOWS])
    args = parser.parse_args()
    quiet()
    also = [{name: {"flow": FLOWS[name]}} if name in FLOWS else name for name in args.also]
    for name in args.sets:
        adata, times = standard_folds(name)
        methods = ["flat", *also, "pca_ot", "previous", "mixture", "even_mixture"]
        results = tl.holdout(adata, "time", times, methods, seeds=3, cache_dir=CACHE / "folds", progress=False)
        print(name, tl.summarize_holdout(results), sep="\n", flush=True)
