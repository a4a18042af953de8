"""A new sample's place on a trained flow."""

from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scipy import stats

from flatscvi import _keys
from flatscvi._checks import as_level, obs_column, points
from flatscvi._progress import if_slow
from flatscvi.experiment import Decoder, read_labels, read_latent
from flatscvi.lineage import Flow, shares
from flatscvi.query import Clock, Reader
from flatscvi.tl._models import check_order, clusters, joined, time_label, timed
from flatscvi.tl._outcomes import Fates, beside, without_unused

SAMPLE_COLUMNS = ["sample_time", "sample_low", "sample_high"]


def map_query(
    flow: Flow,
    vae: Decoder | None,
    query: AnnData | MuData,
    cluster_key: str | None = None,
    *,
    sample_key: str | None = None,
    layer: str | None = None,
    level: float = 0.9,
    condition: Any = None,
    group: Any = None,
    fates: Any = None,
    end_time: Any = None,
    diffusion: float | None = None,
    seed: int | None = 0,
) -> pd.DataFrame:
    """Say how far along a new sample is, and what its cells would become, without being told its time.

    Nothing is trained. Genes may be missing, extra or in another order, and the batch may be new.

    Parameters
    ----------
    flow, vae
        The trained flow, and the model that gave its embedding. With ``vae=None``, the query must already be in that
        embedding, under the flow's ``latent_key``.
    query
        The new cells, with raw counts. They may be backed. For a model of several modalities, any of them will do.
    cluster_key
        ``obs`` column of the reference's clusters. It adds fates, and each cell's likeliest cluster.
    sample_key
        The query's ``obs`` column of samples. Each gets its own time. By default it is one sample.
    layer
        The query's layer with the counts, if they are not in the VAE's, in ``X`` or in ``layers["counts"]``.
    level
        Confidence level of the samples' intervals.
    condition, group
        The arm, and one of the ``couple_within`` groups, to compare with.
    fates, end_time, diffusion, seed
        As for :func:`fate_probabilities`.

    Returns
    -------
    A row per query cell, with

    - ``time``, on the reference's clock, and ``time_sd``. That is large for a type that hardly changes with time.
    - ``novel``: whether the cell is unlike anything in the reference. Its other answers then mean little.
    - ``sample_time``, from ``sample_low`` to ``sample_high``: its sample's. An end that is beyond the reference's
      course is infinite. With a ``sample_key``, that column is there too.
    - with a ``cluster_key``, that column, and one for each fate. Cells past the ``end_time`` have NaN.

    A cell with no counts in the model's genes is novel, and has NaN. The cells' latent points are written to
    ``query.obsm["X_flatscvi_mapped"]``, for :func:`flatscvi.pl.query`.

    Examples
    --------
    >>> query = adata[adata.obs["day"] == 5, 5:].copy()
    >>> table = tl.map_query(flow, vae, query, "cell_type")
    >>> bool(table["sample_low"].iloc[0] < 5 < table["sample_high"].iloc[0])
    True
    """
    check_order(flow)
    level, rng = as_level(level), np.random.default_rng(seed)
    if not isinstance(query, AnnData | MuData) or not query.n_obs:
        raise ValueError("The third argument is the query: an AnnData or a MuData that has cells.")
    labels = read_labels(query, sample_key)
    samples = list(pd.Series(codes := pd.factorize(labels)[0]).groupby(codes).indices.values())
    found = None if cluster_key is None and fates is None else Fates.read(flow, cluster_key, fates, end_time)
    clock = Clock(flow, condition, group, rng)
    if vae is None:
        z = points(read_latent(query, flow.experiment.keys.latent_key), flow.experiment.cells.z.shape[1], "query")
        novel = np.zeros(len(z), bool)
    else:
        z, novel = Reader(joined(flow, vae), query, layer, rng).read(samples)

    placed = np.flatnonzero(np.isfinite(z[:, 0]))
    relatives, is_far = clock.relatives(z[placed])
    novel[placed] |= is_far
    table = pd.DataFrame(np.column_stack(clock.cell_times(z[placed])), placed, ["time", "time_sd"]).reindex(
        range(len(z))
    )
    times = np.full((len(z), 3), np.nan)
    for rows in if_slow(samples, "Placing samples"):
        if len(own := np.intersect1d(rows, placed)):
            times[rows] = clock.sample_time(z[own if novel[own].mean() > 0.5 else own[~novel[own]]], level)
    table["novel"], table[SAMPLE_COLUMNS] = novel, times
    added: dict[Any, Any] = {} if sample_key is None else {sample_key: obs_column(query, sample_key).array}
    if cluster_key is not None:
        known = clusters(flow, cluster_key)
        votes = pd.Categorical.from_codes(stats.mode(known.codes[relatives], axis=1).mode, known.categories)
        added[beside(added, cluster_key)] = pd.Series(votes, placed)
    if found is not None:
        chances = found.probabilities([flow.get_lineage(condition, diffusion=diffusion, seed=seed)])
        total = reduce(np.add, (chances[column] for column in relatives.T))
        has_fate = total.sum(axis=1) >= relatives.shape[1] / 4  # the others' relatives are past the end time
        for name, column in without_unused(pd.DataFrame(shares(total), placed, found.columns)[has_fate]).items():
            added[beside(added, name)] = column
    for name, column in added.items():
        table[beside(table, name)] = column
    query.obsm[_keys.MAPPED] = z.astype(np.float32)
    return timed(table.set_axis(query.obs_names), time_label(flow))
