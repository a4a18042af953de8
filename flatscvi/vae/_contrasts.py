"""Learning batch effects only from what differs between batches at one time.

The prior N(0, I) pays a model to centre every batch, and so to explain by batch whatever time its batches don't share.
A comparison within a time point holds no development, so an effect that is learned from such comparisons alone can't
take any away. The generative model is still scVI's, and it needs no time.
"""

from math import ceil

import numpy as np
import torch
from torch import Tensor

from flatscvi._counts import membership
from flatscvi.expression import batch_effects
from flatscvi.training import CellLoader
from flatscvi.vae._module import BATCH, CATEGORICAL, Covariates, FlatVAE

CHUNK_CELLS = 8192


def categories(covariates: Covariates) -> np.ndarray:
    """Return cells × (batch, categorical covariates)."""
    return torch.cat([covariates[key] for key in (BATCH, CATEGORICAL) if key in covariates], dim=1).cpu().numpy()


def usual_inputs(module: FlatVAE, stratum: np.ndarray, covariates: Covariates, rows: np.ndarray) -> Tensor:
    """Return strata × the decoder's covariates: their means over the cells ``rows``."""
    n_strata, total = stratum.max() + 1, 0.0
    for chunk in np.array_split(rows, ceil(len(rows) / CHUNK_CELLS)):
        inputs = module.covariate_inputs({key: values[chunk] for key, values in covariates.items()})
        # In float64, so that what is constant cancels exactly.
        total += membership(stratum[chunk], n_strata) @ inputs.numpy(force=True)
    return torch.tensor(total / np.bincount(stratum[rows], minlength=n_strata).clip(1)[:, None]).to(module.px_r)


@torch.no_grad()
def start_from_pseudobulks(module: FlatVAE, stratum: np.ndarray, covariates: Covariates, cells: CellLoader) -> None:
    """Fix the batches' offsets by a Poisson fit of stratum + batch to summed counts, and let the layers start at none.

    The layers then add only how an effect depends on the cell's state, or correct for the batches' compositions.
    """
    for weights in module.decoder.covariate_weights(module.n_latent):
        weights.zero_()
    if not module.decoder.offsets:
        return
    tables = [table.get_parameter("weight") for table in module.decoder.offsets.values()]
    design = np.column_stack([stratum, categories(covariates)[:, list(map(int, module.decoder.offsets))]])
    groups, group = np.unique(design[cells.cells], axis=0, return_inverse=True)
    counts = cells.sums(group.ravel())
    for span in module.decoder.spans:
        effects = batch_effects(counts[:, span], counts[:, span].sum(axis=1), groups, [*map(len, tables)])
        for table, effect in zip(tables, effects, strict=True):
            table[:, span] = torch.from_numpy(effect)
