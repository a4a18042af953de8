"""Which features move first."""

from typing import Any

import numpy as np
import pandas as pd

from flatscvi.experiment import Decoder
from flatscvi.lineage import Flow
from flatscvi.tl._models import joined
from flatscvi.tl._trends import gene_trends

N_TIMES, N_CELLS = 16, 200
FLOOR = 0.05  # of a modality's mean count, which is added before logarithms are taken


def feature_timing(
    flow: Flow,
    vae: Decoder,
    cluster_key: str | None = None,
    fate: Any = None,
    *,
    min_change: float = 1.0,
    condition: Any = None,
    end_time: Any = None,
    fates: Any = None,
    diffusion: float | None = None,
    seed: int | None = 0,
) -> pd.DataFrame:
    """Say when each gene, peak and protein changes along a lineage, earliest first.

    The order is that of the model's trends, so it is only as fine as the time points and the cells' states show. Moving
    first doesn't make a feature a cause.

    Parameters
    ----------
    flow, vae
        The trained flow, and the model that gave its embedding.
    cluster_key, fate, condition, end_time, fates, diffusion, seed
        The lineage, as for :func:`gene_trends`. By default all cells.
    min_change
        Leave out features that never change by this much, in log2, from where they began.

    Returns
    -------
    A row per ``modality`` and ``feature``, with its largest ``change`` from the first time point, in log2, and
    ``half_time``, at which it is first halfway there. Counts are relative to their own modality's total.

    Examples
    --------
    >>> list(tl.feature_timing(flow, vae, "cell_type", "A"))
    ['modality', 'feature', 'half_time', 'change']
    """
    options = {name: value for name, value in locals().items() if name != "min_change"}
    tables = []
    for name in joined(flow, vae).model.modalities or [None]:  # type: ignore[list-item]
        trends = gene_trends(**options, times=N_TIMES, n_cells=N_CELLS, modality=name)
        logs = np.log2(trends.to_numpy() + FLOOR * trends.to_numpy().mean())
        logs, columns = logs - logs[0], np.arange(logs.shape[1])
        change = logs[np.abs(logs).argmax(axis=0), columns]
        done = logs / np.where(change == 0, 1, change)
        after = np.maximum((done >= 0.5).argmax(axis=0), 1)
        low, high = done[after - 1, columns], done[after, columns]
        half_time = np.interp(after - (high - 0.5) / np.maximum(high - low, 1e-12), range(len(logs)), trends.index)
        table = pd.DataFrame(
            {"modality": name or "rna", "feature": trends.columns, "half_time": half_time, "change": change}
        )
        tables.append(table[np.abs(change) >= min_change])
    return pd.concat(tables).sort_values("half_time", kind="stable", ignore_index=True)
