"""The two models, as questions see them."""

from typing import Any

import numpy as np
import pandas as pd

from flatscvi import _keys, experiment
from flatscvi.experiment import Decoder, Join, all_counts
from flatscvi.lineage import Flow
from flatscvi.prediction import Observed, Panel
from flatscvi.training import as_decoder


def check_order(flow: Flow) -> None:
    """Refuse a first argument that is no flow."""
    if not hasattr(type(flow), "experiment"):
        raise ValueError(f"Pass the LatentFlowModel first and the VAE second. The first is a {type(flow).__name__}.")


def joined(flow: Flow, vae: Decoder, modality: str | None = None) -> Join:
    """Return the counts behind a flow's cells, once it is sure that this VAE gives their embedding."""
    check_order(flow)
    return Join(flow.experiment, flow.adata, as_decoder(vae), modality)


def observed_of(
    flow: Flow, vae: Decoder | None, gene_list: Any, modality: str | None, layer: str | None = None
) -> Observed:
    """Return the genes that are asked for, with the means to observe them: as any VAE would decode them."""
    if vae is not None:
        return Panel(joined(flow, vae, modality), gene_list, everything=True)
    check_order(flow)
    return Observed(all_counts(flow.experiment, flow.adata, None, layer, modality), gene_list)


def selected(flow: Flow, selection: Any) -> np.ndarray:
    """Return names, or positions or a mask in the flow's data, as positions among its training cells."""
    return experiment.select(flow.experiment, flow.adata, selection)


def cells_until(flow: Flow, end_time: float | None, condition: Any) -> np.ndarray:
    """Return the cells that have a fate, in the order of the flow's data."""
    return experiment.in_held_order(flow.experiment, flow.adata, flow.experiment.rows_until(end_time, condition))


def clusters(flow: Flow, key: str) -> pd.Categorical:
    """Return a column of labels for the flow's cells."""
    return experiment.clusters(flow.experiment, flow.adata, key)


def time_label(flow: Flow) -> str:
    """Return what a plot calls the time axis: by the labels' unit, ``uns["time_unit"]``, or else the column's name."""
    unit = flow.experiment.axis.unit or getattr(flow.adata, "uns", {}).get(_keys.TIME_UNIT)
    return f"time ({unit})" if unit else str(flow.experiment.keys.time_key)


def timed(table: pd.DataFrame, label: str) -> pd.DataFrame:
    """Return a frame that tells the plots what to call its time axis."""
    table.attrs[_keys.TIME_LABEL] = label
    return table
