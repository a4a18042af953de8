"""Optimal transport between two small populations. POT is imported late, because it loads every array library."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

MAX_ITERATIONS = 50_000_000  # POT's default stops early from about 2,000 × 2,000
BLUR = 0.1  # of a relaxed plan: its entropic regularisation, as a share of the price
RELAXED_ROUNDS = 300  # each shrinks the error by 1 + BLUR, at least


class ExactPlan(NamedTuple):
    """An optimal plan, which sums to 1, and its dual potentials."""

    plan: sparse.coo_array
    row_potential: np.ndarray
    column_potential: np.ndarray


def solve_exact(cost: np.ndarray, source: np.ndarray | None = None, target: np.ndarray | None = None) -> ExactPlan:
    """Solve optimal transport between masses, by default equal. An infinite cost bars a pair, as far as it can be."""
    import ot

    if np.isnan(cost).any():  # POT would report a distance of 0
        raise ValueError("The transport cost holds NaN.")
    scale = cost.max(where=cost < np.inf, initial=0) or 1
    masses = [np.ones(n) if mass is None else mass for mass, n in zip((source, target), cost.shape, strict=True)]
    a, b = (mass / mass.sum() for mass in masses)
    plan, log = ot.emd(a, b, np.minimum(cost / scale, 100), numItermax=MAX_ITERATIONS, log=True)
    if log["result_code"] != 1:
        raise RuntimeError(
            f"Exact optimal transport of {len(a):,} × {len(b):,} cells did not converge: {log['warning']}"
        )
    return ExactPlan(sparse.coo_array(plan), scale * log["u"], scale * log["v"])


def blurred_plan(cost: np.ndarray, exact: ExactPlan, blur: float, n_rounds: int) -> np.ndarray:
    """Return the entropic plan, ∝ exp(−cost / blur), with the masses of the ``exact`` one.

    Sinkhorn's iteration starts from the exact potentials, so it neither underflows nor crawls when the blur is small.
    """
    a, b = exact.plan.sum(axis=1), exact.plan.sum(axis=0)
    slack = cost - exact.row_potential[:, None] - exact.column_potential
    slack -= slack.min(axis=1, keepdims=True)
    slack -= slack.min(axis=0)
    kernel = np.exp(-np.minimum(slack / blur, 60)) * (cost < np.inf)
    columns = b
    for _ in range(n_rounds):
        rows = a / (kernel @ columns)
        columns = b / (rows @ kernel)
    return rows[:, None] * kernel * columns


def relaxed_plan(cost: np.ndarray, prior: np.ndarray, target: np.ndarray, price: float, most: np.ndarray) -> np.ndarray:
    """Return the plan to ``target`` whose row sums may leave ``prior``, at ``price`` × KL (Chizat et al. 2018).

    A row's sum exceeds ``most`` only for columns that no other row can serve. A column whose costs are all infinite
    stays empty, which POT's solver can't do.
    """
    least = cost.min(axis=0, where=cost < np.inf, initial=np.finfo(float).max)
    kernel = np.exp(-np.minimum((cost - least) / (price * BLUR), 200)) * (cost < np.inf)
    rows = prior
    for _ in range(RELAXED_ROUNDS):
        reach = np.maximum(kernel @ (target / np.maximum(rows @ kernel, 1e-200)), 1e-100)
        rows = np.maximum(np.minimum(prior * reach ** (-1 / (1 + BLUR)), most / reach), 1e-100)
    return rows[:, None] * kernel * (target / np.maximum(rows @ kernel, 1e-200))


def draw_partners(plan: sparse.sparray, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a column for each of ``rows``, in proportion to that row of the plan, which must not be empty."""
    plan = sparse.csr_array(plan)
    row = np.repeat(np.arange(plan.shape[0]), np.diff(plan.indptr))
    ends = np.cumsum(plan.data / plan.sum(axis=1)[row])  # each row that is not empty covers a length of 1
    starts = np.append(0, ends)[plan.indptr[rows]]
    return plan.indices[np.searchsorted(ends, starts + rng.uniform(1e-6, 1 - 1e-6, len(rows)))]


def systematic_sample(weights: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """Draw ``n`` positions in proportion to ``weights``, with as few repeats as that allows."""
    order = rng.permutation(len(weights))
    ends = np.cumsum(weights[order])
    return rng.permutation(
        order[np.searchsorted(ends, (np.arange(n) + rng.uniform(0.01, 0.99)) / max(n, 1) * ends[-1])]
    )
