"""Handing a flow to CellRank."""

from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from flatscvi import _keys
from flatscvi._checks import one_of
from flatscvi.flow import DEFAULT_DIFFUSION, LatentFlowModel
from flatscvi.tl._join import annotations

LAST_CELLS_STAY = 0.95  # the chance, at each step, that a cell of the last time point stays where it is


def cellrank_kernel(
    flow: LatentFlowModel,
    kind: Literal["velocity", "real_time"] = "velocity",
    condition: Any = None,
    n_neighbors: int = 30,
    diffusion: float = DEFAULT_DIFFUSION,
    seed: int | None = 0,
) -> Any:
    """Return a CellRank kernel with its sparse transition matrix computed. It needs ``flatscvi[cellrank]``.

    Parameters
    ----------
    flow
        The trained flow.
    kind
        ``"velocity"`` walks on the latent's neighbour graph along the velocities, by cosine similarity.
        ``"real_time"`` steps from each time point to the next by the flow's couplings, and needs one arm.
    condition
        Use only this arm's cells, with the pre-treatment ones.
    n_neighbors
        Size of a neighbourhood in the latent space.
    diffusion, seed
        For the couplings, as in :func:`fate_probabilities`.

    Returns
    -------
    A ``VelocityKernel`` or ``RealTimeKernel``. Its ``adata`` is a copy of the cells, to which CellRank writes.
    """
    one_of("kind", kind, ["velocity", "real_time"])
    try:
        from cellrank.kernels import RealTimeKernel, VelocityKernel
    except ImportError as error:
        raise ImportError(
            "CellRank is optional. Install flatscvi with its `cellrank` extra, on Python 3.12+."
        ) from error
    import scanpy as sc

    cells, key = flow.cells, flow.get_setup_arg("latent_key")
    rows = np.arange(len(cells.z))
    if condition is not None or kind == "real_time":
        rows = np.sort(np.concatenate(flow.dynamics.design.course(condition).populations))
    annotations(flow)
    adata: AnnData = flow.adata[cells.rows_in(flow.adata.obs_names)[rows]].to_memory(copy=True)
    adata.obs_names_make_unique()
    adata.obsm[key], adata.obs[_keys.TIME] = cells.z[rows], pd.Categorical(cells.time[rows])
    neighbours = {"use_rep": key, "n_neighbors": n_neighbors, "transformer": "sklearn", "method": "gauss"}

    if kind == "velocity":
        sc.pp.neighbors(adata, **neighbours)
        arguments = (cells.z[rows], cells.time[rows], cells.condition[rows], condition)
        adata.obsm[_keys.VELOCITY] = flow.evaluate(flow.dynamics.velocity, *arguments)
        kernel = VelocityKernel(adata, attr="obsm", xkey=key, vkey=_keys.VELOCITY)
        return kernel.compute_transition_matrix(similarity="cosine", show_progress_bar=False)
    lineage = flow.get_lineage(condition, diffusion, seed, max_landmarks=len(rows))
    couplings = {
        (s.start, s.end): sparse.csr_matrix(lineage.link(k).forward) for k, s in enumerate(lineage.course.segments)
    }
    kernel = RealTimeKernel(adata, _keys.TIME, couplings)
    kernel.compute_transition_matrix(threshold=None, self_transitions="connectivities", conn_kwargs=neighbours)
    # If the last cells mixed quickly, GPCCA would find earlier cells more extreme, and pick those as terminal states.
    stay = LAST_CELLS_STAY * (cells.time[rows] == lineage.course.times[-1])
    kernel.transition_matrix = sparse.csr_matrix(sparse.diags(1 - stay) @ kernel.transition_matrix + sparse.diags(stay))
    return kernel
