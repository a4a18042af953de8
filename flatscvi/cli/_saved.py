"""Opening saved models."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scvi
from anndata import AnnData

from flatscvi import _keys
from flatscvi._io import read_data
from flatscvi._scvi import quietly
from flatscvi.cli._output import results_in
from flatscvi.experiment import Counts, part_of
from flatscvi.flow import LatentFlowModel
from flatscvi.training import as_decoder, check_format
from flatscvi.vae import FlatSCVI


def load_vae(folder: Path, adata: AnnData, layer: str | None, accelerator: str) -> Any:
    """Load our VAE or one of scvi-tools', with the cells of ``adata``, which may have more genes than it."""
    registry = check_format(folder)["registry_"]
    name, own_layer = registry["model_name"], registry["setup_args"].get("layer")
    if name not in (classes := {cls.__name__: cls for cls in (FlatSCVI, scvi.model.SCVI, scvi.model.SCANVI)}):
        raise ValueError(f"{folder} holds a {name}, and not one of {', '.join(classes)}. Use --latent-key instead.")
    state = registry["field_registries"]["X"]["state_registry"]
    if state.get("modalities"):
        with quietly():
            return FlatSCVI.load(folder, adata, accelerator=accelerator)
    adata, genes = part_of(adata, None), pd.Index(state["column_names"])
    counts = Counts.for_model(adata, np.arange(adata.n_obs), layer, own_layer)
    if name != "FlatSCVI" or counts.layer != own_layer or not adata.var_names.equals(genes):
        adata = counts.as_anndata(genes, own_layer)
    with quietly():
        as_decoder(model := classes[name].load(str(folder), adata, accelerator=accelerator))
    return model


def load_run(args: Namespace) -> tuple[LatentFlowModel, Any]:
    """Return a run's flow, and its VAE or None."""
    adata, folder = read_data(results_in(args.run)), args.run / "vae"
    with quietly():
        flow = LatentFlowModel.load(args.run / "flow", adata, accelerator=args.accelerator)
    layer = adata.uns.get(_keys.COUNTS_LAYER)
    return flow, load_vae(folder, adata, layer, args.accelerator) if (folder / "model.pt").exists() else None


def saved_flags(flow: LatentFlowModel) -> dict[str, Any]:
    """Return the flags that a run was given. One from before release 0.6.0 kept none."""
    return json.loads(str(flow.adata.uns.get(_keys.RUN, "{}")))
