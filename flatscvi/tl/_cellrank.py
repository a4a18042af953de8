"""Handing a flow to CellRank."""

from math import ceil
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from sklearn.preprocessing import normalize

from flatscvi import _keys
from flatscvi._checks import one_of, whole
from flatscvi._neighbours import nearest
from flatscvi.experiment import locate
from flatscvi.lineage import Flow

LAST_CELLS_STAY = 0.95  # the chance, at each step, that a cell of the last time point stays where it is
SCALE_CELLS = 5000  # from which the softmax's scale is estimated


def cellrank_kernel(
    flow: Flow,
    kind: Literal["velocity", "real_time"] = "velocity",
    condition: Any = None,
    n_neighbors: int = 30,
    diffusion: float | None = None,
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
    n_neighbors = whole("n_neighbors", n_neighbors, 2)
    try:
        from cellrank.kernels import RealTimeKernel, VelocityKernel
    except ImportError as error:
        raise ImportError(
            "CellRank is optional. Install flatscvi with its `cellrank` extra, on Python 3.12+."
        ) from error

    cells, key = flow.experiment.cells, str(flow.experiment.keys.latent_key)
    rows = flow.experiment.course(condition).rows if kind == "real_time" else flow.experiment.rows(condition)
    held, places = locate(flow.experiment, flow.adata)
    adata = held[places[rows]].to_memory(copy=True)
    adata.obs_names_make_unique()
    adata.obsm[key], adata.obs[_keys.TIME] = cells.z[rows], pd.Categorical(cells.time[rows])

    if kind == "velocity":
        _add_neighbours(adata, key, n_neighbors)
        adata.obsm[_keys.VELOCITY] = flow.experiment.evaluate_cells(flow.dynamics.velocity, rows, condition=condition)
        kernel = VelocityKernel(adata, attr="obsm", xkey=key, vkey=_keys.VELOCITY)
        scale = _softmax_scale(adata.obsp["connectivities"], adata.obsm[key], adata.obsm[_keys.VELOCITY])
        return kernel.compute_transition_matrix(similarity="cosine", softmax_scale=scale, show_progress_bar=False)
    lineage = flow.get_lineage(condition, diffusion=diffusion, seed=seed, max_landmarks=len(rows))
    couplings = {
        (s.start, s.end): sparse.csr_matrix(lineage.link(k).forward) for k, s in enumerate(lineage.course.segments)
    }
    kernel = RealTimeKernel(adata, _keys.TIME, couplings)
    neighbours = {"use_rep": key, "n_neighbors": n_neighbors, "transformer": "sklearn", "method": "gauss"}
    kernel.compute_transition_matrix(threshold=None, self_transitions="connectivities", conn_kwargs=neighbours)
    # If the last cells mixed quickly, GPCCA would find earlier cells more extreme, and pick those as terminal states.
    stay = LAST_CELLS_STAY * (cells.time[rows] == lineage.course.times[-1])
    kernel.transition_matrix = sparse.csr_matrix(sparse.diags(1 - stay) @ kernel.transition_matrix + sparse.diags(stay))
    return kernel


def _add_neighbours(adata: AnnData, key: str, n_neighbors: int) -> None:
    """Write what ``scanpy.pp.neighbors(method="gauss")`` does, without its Python loop over every edge."""
    z, n_others = adata.obsm[key], min(n_neighbors, adata.n_obs) - 1  # scanpy counts a cell as its own neighbour
    lengths, others = nearest(z, n_others)
    distances = sparse.csr_matrix((lengths.ravel(), others.ravel(), n_others * np.arange(len(z) + 1)), (len(z), len(z)))
    squared = lengths**2
    width = np.median(squared, axis=1) + 1e-12 * z.var(axis=0).sum()  # cells may coincide
    own, other = width[:, None], width[others]
    weights = np.sqrt(2 * np.sqrt(own * other) / (own + other)) * np.exp(-squared / (own + other))
    graph = sparse.csr_matrix((weights.ravel(), distances.indices, distances.indptr), distances.shape, copy=True)
    adata.obsp["distances"], adata.obsp["connectivities"] = distances, graph.maximum(graph.T)
    params = {"n_neighbors": n_others + 1, "method": "gauss", "metric": "euclidean", "use_rep": key}
    adata.uns["neighbors"] = {"connectivities_key": "connectivities", "distances_key": "distances", "params": params}


def _softmax_scale(graph: sparse.csr_matrix, z: np.ndarray, velocity: np.ndarray) -> float:
    """Return CellRank's default, 1 / median |cosine|, for which it would compute the whole matrix a second time."""
    rows = np.arange(0, len(z), ceil(len(z) / SCALE_CELLS))
    edges = graph[rows].tocoo()
    cells = rows[edges.row]
    cosines = np.abs((normalize(z[edges.col] - z[cells]) * normalize(velocity[cells])).sum(axis=1))
    return float(1 / np.median(cosines[cosines > 0]))
