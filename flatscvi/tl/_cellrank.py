"""Handing a flow to CellRank."""

from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from sklearn.preprocessing import normalize

from flatscvi import _keys
from flatscvi._checks import modalities_of, one_of, whole
from flatscvi._counts import membership
from flatscvi._neighbours import nearest
from flatscvi._settings import Settings
from flatscvi.coupling import large_islands
from flatscvi.experiment import locate, part_of
from flatscvi.lineage import Flow
from flatscvi.transport import draw_partners

# Chances at each step of the real-time chain
FIRST_STAY = 0.955  # of staying in the first time point: under the 0.96 at which CellRank calls a state terminal
FINAL_WANDER = 0.02  # of a final cell's moving to a neighbour
FINAL_MIX = 0.047  # of its moving anywhere in its island: just over that of leaving the first time point
STRAY = 0.02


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
        ``"real_time"`` steps from each time point to the next by the flow's couplings, and needs one arm. Its
        slowest states are the separate populations of the last time point, and then the first time point: ask GPCCA
        for one more macrostate than there are fates, and that one is the initial state.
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
        raise ImportError("CellRank is optional. Install flatscvi with its `cellrank` extra.") from error

    cells, key = flow.experiment.cells, str(flow.experiment.keys.latent_key)
    rows = flow.experiment.course(condition).rows if kind == "real_time" else flow.experiment.rows(condition)
    held, places = locate(flow.experiment, flow.adata)
    if modalities_of(held):  # CellRank takes one modality, and needs none
        part = part_of(held, None)
        held = part if part.obs_names.equals(held.obs_names) else AnnData(obs=held.obs)  # type: ignore[union-attr]
    adata = held[places[rows]].to_memory(copy=True)
    adata.obs_names_make_unique()
    if adata.X is None:  # the flow needs none, but CellRank's estimators do
        adata.X = sparse.csr_matrix(adata.shape)
    adata.obsm[key], adata.obs[_keys.TIME] = cells.z[rows], pd.Categorical(cells.time[rows])

    if kind == "velocity":
        _add_neighbours(adata, key, n_neighbors)
        adata.obsm[_keys.VELOCITY] = flow.experiment.evaluate_cells(flow.dynamics.velocity, rows, condition=condition)
        kernel = VelocityKernel(adata, attr="obsm", xkey=key, vkey=_keys.VELOCITY)
        kernel.transition_matrix = _along(adata.obsp["connectivities"], adata.obsm[key], adata.obsm[_keys.VELOCITY])
        return kernel
    lineage, rng = flow.get_lineage(condition, diffusion=diffusion, seed=seed), np.random.default_rng(seed)
    order = np.argsort(np.concatenate(lineage.course.populations))
    steps = sparse.csr_matrix(lineage.steps(n_neighbors, rng)[order][:, order])
    at = {time: np.flatnonzero(cells.time[rows] == time) for time in lineage.course.times}
    kernel = RealTimeKernel(adata, _keys.TIME, {(s, t): steps[at[s]][:, at[t]] for s, t in pairwise(at)})
    is_first = cells.time[rows] == lineage.course.times[0]
    kernel.transition_matrix = _with_ends(steps, cells.z[rows], is_first, lineage.settings, n_neighbors, rng)
    return kernel


def _with_ends(
    steps: sparse.csr_matrix,
    z: np.ndarray,
    is_first: np.ndarray,
    settings: Settings,
    n_neighbors: int,
    rng: np.random.Generator,
) -> sparse.csr_matrix:
    """Let the chain dwell at its two ends, for GPCCA sees only the slowest states.

    Slowest are the islands of cells with no descendants, then the first time point, and then anything within an island.
    """
    is_final = np.asarray(steps.sum(axis=1)).ravel() == 0
    final, first = np.flatnonzero(is_final), np.flatnonzero(is_first & ~is_final)
    island = large_islands(z[final], settings, least=n_neighbors // 3, rng=rng)
    drawn = draw_partners(membership(island), island.repeat(n_neighbors), rng)
    mixing = sparse.csr_matrix((np.ones(len(drawn)), drawn, n_neighbors * np.arange(len(final) + 1)), (len(final),) * 2)

    def among(chosen: np.ndarray, graph: sparse.spmatrix) -> sparse.csr_matrix:
        place = sparse.eye(len(z), format="csr")[chosen]
        return place.T @ normalize(graph, "l1") @ place

    wandering = _gauss_graph(z[final], n_neighbors)[1] if len(final) > 1 else mixing
    ending = FINAL_WANDER * among(final, wandering) + FINAL_MIX * among(final, mixing)
    ending += sparse.diags(is_final * (1 - FINAL_WANDER - FINAL_MIX))

    # A little of what arrives goes to every island, or a committed early cell would look as terminal as a final one.
    arriving = sparse.csr_matrix(steps @ is_final[:, None])
    one_each = final[np.unique(island, return_index=True)[1]]
    strays = arriving @ sparse.csr_matrix(np.isin(np.arange(len(z)), one_each) * STRAY / len(one_each))
    lingering = FIRST_STAY * among(first, _gauss_graph(z[first], n_neighbors)[1]) if len(first) > 1 else 0 * steps
    moving = sparse.diags(1 - FIRST_STAY * is_first) @ normalize(steps + strays, "l1")
    return sparse.csr_matrix(normalize(moving + lingering + ending, "l1"))


def _gauss_graph(z: np.ndarray, n_neighbors: int) -> tuple[sparse.csr_matrix, sparse.csr_matrix]:
    """Return the distances and connectivities of ``scanpy.pp.neighbors(method="gauss")``, without its Python loop."""
    n_others = min(n_neighbors, len(z)) - 1  # scanpy counts a cell as its own neighbour
    lengths, others = nearest(z, n_others)
    distances = sparse.csr_matrix((lengths.ravel(), others.ravel(), n_others * np.arange(len(z) + 1)), (len(z), len(z)))
    squared = lengths**2
    width = np.median(squared, axis=1) + 1e-12 * z.var(axis=0).sum()  # cells may coincide
    own, other = width[:, None], width[others]
    weights = np.sqrt(2 * np.sqrt(own * other) / (own + other)) * np.exp(-squared / (own + other))
    graph = sparse.csr_matrix((weights.ravel(), distances.indices, distances.indptr), distances.shape, copy=True)
    return distances, graph.maximum(graph.T)


def _add_neighbours(adata: AnnData, key: str, n_neighbors: int) -> None:
    adata.obsp["distances"], adata.obsp["connectivities"] = _gauss_graph(adata.obsm[key], n_neighbors)
    params = {"n_neighbors": min(n_neighbors, adata.n_obs), "method": "gauss", "metric": "euclidean", "use_rep": key}
    adata.uns["neighbors"] = {"connectivities_key": "connectivities", "distances_key": "distances", "params": params}


def _along(graph: sparse.csr_matrix, z: np.ndarray, velocity: np.ndarray) -> sparse.csr_matrix:
    """Return CellRank's deterministic walk by cosine similarity, at its default scale, without its loop over cells."""
    cells, heading = np.repeat(np.arange(len(z)), np.diff(graph.indptr)), normalize(velocity)
    along, squares = np.zeros((2, graph.nnz))
    for axis, direction in zip(z.T.copy(), heading.T.copy(), strict=True):
        step = axis[graph.indices] - axis[cells]
        along += step * direction[cells]
        squares += step * step
    cosines = along / np.sqrt(np.maximum(squares, 1e-300))
    scale = 1 / np.median(np.abs(cosines[cosines != 0])) if cosines.any() else 0.0
    weights = np.exp(np.maximum(scale * (cosines - 1), -700))
    return normalize(sparse.csr_matrix((weights, graph.indices, graph.indptr), graph.shape, copy=True), "l1")
