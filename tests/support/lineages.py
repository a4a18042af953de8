"""Populations whose lineages are known, and the scores of fates on them. The flow never sees the labels."""

import numpy as np
import pandas as pd
from fitting import as_cells

from flatscvi import tl


def retention(fates: pd.DataFrame, obs: pd.DataFrame) -> pd.Series:
    """Return, for each lineage but "other", its earlier cells' mean probability of ending in it. Lost is a miss."""
    early = obs["time"] < obs["time"].max()
    names = sorted(set(obs["lineage"][early]) - {"other"})
    return pd.Series({n: fates[n][early & (obs["lineage"] == n)].mean() if n in fates else 0.0 for n in names})


def kept(flow) -> pd.Series:
    return retention(tl.fate_probabilities(flow, "lineage"), flow.adata.obs)


def types(counts: dict[str, list[int]], seed=0, **obs):
    """Unit Gaussians in 10 dimensions, each 6 out along its own axis, with these numbers of cells at times 0, 1, ..."""
    table = np.array(list(counts.values()))
    time, kind = (index.ravel().repeat(table.T.ravel()) for index in np.indices(table.T.shape))
    z = np.random.default_rng(seed).normal(size=(len(time), 10)) + 6 * np.eye(10)[kind]
    return as_cells(z, time.astype(float), lineage=np.array(list(counts))[kind], **obs)


def static(seed=0):
    """Two types that stand still while their shares change."""
    return types({"a": [400, 250, 100], "b": [100, 250, 400]}, seed)


def rare(seed=0):
    """Three types of 30 cells, among 30,000 at each time."""
    return types({"a": [15_000] * 3, "b": [14_910] * 3} | {f"rare {k}": [30] * 3 for k in range(3)}, seed)


def vanishing(seed=0):
    """Four types, of which the last time point lacks one."""
    return types({"a": [150, 150, 200], "b": [150, 150, 200], "c": [150, 150, 200], "other": [150, 150, 0]}, seed)


def drift(seed=0):
    """One long population that moves along itself. A cell's fate is to be past the last time's centre."""
    time = np.repeat(np.arange(4.0), 600)
    z = np.random.default_rng(seed).normal(size=(2400, 5)) * [2, 0.5, 0.5, 0.5, 0.5]
    return as_cells(z + np.outer(1.4 * time, np.eye(5)[0]), time, lineage=np.where(z[:, 0] > 0, "ahead", "behind"))


def brier(fates: pd.DataFrame, obs: pd.DataFrame) -> float:
    """Score the fates of :func:`drift` at its second time."""
    return float(((fates["ahead"] - (obs["lineage"] == "ahead")) ** 2)[obs["time"] == 1].mean())


def mixed(seed=0):
    """Two such populations, 6 apart, that drift along different axes while their shares change."""
    time = np.repeat(np.arange(4.0), 600)
    first = np.tile(np.arange(600) / 600, 4) < np.repeat([0.2, 0.5, 0.8, 0.4], 600)
    along = np.eye(5)[np.where(first, 0, 1)]
    z = np.random.default_rng(seed).normal(size=(2400, 5)) * (0.5 + 1.5 * along) + 1.4 * time[:, None] * along
    return as_cells(z + 6 * np.outer(first, np.eye(5)[2]), time, lineage=np.where(first, "a", "b"))
