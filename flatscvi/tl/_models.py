"""The two models, as questions see them."""

from typing import Any

import numpy as np
import pandas as pd

from flatscvi import experiment
from flatscvi.experiment import Decoder, Join
from flatscvi.lineage import Flow
from flatscvi.prediction import Panel


def joined(flow: Flow, vae: Decoder) -> Join:
    """Return the counts behind a flow's cells, once it is sure that this VAE gives their embedding."""
    if isinstance(flow, Decoder) or not isinstance(vae, Decoder):
        raise ValueError("Pass the LatentFlowModel first and the FlatSCVI model second.")
    return Join(flow.experiment, flow.adata, vae)


def panel_of(flow: Flow, vae: Decoder, gene_list: Any, everything: bool = False) -> Panel:
    """Return the genes that are asked for, with the means to observe and decode them."""
    return Panel(joined(flow, vae), flow.adata, gene_list, everything)


def selected(flow: Flow, selection: Any) -> np.ndarray:
    """Return names, or positions or a mask in the flow's data, as positions among its training cells."""
    return experiment.select(flow.experiment, flow.adata, selection)


def cells_until(flow: Flow, end_time: float | None, condition: Any) -> np.ndarray:
    """Return the cells that have a fate, in the order of the flow's data."""
    return experiment.in_held_order(flow.experiment, flow.adata, flow.experiment.rows_until(end_time, condition))


def clusters(flow: Flow, key: str) -> pd.Categorical:
    """Return a column of labels for the flow's cells."""
    return experiment.clusters(flow.experiment, flow.adata, key)
