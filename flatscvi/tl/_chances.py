"""Cells' chances of each fate, and what their chances would be under any other labelling of the final cells."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.cluster import KMeans

from flatscvi.lineage import Lineage
from flatscvi.tl._outcomes import Fates

N_REGIONS, N_HEIRS, N_KINDS, REGION_CELLS = 48, 48, 200, 5000
IN_PLAY = 0.1  # the chance of one of two fates, from which a cell could take either
COMMITTED = 0.99  # the chance of one fate


@dataclass(frozen=True)
class Chances:
    """Each cell's chances of the fates, and of small regions of the labelled cells, which define the fates."""

    fates: np.ndarray
    likeliest: np.ndarray  # the chance of a cell's likeliest outcome
    weight: np.ndarray  # how much a cell counts: its chance of either of a pair, or else 1
    regions: np.ndarray
    sizes: np.ndarray  # cells in each fate
    region_sizes: np.ndarray

    @classmethod
    def of(cls, found: Fates, lineages: list[Lineage], is_pair: bool) -> Self:
        """Follow the chains. With ``is_pair``, only the first two fates count."""
        outcomes, n_fates = found.probabilities(lineages), 2 if is_pair else len(found.asked)
        reached = np.isin(np.arange(len(outcomes)), np.concatenate([lineage.course.rows for lineage in lineages]))
        codes = np.where(reached, found.codes, -1)
        labelled = np.flatnonzero((codes >= 0) & (codes < (2 if is_pair else np.inf)))
        if not len(labelled):
            raise ValueError("No cell of this arm has these fates.")
        region = _regions(found, lineages, labelled)
        as_regions = np.where(codes >= 0, n := region.max() + 1, -1)
        as_regions[labelled] = region
        regions = replace(found, columns=pd.RangeIndex(n + 2), codes=as_regions).probabilities(lineages)[:, :n]
        weight = outcomes[:, :2].sum(axis=1) if is_pair else np.ones(len(codes))
        likeliest = (outcomes[:, :2] if is_pair else outcomes).max(axis=1) / np.maximum(weight, 1e-30)
        sizes = np.bincount(codes[labelled], minlength=n_fates)[:n_fates]
        return cls(outcomes[:, :n_fates], likeliest, weight, regions, sizes, np.bincount(region))

    def in_play(self, uncommitted: bool) -> np.ndarray:
        """Return which cells could take the fates and, if asked, have not yet taken one."""
        return (self.weight >= IN_PLAY) & (self.likeliest < (COMMITTED if uncommitted else np.inf))


def _neighbourhoods(x: np.ndarray, n: int) -> np.ndarray:
    fitted = np.unique(x[:: 1 + len(x) // REGION_CELLS], axis=0)
    return KMeans(min(n, len(fitted)), n_init=1, max_iter=10, random_state=0).fit(fitted).predict(x)


def _inheritance(found: Fates, lineage: Lineage, kind: np.ndarray) -> np.ndarray:
    """Return, for each final cell, the largest share of any one ``kind`` of cell whose fate its label decides."""
    sources = {}
    for k, totals in found.offspring(lineage).items():
        own = kind[lineage.course.populations[k]]
        shares = 1 / (totals.sum(axis=1) * np.bincount(kind)[own])
        sources[k] = sparse.csr_array((shares, (range(len(own)), own)), (len(own), kind.max() + 1))
    largest, end = np.zeros(len(kind)), max(sources)
    largest[lineage.course.populations[end]] = lineage.follow(sources, end, forward=True).cells.max(axis=1)
    return largest


def _regions(found: Fates, lineages: list[Lineage], labelled: np.ndarray) -> np.ndarray:
    """Group neighbouring cells, whose ancestors are alike. The last heirs of a lineage each stand alone."""
    x = lineages[0].experiment.x
    region, kind = _neighbourhoods(x[labelled], N_REGIONS), _neighbourhoods(x, N_KINDS)
    inheritance = sum(_inheritance(found, lineage, kind)[labelled] for lineage in lineages)
    # In a fate of a few cells, even a lesser heir decides which genes go with it.
    in_its_fate = inheritance / np.bincount(found.codes[labelled])[found.codes[labelled]]
    heirs = np.unique(np.argsort([-inheritance, -in_its_fate], kind="stable")[:, :N_HEIRS])
    region[heirs] = N_REGIONS + np.arange(len(heirs))
    return np.unique(region, return_inverse=True)[1]
