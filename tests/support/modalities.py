"""Early fates with and without further modalities, in the simulation."""

import anndata as ad
import numpy as np
from fitting import fit_flow, fit_vae
from scipy import sparse
from sklearn.metrics import roc_auc_score

from flatscvi import datasets, tl
from flatscvi._io import as_mudata


def early_auroc(data, seed=0, max_epochs=None) -> float:
    """Score the fates of the cells of days 2 and 3, when the genes have hardly begun to show them."""
    fit_vae(data, seed=seed, max_epochs=max_epochs, time_key="day")
    early, fates = data.obs["day"].isin([2, 3]), tl.fate_probabilities(fit_flow(data, "day", seed=seed), "cell_type")
    return roc_auc_score(data.obs["fate"][early] == "A", fates["A"][early])


def variants(seed=0, n_genes=500, n_peaks=2000) -> dict:
    """RNA alone, with chromatin that leads it, and with as many counts of chromatin that say nothing."""
    both = datasets.simulate(n_genes=n_genes, n_peaks=n_peaks, seed=seed)
    rna, counts = both["rna"], both["atac"].X.toarray()
    noise = np.random.default_rng(seed).poisson(np.outer(counts.sum(axis=1), counts.sum(axis=0) / counts.sum()))
    noise = ad.AnnData(sparse.csr_matrix(noise.astype(np.float32)), rna.obs[[]], both["atac"].var)
    return {"rna": rna.copy(), "both": both, "noise": as_mudata({"rna": rna.copy(), "atac": noise}, rna.obs)}
