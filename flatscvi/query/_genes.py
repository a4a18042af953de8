"""A query's counts in the reference's genes."""

import logging

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from flatscvi import _keys
from flatscvi._checks import some
from flatscvi._counts import are_reads, as_fragments
from flatscvi.experiment import Join

LEAST_SHARED = 0.25  # of the reference's genes


def _match_genes(genes: pd.Index, var: pd.DataFrame) -> np.ndarray:
    """Return where each of a model's genes is in a query's ``var``, or −1."""
    if var.index.equals(genes):
        return np.arange(len(genes))
    names = var.index
    if len(
        repeated := names[names.duplicated()].union(genes[genes.duplicated()]).intersection(genes).intersection(names)
    ):
        raise ValueError(f"Several genes are named {some(repeated)}. Name them as in the reference, or drop them.")
    places = pd.Series(range(len(names)), names)[~names.duplicated()].reindex(genes, fill_value=-1).to_numpy()
    if (places >= 0).mean() < LEAST_SHARED:
        others = {f"query.var[{key!r}].astype(str)": column.astype(str) for key, column in var.items()}
        others |= {f"query.var_names.str.{case}()": getattr(names.str, case)() for case in ("upper", "capitalize")}
        cures = [code for code, values in others.items() if genes.isin(values).mean() >= LEAST_SHARED]
        raise ValueError(
            f"The query has only {(places >= 0).sum():,} of the model's {len(genes):,} genes, and needs "
            f"{LEAST_SHARED:.0%}. It has {some(names[:3])}, and the model {some(genes[:3])}."
            + "".join(f" Try `query.var_names = {code}`." for code in cures[:1])
        )
    if (places < 0).any():
        logging.getLogger(_keys.LOGGER).info(
            f"The query lacks {(places < 0).sum():,} of the model's genes, which are imputed."
        )
    return places


class Source:
    """A query's counts of one modality, which it may lack, as may any of its cells."""

    def __init__(self, join: Join, query: AnnData, layer: str | None) -> None:
        self._counts = counts = join.counts_in(query, layer)
        self._places = np.full(len(join.genes), -1) if counts is None else _match_genes(join.genes, counts.adata.var)
        self.has = self._places >= 0
        self._halves = counts is not None and join.kind == "atac" and are_reads(counts.sample)

    def read(self, cells: np.ndarray) -> np.ndarray:
        """Return cells × the model's genes, with zeros in those that the query lacks."""
        if self._counts is None:
            return np.zeros((len(cells), len(self.has)), np.float32)
        block = sparse.vstack([block[:, np.maximum(self._places, 0)] for _, block in self._counts.blocks(cells)], "csr")
        return (as_fragments(block) if self._halves else block).toarray() * self.has
