"""How far genes go with fates among like cells, and how far they would by chance.

The statistic is s = Σ w x over cells, where w is a fate's probability and x a gene's log count, both centred within
each stratum. It is compared with two nulls at once, whose first three moments are known exactly:

- The gene is shuffled among the cells. This knows that a gene seen in two cells, or a fate of one, proves little.
- The fates' labels are shuffled and sent back through the chain. Early cells' fates are smooth functions of their genes
  whatever the labels are, and this knows by how much. It is taken over regions of the labelled cells.
"""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from scipy import sparse, special, stats


@dataclass
class Sums:
    """What adds up over strata. Each has a column per gene, or one for all."""

    products: np.ndarray  # s, by fate
    variance: np.ndarray  # of s, if the gene is shuffled
    third: np.ndarray  # its third moment
    fate_squares: np.ndarray
    gene_squares: np.ndarray
    regions: np.ndarray  # s, were each region of the labelled cells a fate
    n_expressing: np.ndarray

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    @classmethod
    def of(cls, blocks: Any, chances: np.ndarray, regions: np.ndarray, weight: np.ndarray) -> Self:
        """Sum one stratum, whose cells count by ``weight``. ``blocks`` yields their places and log counts."""
        total = weight.sum()
        centred = [p - np.outer(weight, p.sum(axis=0) / total) for p in (chances, regions)]
        centred[0][np.abs(centred[0]) < 1e-6] = 0  # a fate that is certain varies only by rounding
        left, found, powers = np.hstack(centred, dtype=np.float32), 0.0, np.zeros((4, 1))
        for part, logged in blocks:
            found = found + (logged.T @ left[part]).T
            data = logged.data.astype(float)
            values = (data, data * data, data * data * data, data > 0)
            moments = [sparse.csr_matrix((v, logged.indices, logged.indptr), logged.shape) for v in values]
            powers = powers + np.array([*(weight[part] @ m for m in moments[:3]), moments[3].sum(axis=0).A1])
        mean, square, cube = powers[:3] / total
        spread, w, n = np.maximum(square - mean**2, 0), centred[0], len(weight)
        return cls(
            products=np.asarray(found)[: w.shape[1]].astype(float),
            variance=np.outer((w**2).sum(axis=0), spread) * n / max(n - 1, 1),
            third=np.outer((w**3).sum(axis=0), cube - 3 * mean * spread - mean**3),
            fate_squares=((1 / weight) @ w**2)[:, None],
            gene_squares=total * spread,
            regions=np.asarray(found)[w.shape[1] :],
            n_expressing=powers[3],
        )

    @property
    def scale(self) -> np.ndarray:
        """What turns s into a correlation, fates × genes."""
        return np.sqrt(np.maximum(self.fate_squares * self.gene_squares, 1e-12))

    def p_values(self, region_sizes: np.ndarray, shares: np.ndarray, extra: np.ndarray | float = 0.0) -> np.ndarray:
        """Return two-sided p-values, fates × genes, given each fate's share of the labels and ``extra`` variance."""
        n, total, share = region_sizes.sum(), self.regions.sum(axis=0), shares[:, None]
        per_cell = self.regions / region_sizes[:, None].astype(np.float32) - total / np.float32(n)
        squares = per_cell * per_cell
        variance = self.variance + extra + share * (1 - share) * (region_sizes @ squares) * n / max(n - 1, 1)
        third = self.third + share * (1 - share) * (1 - 2 * share) * (region_sizes @ (squares * per_cell))
        deviation = np.sqrt(np.maximum(variance, 1e-12))
        z = np.where(self.variance > 1e-12, self.products - share * total, 0) / deviation
        z = np.where(z * self.products > 0, z, 0)
        return np.minimum(1, 2 * _tail(np.abs(z), np.sign(z) * third / deviation**3))

    def circularity(self, seen: np.ndarray) -> np.ndarray:
        """Return the variance of s that comes of clusters' having been found from these same genes, those ``seen``.

        Clusters of pure noise go a little with every gene. The typical gene shows how much, and the squared
        correlations of independent genes can sum to no more than about 1.
        """
        usable = seen & (self.n_expressing >= np.median(self.n_expressing[seen]))
        squares = (self.products[:, usable] / self.scale[:, usable]) ** 2 / stats.chi2.median(1)
        excess = np.median(squares, axis=1) - np.median(self.variance[:, usable] / self.scale[:, usable] ** 2, axis=1)
        return np.clip(excess, 0, 1 / usable.sum())[:, None] * self.scale**2 * seen


def _tail(z: np.ndarray, skew: np.ndarray) -> np.ndarray:
    """Return the chance of exceeding ``z`` standard deviations: a gamma's, if the skew is that way, or a normal's."""
    p, skewed = special.ndtr(-z), (skew > 0.02) & (z > 1)
    shape = 4 / skew[skewed] ** 2
    p[skewed] = np.maximum(p[skewed], special.gammaincc(shape, shape + z[skewed] * np.sqrt(shape)))
    return p


def disagreement(samples: list[Sums]) -> list[np.ndarray]:
    """Return how far each replicate of one time point is from its share of s. They are zero for a lone one."""
    squares, products = sum(s.fate_squares for s in samples), sum(s.products for s in samples)
    shares = [s.fate_squares / np.maximum(squares, 1e-30) for s in samples]
    return [
        (s.products - f * products) / np.sqrt(np.maximum(1 - f, 1e-6)) for s, f in zip(samples, shares, strict=True)
    ]
