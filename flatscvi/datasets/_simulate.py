"""A branching time course of counts, with the truth about every cell."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.special import expit, softmax

from flatscvi._checks import fits_in_memory, non_negative, whole
from flatscvi.datasets import _branching
from flatscvi.datasets._clones import barcodes, deal_clones

N_NUISANCE = 3  # axes of variation among cells that don't change with time
FOLLOWS_AT = 0.7  # along a branch, where followers are half on
CHUNK_ENTRIES = 2_000_000


def simulate(
    n_cells: int = 3000,
    n_genes: int = 500,
    times: Sequence[float] = (0, 1, 2, 3, 4.5, 6, 8),
    *,
    depth: float | None = None,
    growth: float = 0.0,
    arms: Mapping[str, float] | None = None,
    n_samples: int = 4,
    n_followers: int = 0,
    barcoded: float = 0.0,
    seed: int | None = 0,
) -> AnnData:
    """Simulate progenitors that mature and choose between two fates, sequenced at uneven times and depths.

    Parameters
    ----------
    n_cells, n_genes
        Size of the data.
    times
        Collection times, in days.
    depth
        Median total count of a cell. By default 0.8 per gene, which leaves about two thirds of the entries zero.
    growth
        Log growth per day of cells on branch A. Those on B don't divide.
    arms
        Each arm's name and its push towards fate A, such as ``{"control": 0, "treated": 0.5}``. The first time point
        comes before treatment and is labelled with the first arm.
    n_samples
        Replicates in each arm. They differ slightly in expression and in their leaning to a fate.
    n_followers
        Genes for each fate that turn on, strongly, only once a cell has chosen it. The other drivers lead the choice.
    barcoded
        The share of cells that have a lineage barcode. Most clones have one to three cells, and 2% collide.
    seed
        Seed of everything.

    Returns
    -------
    Negative-binomial counts in ``X`` and ``layers["counts"]``, and

    - ``obs``: ``day``, ``cell_type``, ``sample``, ``condition`` (with arms), ``clone`` (with barcodes), and the truth:
      ``fate``, ``fate_probability`` (of A) and ``true_growth_rate``.
    - ``obsm``: ``true_state`` (maturity, branch, and nuisance axes) and its ``true_velocity`` per day.
    - ``var["driver"]``: the fate that a gene drives, or ``"none"``; and ``var["role"]``: ``"leader"``,
      ``"follower"`` or ``"none"``.
    - ``varm["true_velocity"]``: genes × times, the mean change per day of a cell's expected counts, at the median
      total count.
    - ``uns["time_unit"]``: ``"days"``.

    Examples
    --------
    >>> adata = datasets.simulate(n_cells=300, n_genes=50, times=(0, 2, 5), arms={"control": 0, "treated": 0.5})
    >>> adata.shape
    (300, 50)
    >>> adata.obs["day"].unique().tolist()
    [0.0, 2.0, 5.0]
    >>> adata.obs["condition"].cat.categories.tolist()
    ['control', 'treated']
    """
    days = np.unique(np.asarray(times, dtype=float))
    if len(days) < 2 or not np.isfinite(days).all():
        raise ValueError("`times` must hold at least two different finite times.")
    n_cells, n_genes = whole("n_cells", n_cells, len(days)), whole("n_genes", n_genes, 10)
    fits_in_memory((n_cells, n_genes), 4, "Simulate fewer cells or genes.")
    depth = 0.8 * n_genes if depth is None else non_negative("depth", depth)
    rng = np.random.default_rng(seed)
    genes = _Genes(n_genes, whole("n_followers", n_followers, 0), rng)
    if non_negative("barcoded", barcoded) > 1:
        raise ValueError(f"`barcoded` is a share of the cells, from 0 to 1, and not {barcoded}.")
    design = {"arms": arms or {"": 0.0}, "n_samples": whole("n_samples", n_samples), "barcoded": barcoded}
    obs, state, velocity = _cells(n_cells, days, growth, rng, **design)
    sample_effects = 0.05 * rng.normal(size=(len(obs["sample"].cat.categories), n_genes))
    sizes = depth * rng.lognormal(0, 0.4, n_cells) * rng.lognormal(0, 0.1, len(days))[np.searchsorted(days, obs["day"])]

    blocks, gene_velocity = [], np.zeros((len(days), n_genes))
    for rows in np.array_split(np.arange(n_cells), -(-n_cells * n_genes // CHUNK_ENTRIES)):
        shares, change = genes.express(
            state[rows], velocity[rows], sample_effects[obs["sample"].cat.codes.to_numpy()[rows]]
        )
        counts = rng.poisson(rng.gamma(genes.theta, sizes[rows, None] * shares / genes.theta))
        counts[counts.sum(axis=1) == 0, genes.base.argmax()] = 1  # an empty droplet would not have been called a cell
        blocks.append(sparse.csr_matrix(counts.astype(np.float32)))
        gene_velocity += (obs["day"].to_numpy()[rows] == days[:, None]) @ change

    labels = {"driver": pd.Categorical(genes.driver), "role": pd.Categorical(genes.role)}
    var = pd.DataFrame(labels, index=[f"gene_{g}" for g in range(n_genes)])
    adata = AnnData(sparse.vstack(blocks, format="csr"), obs=obs if arms else obs.drop(columns="condition"), var=var)
    adata.layers["counts"] = adata.X.copy()
    adata.obsm["true_state"], adata.obsm["true_velocity"] = state, velocity
    median_total = np.median(np.asarray(adata.X.sum(axis=1)))
    adata.varm["true_velocity"] = median_total * gene_velocity.T / obs["day"].value_counts().loc[days].to_numpy()
    adata.uns["time_unit"] = "days"
    return adata


def _cells(
    n_cells: int, days: np.ndarray, growth: float, rng: np.random.Generator, *, arms: Any, n_samples: Any, barcoded: Any
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    span, grid = np.ptp(days), _branching.GRID
    shares = np.cumsum(rng.uniform(0.7, 1.3, len(days)))
    point = np.sort(
        np.append(np.arange(len(days)), np.searchsorted(shares, np.linspace(0, shares[-1], n_cells - len(days))))
    )
    progress = (days[point] - days[0]) / span
    arm = np.where(point == 0, 0, rng.integers(len(arms), size=n_cells))
    sample = arm * n_samples + rng.integers(n_samples, size=n_cells)

    state = np.column_stack([progress + 0.04 * rng.normal(size=n_cells), rng.normal(size=(n_cells, 1 + N_NUISANCE))])
    velocity, fate = np.zeros_like(state), np.zeros(n_cells)
    velocity[:, 0] = 1 / span
    steps, clone, tagging = np.round(progress * _branching.N_STEPS).astype(int), np.full(n_cells, -1), rng.spawn(1)[0]
    for number, push in enumerate(np.repeat(list(arms.values()), n_samples)):
        truth = _branching.solve(push + 0.05 * rng.normal(), growth * span)
        for k in np.unique(point[sample == number]):
            rows = np.flatnonzero((sample == number) & (point == k))
            step = steps[rows[0]]
            branch = rng.choice(grid, len(rows), p=truth.density[step]) + rng.uniform(-0.01, 0.01, len(rows))
            state[rows, 1], fate[rows] = branch, np.interp(branch, grid, truth.fate[step])
            velocity[rows, 1] = np.interp(branch, grid, truth.velocity[step]) / span
        if len(rows := np.flatnonzero((sample == number) & (tagging.random(n_cells) < barcoded))):
            own = deal_clones(truth, state[rows, 1], steps[rows], np.unique(steps), tagging)
            clone[rows] = clone.max() + 1 + own
            state[rows, 2:] = state[rows[np.unique(own, return_index=True)[1]], 2:][own]  # sisters inherit these

    committed = (np.abs(state[:, 1]) > 0.5) | (point == len(days) - 1)
    fate = np.where(point == len(days) - 1, state[:, 1] > 0, fate)
    names = np.array([f"{name}_{k + 1}" if name else f"sample_{k + 1}" for name in arms for k in range(n_samples)])
    columns = {
        "day": days[point],
        "cell_type": pd.Categorical(np.where(committed, np.where(state[:, 1] > 0, "A", "B"), "progenitor")),
        "condition": pd.Categorical(np.array(list(arms))[arm]),
        "sample": pd.Categorical(names[sample]),
        "fate": pd.Categorical(np.where(rng.random(n_cells) < fate, "A", "B")),
        "fate_probability": fate,
        "true_growth_rate": _branching.growth_rate(state[:, 1], growth),
    } | ({"clone": barcodes(clone, tagging)} if barcoded else {})
    return pd.DataFrame(columns, index=[f"cell_{i}" for i in range(n_cells)]), state, velocity


class _Genes:
    """Log expression as a sum of programmes: maturation, a transient, one for each fate, nuisance and followers."""

    def __init__(self, n_genes: int, n_followers: int, rng: np.random.Generator) -> None:
        n_drivers = max(2, min(20, n_genes // 15))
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
