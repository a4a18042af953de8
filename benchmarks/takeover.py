"""Flattening a trained stock SCVI on lung, beside training anew. The stock model takes over 20 minutes, once."""

import time

import scvi
from common import CACHE, load, quiet, split
from speed_workers import new_model

from flatscvi import FlatSCVI

if __name__ == "__main__":
    quiet()
    (adata, test), path = split(load("lung")), str(CACHE / "stock_lung")
    if not (CACHE / "stock_lung").exists():
        (stock := new_model("stock", adata)).train(enable_progress_bar=False)
        stock.save(path)
    stock = scvi.model.SCVI.load(path, adata)
    print(f"stock: -ELBO {-stock.get_elbo(test):.1f}", flush=True)
    for name, make in {
        "taken over": lambda: FlatSCVI.from_scvi_model(stock),
        "anew": lambda: new_model("flat", adata),
    }.items():
        scvi.settings.seed, start = 0, time.perf_counter()
        (vae := make()).train(enable_progress_bar=False)
        seconds, condition = time.perf_counter() - start, vae.get_geometry(test)["condition_number"].median()
        print(f"{name}: {seconds:.0f} s, -ELBO {-vae.get_elbo(test):.1f}, condition number {condition:.2f}", flush=True)
