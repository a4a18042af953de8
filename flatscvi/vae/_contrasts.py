"""Learning batch effects only from what differs between batches at one time.

The prior N(0, I) pays a model to centre every batch, and so to explain by batch whatever time its batches don't share.
A comparison within a time point holds no development, so an effect that is learned from such comparisons alone can't
take any away. The generative model is still scVI's, and it needs no time.
"""

from math import ceil

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from flatscvi.experiment import strays
from flatscvi.training import CellLoader
from flatscvi.vae._module import BATCH, CATEGORICAL, Covariates, FlatVAE

PRIOR_COUNTS = 5.0  # which say that a batch has no effect on a gene
MAX_ROUNDS = 300
CHUNK_CELLS = 8192


def _categories(covariates: Covariates) -> np.ndarray:
    return torch.cat([covariates[key] for key in (BATCH, CATEGORICAL) if key in covariates], dim=1).cpu().numpy()


def strata(times: np.ndarray, covariates: Covariates) -> np.ndarray:
    """Return the sets within which cells are compared: a time point, less any batch's few strays, which stand alone."""
    apart = [np.where(strays(column, times), column, -1) for column in _categories(covariates).T]
    return pd.Series(times).groupby([times, *apart]).ngroup().to_numpy()


def usual_inputs(module: FlatVAE, stratum: np.ndarray, covariates: Covariates, rows: np.ndarray) -> Tensor:
    """Return strata × the decoder's covariates: their means over the cells ``rows``."""
    n_strata, total = stratum.max() + 1, 0.0
    for chunk in np.array_split(rows, ceil(len(rows) / CHUNK_CELLS)):
        inputs = module.covariate_inputs({key: values[chunk] for key, values in covariates.items()})
        members = sparse.csr_array((np.ones(len(chunk)), (stratum[chunk], range(len(chunk)))), (n_strata, len(chunk)))
        total += members @ inputs.numpy(force=True)  # in float64, so that what is constant cancels exactly
    return torch.tensor(total / np.bincount(stratum[rows], minlength=n_strata).clip(1)[:, None]).to(module.px_r)


@torch.no_grad()
def start_from_pseudobulks(module: FlatVAE, stratum: np.ndarray, covariates: Covariates, cells: CellLoader) -> None:
    """Fix the batches' offsets by a Poisson fit of stratum + batch to summed counts, and let the layers start at none.

    The layers then add only how an effect depends on the cell's state, or correct for the batches' compositions. What
    the design leaves open goes to time, which is fitted first.
    """
    for weights in module.decoder.covariate_weights(module.n_latent):
        weights.zero_()
    if not module.decoder.offsets:
        return
    places = [int(place) for place in module.decoder.offsets]
    design = np.column_stack([stratum, _categories(covariates)[:, places]])
    groups, group = np.unique(design[cells.cells], axis=0, return_inverse=True)
    counts, codes = torch.from_numpy(cells.sums(group.ravel())).float(), torch.from_numpy(groups).T

    def by(factor: int, values: Tensor) -> Tensor:
        return values.new_zeros(design[:, factor].max() + 1, values.shape[1]).index_add_(0, codes[factor], values)

    totals = [by(factor, counts) for factor in range(len(codes))]
    effects, fitted = [torch.ones_like(total) for total in totals], counts.sum(dim=1, keepdim=True).expand_as(counts)
    for _ in range(MAX_ROUNDS):  # iterative proportional fitting
        for factor, total in enumerate(totals):
            prior = PRIOR_COUNTS if factor else 1e-3
            step = (total + prior) / (by(factor, fitted) + prior * effects[factor])
            effects[factor], fitted = effects[factor] * step, fitted * step[codes[factor]]
        if step.log().abs().max() < 1e-4:
            break
    for table, effect in zip(module.decoder.offsets.values(), effects[1:], strict=True):
        table.get_parameter("weight")[: len(effect)] = effect.log()
