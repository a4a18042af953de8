"""The real data sets, their standard splits and a result cache, shared by every benchmark."""

import json
import logging
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import anndata as ad
import numpy as np
import psutil

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))  # the simulations that the tests bound

FILES = {
    "semrau": "mesc_ra_semrau2017.h5ad",
    "celegans": "celegans_packer2019.h5ad",
    "malaria": "malaria_pb_howick2019_inferredtime.h5ad",
    "lung": "lung_dev_cohen2018.h5ad",
    "bcell": "bcell_rivello2021.h5ad",
    "a549": "a549_cao2018_rna.h5ad",
}
N_GENES = 2000
CACHE = Path(os.environ.get("FLATSCVI_CACHE", Path(__file__).parent / "cache"))


def data_path(name: str) -> Path:
    """Return the path of a file in the folder that ``FLATSCVI_DATA`` names."""
    return Path(os.environ["FLATSCVI_DATA"]) / name


def load(name: str) -> ad.AnnData:
    """Read a real set, cut to its 2,000 most variable genes and the cells that express any."""
    from flatscvi import pp

    adata = ad.read_h5ad(data_path(FILES[name]))
    if "hvg_rank" not in adata.var:
        return pp.select_genes(adata, N_GENES)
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
    for name in ("lightning", "lightning.pytorch", "lightning.fabric", "flatscvi", "cellrank"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")


def standard_folds(name: str) -> tuple[ad.AnnData, list[float]]:
    """Return a real set as it is used for prediction, with its times in ``obs["time"]``, and the times to leave out."""
    adata = load(name)
    if name != "lung":
        return adata, {"semrau": [12, 36, 60], "celegans": [300, 420, 545], "bcell": [2, 6, 60]}.get(name, [])
    adata = adata[adata.obs["sort_gate"] == "CD45-"]
    adata = adata[np.sort(np.random.default_rng(0).permutation(adata.n_obs)[:6000])].copy()
    means = adata.obs.groupby("stage_group", observed=True)["time"].mean().round(2)
    adata.obs["time"] = adata.obs["stage_group"].map(means).astype(float)
    return adata, means[["E16.5", "E_late", "P_mid"]].tolist()


def cached_vae(name: str, adata: ad.AnnData, seed: int = 0, plain: bool = False, **keys):
    """Return a FlatSCVI, default or with λ = 0, trained once and then kept in the cache, and store its embedding."""
    from fitting import fit_vae

    from flatscvi import FlatSCVI

    if not (CACHE / name).exists():
        fit_vae(adata, {"flatness_weight": 0} if plain else None, seed, **keys).save(CACHE / name)
    vae = FlatSCVI.load(CACHE / name, adata)
    adata.obsm["X_flatscvi"] = vae.get_latent_representation()
    return vae


def measured(*command, timeout: float = np.inf) -> tuple[float, float, str | None]:
    """Run a command, and return its seconds, its peak memory in GB, and what it printed, or None if it was stopped."""
    start, process = time.perf_counter(), subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    peak, watched = 0, psutil.Process(process.pid)
    with ThreadPoolExecutor(1) as reader:
        output = reader.submit(process.stdout.read)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(p.memory_info().rss for p in [watched, *watched.children(recursive=True)]))
            if time.perf_counter() - start > timeout:
                process.kill()
                return timeout, peak / 1e9, None
            time.sleep(0.2)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peak / 1e9, output.result()
