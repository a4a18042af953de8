"""Time courses whose batches only partly overlap in time, and how much of the development survives their correction."""

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

from flatscvi import datasets, tl
from flatscvi._neighbours import nearest


def staggered(adata=None, effect=0.0, seed=0, time_key="day") -> ad.AnnData:
    """Deal each time point's cells to two batches, each shared with a neighbouring time point.

    A batch captures each gene with its own efficiency, whose log has the SD ``effect``. Layer "clean" is before that.
    """
    if adata is None:
        adata = datasets.simulate(3000, 300, (0, 2, 4, 6, 8), depth=1500, seed=seed)
    rng = np.random.default_rng(seed)
    batch = pd.factorize(adata.obs[time_key], sort=True)[0] + rng.integers(2, size=adata.n_obs)
    adata.obs["batch"] = pd.Categorical(batch.astype(str))
    captured = np.minimum(1, np.exp(effect * (rng.normal(size=(batch.max() + 1, adata.n_vars)) - 2)))
    adata.layers["clean"] = adata.X
    adata.X = sparse.csr_matrix(rng.binomial(adata.X.toarray().astype(int), captured[batch]).astype(np.float32))
    return adata[adata.X.getnnz(axis=1) > 0].copy()


def development_kept(adata, vae, flow, time_key="day") -> dict:
    """Return the slope of predicted on true log fold changes, from the first time to the last, and how batches mix.

    Mixing is the share of a cell's 30 nearest at its time that are of another batch, over that expected by chance.
    """
    time, batch, z = adata.obs[time_key].to_numpy(), adata.obs["batch"].to_numpy(), adata.obsm["X_flatscvi"]
    clean = adata.layers["clean"].toarray()
    clean = vae.reference_library_size * clean / clean.sum(axis=1, keepdims=True)
    ends = time.min(), time.max()
    true = np.array([clean[time == t].mean(axis=0) for t in ends])
    found = np.array([tl.predict(flow, vae, t, n_cells=2000).X.toarray().mean(axis=0) for t in ends])
    seen = true.min(axis=0) > 0.1
    true, found = (np.log(means[1, seen] + 1e-3) - np.log(means[0, seen] + 1e-3) for means in (true, found))
    mixing = []
    for t in np.unique(time):
        own = batch[time == t]
        mixing.append((own[nearest(z[time == t], 30)[1]] != own[:, None]).mean() / (own != own[:, None]).mean())
    return {"log fold changes kept": np.polyfit(true, found, 1)[0], "mixing": np.mean(mixing)}
