"""How fast genes change along the flow."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from flatscvi._checks import fits_in_memory, positions
from flatscvi.experiment import SmoothDecoder
from flatscvi.lineage import Flow
from flatscvi.tl._models import joined, selected


def gene_velocity(
    flow: Flow, vae: SmoothDecoder, indices: Any = None, gene_list: Sequence[str] | None = None, condition: Any = None
) -> pd.DataFrame:
    """Return how fast each gene changes in each cell: its latent velocity, decoded in its own batch.

    Parameters
    ----------
    flow, vae
        The trained flow, and the model that gave its embedding.
    indices
        Names, positions or a mask of the flow's cells. By default all.
    gene_list
        By default all genes.
    condition
        Put all the cells in this arm.

    Returns
    -------
    Cells × genes: the change per unit of time of each mean count, at the reference library size.

    Examples
    --------
    >>> tl.gene_velocity(flow, vae, gene_list=["gene_0", "gene_1"]).shape
    (600, 2)
    """
    join = joined(flow, vae)
    cells, rows = join.cells, selected(flow, indices)
    genes = positions(gene_list, join.genes, "genes")
    fits_in_memory((len(rows), len(genes)), 4, "Choose fewer cells with `indices`, or fewer genes with `gene_list`.")
    velocity = flow.experiment.evaluate_cells(flow.dynamics.velocity, rows, condition=condition)
    change = vae.decode_velocity(cells.z[rows], velocity, gene_list=genes, covariates_of=join.covariates_of(rows))
    return pd.DataFrame(change, cells.index[rows], join.genes[genes], copy=False)
