"""How well genes that the VAE never saw are predicted."""

import numpy as np
from fitting import fit_flow, fit_vae

from flatscvi import tl


def hidden_genes(adata, time_key, time, hidden, seed=0, max_epochs=None) -> dict:
    """Return the error of the ``hidden`` genes' predicted means at a left-out time: trained on, read out, and trivial.

    It is the root mean square on the square root of counts per 1,000 counts of the other genes.
    """
    times, others = adata.obs[time_key].to_numpy(), ~adata.var_names.isin(hidden)
    adata = adata[(kept := adata[:, others].X.sum(axis=1).A1 > 0)].copy()
    times, counts = times[kept], adata.X.toarray()

    def roots(means):
        return np.sqrt(1000 * means[~others] / means[others].sum())

    def real(t):
        return roots((counts[times == t] / counts[times == t][:, others].sum(axis=1, keepdims=True)).mean(axis=0))

    found, training = {}, adata[times != time].copy()
    for name, genes in {"trained on": slice(None), "read out": others}.items():
        seen = training[:, genes].copy()
        vae = fit_vae(seen, seed=seed, max_epochs=max_epochs, time_key=time_key)
        vae.fit_readout(training)
        training.obsm["X_flatscvi"] = seen.obsm["X_flatscvi"]
        found[name] = roots(
            tl.predict_expression(fit_flow(training, time_key, seed=seed), vae, time)["mean"].to_numpy()
        )
    before, after = times[times < time].max(), times[times > time].min()
    found["neighbours"] = real(before) + (real(after) - real(before)) * (time - before) / (after - before)
    return {name: float(np.sqrt(np.mean((values - real(time)) ** 2))) for name, values in found.items()}
