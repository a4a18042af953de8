"""Genes that foretell a fate."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from flatscvi._counts import normalised
from flatscvi.experiment import Decoder
from flatscvi.lineage import Flow
from flatscvi.tl._models import joined
from flatscvi.tl._outcomes import Fates


def driver_genes(
    flow: Flow,
    vae: Decoder,
    cluster_key: str | None = None,
    fates: Any = None,
    time_window: tuple[Any, Any] | None = None,
    condition: Any = None,
    diffusion: float | None = None,
    seed: int | None = 0,
    *,
    end_time: Any = None,
) -> pd.DataFrame:
    """Rank genes by how well their observed expression foretells each fate.

    The score is the correlation of log-normalised counts with the fate's probability, among cells of the same time,
    arm and group. So a gene that only rises with time scores nothing. It shows association, not cause.

    Parameters
    ----------
    flow, vae
        The trained flow, and the model that gave its embedding.
    cluster_key, fates, end_time
        The fates to rank genes for, as for :func:`fate_probabilities`.
    time_window
        The first and last time of the cells to use. By default all; an early window finds genes that act early.
    condition, diffusion, seed
        As for :func:`fate_probabilities`.

    Returns
    -------
    A row per ``fate`` and ``gene``, with its ``correlation`` and its ``rank`` from 1, best first.

    Examples
    --------
    >>> best = tl.driver_genes(flow, vae, "cell_type").query("rank <= 5")
    """
    join, found = joined(flow, vae), Fates.read(flow, cluster_key, fates, end_time)
    cells, fates, rows = join.cells, found.asked, flow.experiment.rows_until(found.end_time, condition)
    low, high = (-np.inf, np.inf) if time_window is None else sorted(map(flow.experiment.axis.resolve, time_window))
    inside = (cells.time[rows] >= low) & (cells.time[rows] <= high)
    if not inside.any():
        raise ValueError(f"No cells were observed from time {low:g} to {high:g}. {flow.experiment.axis.describe()}")
    courses = flow.experiment.reaching(found.end_time, condition)
    probabilities = found.probabilities(flow.get_lineage(c.condition, diffusion=diffusion, seed=seed) for c in courses)
    rows, chance = rows[inside], probabilities[rows[inside], : len(fates)]

    strata = pd.DataFrame({name: getattr(cells, name)[rows] for name in ("time", "condition", "group")})
    stratum = strata.groupby(list(strata), dropna=False, sort=False).ngroup().to_numpy()
    member = sparse.csc_matrix((np.ones(len(rows)), (stratum, np.arange(len(rows)))))
    sizes = np.bincount(stratum)[:, None]
    chance = chance - (member @ chance / sizes)[stratum]
    products, sums, squares = (np.zeros((n, len(join.genes))) for n in (len(fates), len(sizes), 1))
    for part, block in join.counts(rows):
        logged = normalised(block, vae.reference_library_size).log1p().astype(float)
        products += chance[part].T @ logged
        sums += (member[:, part] @ logged).toarray()
        squares += np.ones(logged.shape[0]) @ logged.power(2)
    variance = np.maximum(squares - (sums**2 / sizes).sum(axis=0), 0) * (chance**2).sum(axis=0)[:, None]
    correlation = products / np.sqrt(np.maximum(variance, 1e-12))

    order = np.argsort(-correlation, axis=1, kind="stable")
    columns = {
        "fate": np.repeat(np.fromiter(fates, dtype=object), order.shape[1]),
        "gene": join.genes[order.ravel()],
        "correlation": np.take_along_axis(correlation, order, axis=1).ravel(),
        "rank": np.tile(np.arange(1, order.shape[1] + 1), len(fates)),
    }
    return pd.DataFrame(columns)
