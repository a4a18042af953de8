"""The genes, and sets of genes, that a user asks for."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from flatscvi import _keys
from flatscvi._checks import as_list, positions, some


class Features(NamedTuple):
    """Named sums of genes. A single gene is a set of one."""

    names: pd.Index
    members: sparse.csc_array  # all genes × features

    @property
    def genes(self) -> np.ndarray:
        """The positions of the genes that are in any feature."""
        return np.unique(self.members.indices)


def _present(asked: Any, genes: pd.Index, what: str) -> np.ndarray:
    """Return the positions of those genes that the data has. A published list always holds some that it lacks."""
    names = as_list(asked)
    absent = [name for name in names if isinstance(name, str) and name not in genes]
    if not absent or len(absent) == len(names):
        return positions(asked if np.ndim(asked) else names, genes, "genes")
    logging.getLogger(_keys.LOGGER).warning(f"{len(absent):,} of {what} are not in the data: {some(absent)}.")
    return positions([name for name in names if name in genes], genes, "genes")


def read_features(gene_list: Any, genes: pd.Index, lenient: bool = False) -> Features:
    """Read genes, or a mapping from names to sets of them. Sets and ``lenient`` lists may hold absent genes."""
    if isinstance(gene_list, Mapping):
        if not gene_list:
            raise ValueError("No genes were selected.")
        sets = [np.unique(_present(members, genes, f"the genes of {name!r}")) for name, members in gene_list.items()]
        names, found, starts = pd.Index(list(gene_list)), np.concatenate(sets), np.cumsum([0, *map(len, sets)])
    else:
        is_lenient = lenient and gene_list is not None
        found = (
            pd.unique(_present(gene_list, genes, "these genes")) if is_lenient else positions(gene_list, genes, "genes")
        )
        names, starts = genes[found], np.arange(len(found) + 1)
    return Features(names, sparse.csc_array((np.ones(len(found), np.float32), found, starts), (len(genes), len(names))))
