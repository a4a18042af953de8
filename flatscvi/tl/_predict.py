"""Cells for times that were never sequenced."""

from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scipy import sparse
from sklearn.neighbors import KNeighborsClassifier

from flatscvi import _keys
from flatscvi._checks import as_list, fits_in_memory, obs_column, points, whole
from flatscvi._io import as_mudata
from flatscvi.experiment import Decoder
from flatscvi.lineage import Flow
from flatscvi.prediction import Panel, PredictedCells
from flatscvi.tl._models import clusters, joined


def predict(
    flow: Flow,
    vae: Decoder,
    time: Any,
    n_cells: int | None = None,
    condition: Any = None,
    transform_batch: Any = None,
    library_size: float | np.ndarray | None = None,
    start_time: Any = None,
    group: Any = None,
    relatives_of: Any = None,
    seed: int | None = 0,
    *,
    gene_list: Any = None,
    extrapolate: bool = False,
    modality: str | None = None,
) -> AnnData | MuData:
    """Predict the cells, with counts, at any time within the observed range, or shortly after it.

    A VAE that was given the ``time_key`` adds back what its decoder misses of the time points on either side.

    Parameters
    ----------
    flow, vae
        The trained flow, and the model that gave its embedding.
    time, n_cells, condition, start_time, group, relatives_of, extrapolate
        Which population, as in :meth:`flatscvi.LatentFlowModel.sample`.
    transform_batch, library_size
        How it is sequenced, as in :meth:`flatscvi.FlatSCVI.decode`.
    gene_list
        Genes, or sets, as for :func:`gene_trends`. ``library_size`` is the total of the VAE's own genes.
    seed
        Seed of the cells and their counts.
    modality
        Give only this one, of a model that has several. ``gene_list`` and ``library_size`` are of it, or of the first.

    Returns
    -------
    The latent in ``obsm`` under the flow's ``latent_key``; its decoded means in ``layers["mean"]``; counts in ``X``,
    drawn with the posterior's spread around the latent as well as the likelihood's noise; and
    in ``obs`` the ``time``, the ``source_cell`` and its ``source_time``, and any arm and group.
    For a model of a MuData, and no ``modality``, it is a MuData of such AnnData, with ``obs`` and ``obsm`` in both.

    Examples
    --------
    >>> tl.predict(flow, vae, time=3.5, n_cells=200).shape
    (200, 40)
    """
    join, rng = joined(flow, vae, modality), np.random.default_rng(seed)
    names = [] if modality else list(join.model.modalities)
    panels = [Panel(join, gene_list), *(Panel(part, None) for part in join.parts[1 : len(names)])]
    if n_cells is not None:
        fits_in_memory(
            (whole("n_cells", n_cells), sum(len(panel.names) for panel in panels)),
            12,
            "Lower `n_cells`, and repeat with other seeds.",
        )
    population = {"n_cells": n_cells, "group": group, "start_time": start_time, "relatives_of": relatives_of}
    predicted = PredictedCells(flow, time, condition, **population, extrapolate=extrapolate, seed=rng)
    z, sources, cells = predicted.z, predicted.sources, join.cells

    obs = pd.DataFrame({_keys.SOURCE_CELL: cells.names[sources], _keys.SOURCE_TIME: cells.time[sources]})
    obs[_keys.PREDICTED_TIME] = moment = predicted.time
    obs[flow.experiment.keys.time_key] = flow.experiment.axis.label(moment)
    arm = flow.experiment.course(condition).condition
    if (key := flow.experiment.keys.condition_key) is not None:
        obs[key] = pd.Categorical([arm] * len(z))
    for place, key in enumerate(flow.experiment.keys.groups):
        obs[key] = pd.Categorical([as_list(group)[place] for group in cells.group[sources]])
    obs.index = [f"predicted_{'' if arm is None else f'{arm}_'}{moment:g}_{i}" for i in range(len(z))]
    obsm = {flow.experiment.keys.latent_key: z}
    parts = [
        AnnData(
            sparse.csr_matrix(predicted.counts(panel, size, rng, transform_batch)),
            obs=obs.copy(),
            var=pd.DataFrame(index=panel.names),
            layers={_keys.MEAN: predicted.means(panel, library_size=size, transform_batch=transform_batch)},
            obsm=obsm,
        )
        for panel, size in zip_longest(panels, [library_size])
    ]
    return as_mudata(dict(zip(names, parts, strict=True)), obs, obsm) if names else parts[0]


def transfer_labels(flow: Flow, predicted: AnnData, key: str, n_neighbors: int = 15) -> pd.DataFrame:
    """Label predicted cells by a vote of the nearest real cells from the time points on either side.

    Parameters
    ----------
    flow, predicted
        The trained flow, and cells from :func:`predict`.
    key
        ``obs`` column of the real cells' labels.
    n_neighbors
        Voters for each cell.

    Returns
    -------
    The two columns that it writes to ``predicted.obs``: ``key``, and the winning share of the vote,
    ``f"{key}_confidence"``.
    """
    labels, cells = clusters(flow, key), flow.experiment.cells
    z = points(predicted.obsm[flow.experiment.keys.latent_key], cells.z.shape[1])
    times = flow.experiment.axis.resolve_each(obs_column(predicted, _keys.PREDICTED_TIME), len(z))
    observed = flow.experiment.times
    codes, confidence = np.zeros(len(z), int), np.zeros(len(z))
    for time in np.unique(times):
        sides = [
            observed[observed <= time].max(initial=observed[0]),
            observed[observed >= time].min(initial=observed[-1]),
        ]
        real = np.isin(cells.time, sides)
        voter = KNeighborsClassifier(min(whole("n_neighbors", n_neighbors), real.sum()), algorithm="brute")
        voter.fit(flow.experiment.standardised(cells.z[real]), labels.codes[real])
        votes = voter.predict_proba(flow.experiment.standardised(z[times == time]))
        codes[times == time], confidence[times == time] = voter.classes_[votes.argmax(axis=1)], votes.max(axis=1)
    predicted.obs[key] = pd.Categorical.from_codes(codes, labels.categories)
    predicted.obs[f"{key}_confidence"] = confidence
    return predicted.obs[[key, f"{key}_confidence"]]
