"""The two models, as questions see them."""

import pandas as pd

from flatscvi import experiment
from flatscvi.experiment import Decoder, Join
from flatscvi.lineage import Flow


def joined(flow: Flow, vae: Decoder) -> Join:
    """Return the counts behind a flow's cells, once it is sure that this VAE gives their embedding."""
    if isinstance(flow, Decoder) or not isinstance(vae, Decoder):
        raise ValueError("Pass the LatentFlowModel first and the FlatSCVI model second.")
    return Join(flow.experiment, flow.adata, vae)


def clusters(flow: Flow, key: str) -> pd.Categorical:
    """Return a column of labels for the flow's cells."""
    return experiment.clusters(flow.experiment, flow.adata, key)
