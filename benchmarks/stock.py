"""Stock scVI with its defaults: the reference for held-out ELBO and training time."""

import time

import anndata as ad
import scvi
from common import cached, load, quiet, split

CASES = [("semrau", None), ("celegans", None), ("celegans", "batch"), ("malaria", None), ("lung", None)]


def fit_stock(train: ad.AnnData, test: ad.AnnData, batch_key: str | None = None) -> dict:
    """Train stock scVI, and return its held-out ELBO and the seconds that training took."""
    scvi.settings.seed = 0
    scvi.model.SCVI.setup_anndata(train, batch_key=batch_key)
    model = scvi.model.SCVI(train, gene_likelihood="nb")
    start = time.perf_counter()
    model.train(enable_progress_bar=False)
    return {"seconds": time.perf_counter() - start, "elbo": float(model.get_elbo(test))}


def stock(name: str, batch_key: str | None = None) -> dict:
    """Return :func:`fit_stock` on a real set, cached because lung takes many minutes."""
    return cached(f"stock_{name}_{batch_key}", lambda: fit_stock(*split(load(name)), batch_key))


if __name__ == "__main__":
    quiet()
    for case in CASES:
        print(case, stock(*case), flush=True)
