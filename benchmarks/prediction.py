"""The held-out report on the standard folds, with three seeds. Arguments, if any, are the sets to run."""

import sys

from common import CACHE, quiet, standard_folds

from flatscvi import tl

if __name__ == "__main__":
    quiet()
    for name in sys.argv[1:] or ["semrau", "celegans", "lung"]:
        adata, times = standard_folds(name)
        methods = ["flat", {"balanced": {"flow": {"unbalanced": False}}}, "nbvae", "pca_ot", "previous", "mixture"]
        results = tl.holdout(adata, "time", times, methods, seeds=3, cache_dir=CACHE / "folds", progress=False)
        print(name, tl.summarize_holdout(results), sep="\n", flush=True)
