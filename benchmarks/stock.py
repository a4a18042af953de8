"""Stock scVI with its defaults: the reference for held-out ELBO."""

import time

import scvi
from common import cached, load, split

CASES = [("semrau", None), ("celegans", None), ("celegans", "batch"), ("malaria", None), ("lung", None)]


def stock(name: str, batch_key: str | None = None) -> dict:
    """Return stock scVI's held-out ELBO on a real set, and its seconds of training. Lung takes 20 minutes, once."""

    def fit() -> dict:
        scvi.settings.seed, (train, test) = 0, split(load(name))
        scvi.model.SCVI.setup_anndata(train, batch_key=batch_key)
        model, start = scvi.model.SCVI(train, gene_likelihood="nb"), time.perf_counter()
        model.train(enable_progress_bar=False)
        return {"seconds": time.perf_counter() - start, "elbo": float(model.get_elbo(test))}

    return cached(f"stock_{name}_{batch_key}", fit)
