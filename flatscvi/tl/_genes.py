"""How fast genes change along the flow."""

from typing import Any

import numpy as np
import pandas as pd

from flatscvi._checks import fits_in_memory
from flatscvi.experiment import SmoothDecoder
from flatscvi.lineage import Flow
from flatscvi.prediction import Panel
from flatscvi.tl._models import joined, selected

CHUNK_CELLS = 4096


def gene_velocity(
    flow: Flow,
    vae: SmoothDecoder,
    indices: Any = None,
    gene_list: Any = None,
    condition: Any = None,
    *,
    modality: str | None = None,
) -> pd.DataFrame:
    """Return how fast each gene changes in each cell: its latent velocity, decoded in its own batch.

    Parameters
    ----------
    flow, vae
        The trained flow, and the model that gave its embedding.
    indices
        Names, positions or a mask of the flow's cells. By default all.
    gene_list
        Genes, or sets, as for :func:`gene_trends`.
    condition
        Put all the cells in this arm.
    modality
        For a model of several: the one whose features are meant, by default the first.

    Returns
    -------
    Cells × genes: the change per unit of time of each mean count, at the reference library size.

    Examples
    --------
    >>> tl.gene_velocity(flow, vae, gene_list=["gene_0", "gene_1"]).shape
    (600, 2)
    """
    panel, rows = Panel(joined(flow, vae, modality), gene_list), selected(flow, indices)
    shape, cells = (len(rows), len(panel.names)), flow.experiment.cells
    fits_in_memory(shape, 4, "Choose fewer cells with `indices`, or fewer genes with `gene_list`.")
    velocity = flow.experiment.evaluate_cells(flow.dynamics.velocity, rows, condition=condition)
    change, like = np.empty(shape, np.float32), panel.join.covariates_of(rows)
    for part in (slice(start, start + CHUNK_CELLS) for start in range(0, len(rows), CHUNK_CELLS)):
        found = panel.velocity(cells.z[rows[part]], velocity[part], None if like is None else like[part])
        found.take(panel.asked, axis=1, out=change[part], mode="clip")  # other modes copy
    return pd.DataFrame(change, cells.index[rows], panel.names, copy=False)
