"""The real data sets, their standard splits and a result cache, shared by every benchmark."""

import json
import logging
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import anndata as ad
import numpy as np

FILES = {
    "semrau": "mesc_ra_semrau2017.h5ad",
    "celegans": "celegans_packer2019.h5ad",
    "malaria": "malaria_pb_howick2019_inferredtime.h5ad",
    "lung": "lung_dev_cohen2018.h5ad",
}
N_GENES = 2000
CACHE = Path(os.environ.get("FLATSCVI_CACHE", Path(__file__).parent / "cache"))


def data_path(name: str) -> Path:
    """Return the path of a file in the folder that ``FLATSCVI_DATA`` names."""
    return Path(os.environ["FLATSCVI_DATA"]) / name


def load(name: str) -> ad.AnnData:
    """Read a real set, cut to its 2,000 most variable genes and the cells that express any."""
    adata = ad.read_h5ad(data_path(FILES[name]))
    adata = adata[:, np.sort(np.argsort(adata.var["hvg_rank"].to_numpy())[:N_GENES])]
    return adata[np.asarray(adata.X.sum(axis=1)).ravel() > 0].copy()


def split(adata: ad.AnnData) -> tuple[ad.AnnData, ad.AnnData]:
    """Return four fifths of the cells to train on and a held-out fifth."""
    held = np.random.default_rng(0).permutation(adata.n_obs) < adata.n_obs // 5
    return adata[~held].copy(), adata[held].copy()


def cached(name: str, compute: Callable[[], dict]) -> dict:
    """Return ``compute()``, from the cache folder if it has been computed before."""
    path = CACHE / f"{name}.json"
    if not path.exists():
        result = compute()
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    return json.loads(path.read_text())


def quiet() -> None:
    """Silence the libraries' banners, so that a benchmark prints only its table."""
    import scvi

    scvi.settings.verbosity = logging.ERROR
    for name in ("lightning", "lightning.pytorch", "lightning.fabric", "flatscvi"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
