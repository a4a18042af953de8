"""Models trained in one call, for tests and benchmarks."""

import anndata as ad
import numpy as np
import pandas as pd
import scvi

from flatscvi import FlatSCVI, LatentFlowModel


def as_cells(z, time, **obs) -> ad.AnnData:
    obs = pd.DataFrame({"time": time} | obs, index=[f"c{i}" for i in range(len(z))])
    return ad.AnnData(obs=obs, obsm={"X_flatscvi": np.asarray(z)})


def fit_flow(adata, time_key="time", model=None, seed=0, max_epochs=None, **keys) -> LatentFlowModel:
    scvi.settings.seed = seed
    LatentFlowModel.setup_anndata(adata, time_key, **keys)
    flow = LatentFlowModel(adata, **model or {})
    flow.train(max_epochs, enable_progress_bar=False)
    return flow


def fit_vae(adata, model=None, seed=0, max_epochs=None, **keys) -> FlatSCVI:
    scvi.settings.seed = seed
    (FlatSCVI.setup_anndata if isinstance(adata, ad.AnnData) else FlatSCVI.setup_mudata)(adata, **keys)
    vae = FlatSCVI(adata, **model or {})
    vae.train(max_epochs, enable_progress_bar=False)
    adata.obsm["X_flatscvi"] = vae.get_latent_representation()
    return vae
