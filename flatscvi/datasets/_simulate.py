"""A branching time course of counts, with the truth about every cell."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from flatscvi._checks import fits_in_memory, non_negative, whole
from flatscvi._io import as_mudata
from flatscvi.datasets import _branching
from flatscvi.datasets._clones import barcodes, deal_clones
from flatscvi.datasets._programmes import N_NUISANCE, Programmes

LEAD = 0.2  # of the course, by which chromatin is ahead of the genes, and protein behind
ATAC_DEPTH, ATAC_PER_PEAK, PER_PROTEIN = 300, 0.025, 20  # counts in a cell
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
    n_peaks: int = 0,
    n_proteins: int = 0,
    seed: int | None = 0,
) -> AnnData | MuData:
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
    n_peaks, n_proteins
        Add ATAC, which shows a cell's state a fifth of the course before its genes do, and protein, which shows it as
        much later. A cell's chromatin then says more of its fate than its genes can.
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

    With peaks or proteins, that is the modality ``"rna"`` of a MuData, beside ``"atac"`` and ``"protein"``. The MuData
    has the ``obs``, and each modality its ``var["driver"]``.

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
    genes = Programmes(n_genes, max(2, min(20, n_genes // 15)), whole("n_followers", n_followers, 0), rng)
    if non_negative("barcoded", barcoded) > 1:
        raise ValueError(f"`barcoded` is a share of the cells, from 0 to 1, and not {barcoded}.")
    design = {"arms": arms or {"": 0.0}, "n_samples": whole("n_samples", n_samples), "barcoded": barcoded}
    further = {"atac": ("peak", n_peaks, LEAD), "protein": ("protein", n_proteins, -LEAD)}
    further = {name: (kind, whole(f"n_{kind}s", n, 10), lead) for name, (kind, n, lead) in further.items() if n}
    obs, state, velocity, shifted = _cells(
        n_cells, days, growth, rng, [lead for *_, lead in further.values()], **design
    )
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
    parts = {name: _further(kind, n, obs, shifted[lead], rng) for name, (kind, n, lead) in further.items()}
    return as_mudata({"rna": adata} | parts, adata.obs, uns=adata.uns) if parts else adata


def _cells(
    n_cells: int,
    days: np.ndarray,
    growth: float,
    rng: np.random.Generator,
    leads: list[float],
    *,
    arms: Any,
    n_samples: Any,
    barcoded: Any,
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray, dict[float, np.ndarray]]:
    """Return the cells, their states and velocities, and their states after each of the ``leads``."""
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
    others, shifting = {lead: np.zeros(n_cells) for lead in leads}, rng.spawn(1)[0]
    for number, push in enumerate(np.repeat(list(arms.values()), n_samples)):
        truth = _branching.solve(push + 0.05 * rng.normal(), growth * span)
        for k in np.unique(point[sample == number]):
            rows = np.flatnonzero((sample == number) & (point == k))
            step = steps[rows[0]]
            branch = rng.choice(grid, len(rows), p=truth.density[step]) + rng.uniform(-0.01, 0.01, len(rows))
            state[rows, 1], fate[rows] = branch, np.interp(branch, grid, truth.fate[step])
            velocity[rows, 1] = np.interp(branch, grid, truth.velocity[step]) / span
            for lead, other in others.items():
                then = int(np.clip(step + round(lead * _branching.N_STEPS), 0, _branching.N_STEPS))
                if lead < 0:
                    other[rows] = truth.ancestors(branch, steps[rows], np.full(len(rows), then), shifting)
                else:
                    other[rows] = truth.descendants(branch, step, then, shifting)
                    fate[rows] = np.interp(other[rows], grid, truth.fate[then])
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
    shifted = {lead: np.column_stack([state[:, 0] + lead, other, state[:, 2:]]) for lead, other in others.items()}
    return pd.DataFrame(columns, index=[f"cell_{i}" for i in range(n_cells)]), state, velocity, shifted


def _further(kind: str, n_features: int, obs: pd.DataFrame, state: np.ndarray, rng: np.random.Generator) -> AnnData:
    """Return peaks or proteins, of cells whose chromatin or surface is in these states."""
    features = Programmes(n_features, max(2, n_features // 10), 0, rng)
    depth = max(ATAC_DEPTH, ATAC_PER_PEAK * n_features) if kind == "peak" else PER_PROTEIN * n_features
    sizes, blocks = depth * rng.lognormal(0, 0.4, (len(obs), 1)), []
    for rows in np.array_split(np.arange(len(obs)), -(-len(obs) * n_features // CHUNK_ENTRIES)):
        means = sizes[rows] * features.express(state[rows], 0 * state[rows], np.zeros(1))[0]
        means = means if kind == "peak" else rng.gamma(features.theta, means / features.theta)
        blocks.append(sparse.csr_matrix(rng.poisson(means).astype(np.float32)))
    var = pd.DataFrame({"driver": pd.Categorical(features.driver)}, [f"{kind}_{k}" for k in range(n_features)])
    return AnnData(sparse.vstack(blocks, format="csr"), obs[[]], var)
