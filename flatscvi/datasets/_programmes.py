"""The simulation's features: what a cell in a given state expresses."""

import numpy as np
from scipy.special import expit, softmax

N_NUISANCE = 3  # axes of variation among cells that don't change with time
FOLLOWS_AT = 0.7  # along a branch, where followers are half on


class Programmes:
    """Log expression as a sum of programmes: maturation, a transient, one for each fate, nuisance and followers."""

    def __init__(self, n_genes: int, n_drivers: int, n_followers: int, rng: np.random.Generator) -> None:
        self.driver = rng.permutation(["A"] * n_drivers + ["B"] * n_drivers + ["none"] * (n_genes - 2 * n_drivers))
        plain = self.driver == "none"
        self.base = np.where(plain, rng.normal(0, 1.4, n_genes), rng.normal(0.5, 0.4, n_genes))
        self.theta = rng.lognormal(1.5, 0.5, n_genes)
        sizes = np.array([2.0, 0.8, 0, 0] + [0.2] * N_NUISANCE)[:, None]
        self.loadings = (
            sizes * rng.normal(size=(len(sizes), n_genes)) * (rng.random((len(sizes), n_genes)) < 0.3) * plain
        )
        self.loadings[2:4] = rng.uniform(1.5, 2.5, n_genes) * (self.driver == np.array([["A"], ["B"]]))
        self.role = np.where(plain, "none", "leader").astype(object)
        if 2 * n_followers > plain.sum():
            raise ValueError(f"`n_followers` is at most {plain.sum() // 2} with {n_genes} genes.")
        self.loadings = np.pad(self.loadings, ((0, 2), (0, 0)))
        for side, genes in enumerate(np.flatnonzero(plain)[: 2 * n_followers].reshape(2, -1)):
            self.driver[genes], self.role[genes] = "AB"[side], "follower"
            self.base[genes], self.loadings[:, genes] = -1, 0
            self.loadings[side - 2, genes] = 3.5

    def express(self, state: np.ndarray, velocity: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each gene's share of a cell's counts, and its rate of change."""
        maturity, branch = state[:, 0], state[:, 1]
        sides = np.column_stack([branch, -branch])
        on, speeds = expit(20 * (sides - FOLLOWS_AT)), [1, -1] * velocity[:, 1:2]
        programmes = np.column_stack(
            [maturity - 0.5, np.sin(np.pi * maturity), np.logaddexp(0, 4 * sides) / 4, state[:, 2:], on]
        )
        rates = np.column_stack(
            [
                velocity[:, 0],
                np.pi * np.cos(np.pi * maturity) * velocity[:, 0],
                expit(4 * sides) * speeds,
                velocity[:, 2:],
                20 * on * (1 - on) * speeds,
            ]
        )
        shares, change = softmax(self.base + offsets + programmes @ self.loadings, axis=1), rates @ self.loadings
        return shares, shares * (change - (shares * change).sum(axis=1, keepdims=True))
