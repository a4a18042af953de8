"""A prior on growth, from the expression of proliferation and apoptosis genes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import expit

from flatscvi import _keys
from flatscvi._checks import obs_column, one_of, some
from flatscvi._counts import check_counts, chunks, count_matrix, normalised
from flatscvi._labels import DAYS_IN, common_unit, read_time

# Markers of S and G2/M phase, and targets and effectors of the p53 and apoptosis pathways. Symbols are matched in any
# case, so they serve for human and mouse. These are short lists of textbook genes, not a published signature.
PROLIFERATION = """
    MKI67 TOP2A PCNA MCM2 MCM3 MCM4 MCM5 MCM6 MCM7 TYMS RRM1 RRM2 FEN1 UHRF1 GINS2 CDC6 CDC45 CLSPN HELLS GMNN CDK1
    CCNA2 CCNB1 CCNB2 CDC20 UBE2C BIRC5 TPX2 NUSAP1 CENPA CENPE CENPF AURKA AURKB PLK1 BUB1 KIF11 KIF23 SMC4 CKS2 HMGB2
"""
APOPTOSIS = """
    BAX BAK1 BBC3 PMAIP1 BID BCL2L11 BIK BMF APAF1 CASP3 CASP6 CASP7 CASP8 CASP9 FAS TNFRSF10B DIABLO DDIT3 GADD45A
    CDKN1A MDM2 CCNG1 SESN1 SESN2 PERP ZMAT3 AEN PHLDA3 EI24 TP53INP1 TRP53INP1
"""
MIN_DEFAULT_GENES = 3
N_BINS = 25


def growth_prior(
    adata: AnnData,
    time_key: str | None = None,
    time_unit: str | None = None,
    proliferation_genes: Sequence[str] | None = None,
    apoptosis_genes: Sequence[str] | None = None,
    layer: str | None = None,
    key_added: str = _keys.GROWTH_PRIOR,
) -> None:
    """Write each cell's expected log growth per unit of time to ``obs[key_added]``, for use as ``growth_key``.

    A gene set's score is its mean log-normalised expression less that of genes with similar mean expression. As in
    Waddington-OT (Schiebinger et al. 2019), logistic curves turn the scores into a birth and a death rate between 0.3
    and 1.7 per day, and growth is their difference. Run it before selecting variable genes.

    Parameters
    ----------
    adata
        Raw counts, with gene symbols as ``var_names``.
    time_key
        The time column, if its labels carry their unit (``E14.5``, ``6h``, dates).
    time_unit
        Otherwise its unit: ``"minutes"``, ``"hours"``, ``"days"`` or ``"weeks"``. It is never guessed.
    proliferation_genes, apoptosis_genes
        Gene names. The defaults are for human and mouse. An empty list leaves that rate equal in all cells.
    layer
        The layer with the counts, if they are not in ``X``.
    key_added
        The ``obs`` column to write.

    Returns
    -------
    Nothing. It writes each cell's expected log growth to ``obs[key_added]``, by default ``obs["growth_prior"]``.
    """
    unit = time_unit
    if unit is None and time_key is not None:
        readings = [read_time(label) for label in obs_column(adata, time_key).dropna().unique()]
        unit = None if None in readings else common_unit([reading for reading in readings if reading])
    one_of("time_unit", unit, list(DAYS_IN), "Rates are per unit of the time column, and plain numbers don't name one.")
    check_counts(adata, layer)
    sets = [
        _find(adata.var_names, proliferation_genes, PROLIFERATION, "proliferation_genes"),
        _find(adata.var_names, apoptosis_genes, APOPTOSIS, "apoptosis_genes"),
    ]
    matrix = count_matrix(adata, layer)
    means = sum(np.ones(block.shape[0]) @ normalised(block, 1e4).log1p() for _, block in chunks(matrix))
    bins = np.argsort(np.argsort(means, kind="stable")) * min(N_BINS, max(1, adata.n_vars // 20)) // adata.n_vars
    weights = np.column_stack([_score_weights(genes, ~(sets[0] | sets[1]), bins) for genes in sets])
    proliferation, apoptosis = np.vstack([normalised(block, 1e4).log1p() @ weights for _, block in chunks(matrix)]).T
    birth, death = 1.4 * expit((proliferation - 0.25) / 0.125), 1.4 * expit((apoptosis - 0.1) / 0.05)
    adata.obs[key_added] = (birth - death) * DAYS_IN[str(unit)]


def _find(names: pd.Index, given: Sequence[str] | None, default: str, argument: str) -> np.ndarray:
    wanted = default.split() if given is None else [given] if isinstance(given, str) else list(given)
    found = np.asarray(names.str.upper().isin([gene.upper() for gene in wanted]))
    if found.sum() < (MIN_DEFAULT_GENES if given is None else min(1, len(wanted))):
        raise ValueError(
            f"Only {found.sum()} of the {argument.replace('_', ' ')} ({some(wanted, 4)}) are among the data's genes "
            f"({some(names[:3])}, ...). Use all genes, named by symbol, or give your own `{argument}`."
        )
    return found


def _score_weights(genes: np.ndarray, controls: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Return weights that average a set's genes and subtract, for each, the mean of the controls in its bin."""
    n_bins = bins.max() + 1
    in_set, in_controls = (np.bincount(bins[mask], minlength=n_bins) for mask in (genes, controls))
    return (genes - controls * (in_set / np.maximum(in_controls, 1))[bins]) / max(1, genes.sum())
