"""The embedding that a report is drawn on."""

import warnings

import numpy as np
from anndata import AnnData
from threadpoolctl import threadpool_limits

from flatscvi import _keys
from flatscvi._checks import points, some
from flatscvi._neighbours import nearest

UMAP_CELLS, NEIGHBOURS = 15_000, 15
USUAL = ("X_umap", "X_tsne", "X_draw_graph_fa", "X_phate")


def find_basis(adata: AnnData, basis: str | None) -> str | None:
    """Return the ``obsm`` key of the embedding that is named, or else of a usual one, if there is any."""
    key = next((key for key in ([basis, f"X_{basis}"] if basis else USUAL) if key in adata.obsm), None)
    if basis and (key is None or adata.obsm[key].shape[1:] < (2,)):
        raise ValueError(f"`basis` must be an embedding of two dimensions or more, among: {some(adata.obsm, 30)}.")
    if basis:
        points(adata.obsm[key], name=f"adata.obsm[{key!r}]")
    return key if key is None or np.isfinite(np.asarray(adata.obsm[key], dtype=float)).all() else None


def basis_or_umap(adata: AnnData, basis: str | None, latent_key: str) -> str:
    """Return that key or, failing it, one under which a UMAP of the latent space is stored."""
    if (key := find_basis(adata, basis)) is None and _keys.UMAP not in adata.obsm:
        adata.obsm[_keys.UMAP] = _umap(points(adata.obsm[latent_key]).reshape(adata.n_obs, -1))
    return key or _keys.UMAP


def _umap(z: np.ndarray) -> np.ndarray:
    """Lay out some of the cells, and put the others among their nearest."""
    from umap import UMAP

    rows = np.random.default_rng(0).permutation(len(z))[:UMAP_CELLS]
    distances, neighbours = nearest(z[rows], NEIGHBOURS, z[rows])
    # numba's OpenMP layer would leave PyTorch with every core, whatever OMP_NUM_THREADS says.
    with warnings.catch_warnings(action="ignore"), threadpool_limits(None):
        start = "pca" if z.shape[1] > 1 else "random"
        options = {"n_epochs": 200, "min_dist": 0.4, "init": start, "random_state": 0}
        known = UMAP(neighbours.shape[1], precomputed_knn=(neighbours, distances), **options).fit_transform(z[rows])
    xy = np.median(known[nearest(z[rows], 3, z)[1]], axis=1)
    xy[rows] = known
    return xy.astype(np.float32)
