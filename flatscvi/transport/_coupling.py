"""Optimal transport between two small populations. POT is imported late, because it loads every array library."""

import numpy as np
from scipy import sparse

MAX_ITERATIONS = 50_000_000  # POT's default stops early from about 2,000 × 2,000
BLUR = 0.1  # entropic regularisation, as a share of the relaxation
CENTRING_ROUNDS = 2
MAX_SINKHORN_STEPS = 2000
MASS_TOLERANCE = 3e-4  # of the mass that one step moves
LEAST_MASS = 1e-3  # relative to the mean: a dying cell must still have somewhere to go


def exact_plan(cost: np.ndarray, source: np.ndarray | None = None) -> np.ndarray:
    """Return the optimal plan from the masses ``source`` (by default equal) to equal masses. It sums to 1."""
    import ot

    if not np.isfinite(cost).all():  # POT would report a distance of 0
        raise ValueError("The transport cost holds NaN or infinite values.")
    n, m = cost.shape
    source = np.full(n, 1 / n) if source is None else source / source.sum()
    plan, log = ot.emd(source, np.full(m, 1 / m), cost / (cost.max() or 1), numItermax=MAX_ITERATIONS, log=True)
    if log["result_code"] != 1:
        raise RuntimeError(f"Exact optimal transport of {n:,} × {m:,} cells did not converge: {log['warning']}")
    return plan


def relaxed_marginal(x0: np.ndarray, x1: np.ndarray, prior: np.ndarray, relaxation: float) -> np.ndarray:
    """Return the share of ``x1`` that descends from each cell of ``x0``.

    Every later cell has an ancestor, but the earlier cells' masses may leave ``prior`` at a cost of ``relaxation`` ×
    KL, in units of the mean squared distance between cells. Both populations are centred first, with the fitted
    masses. Otherwise a plain drift would be read as growth of the cells in front.
    """
    prior = prior / prior.sum()
    x0, x1 = x0 - prior @ x0, x1 - x1.mean(axis=0)
    unit = relaxation * ((x0.var(axis=0).sum() + x1.var(axis=0).sum()) or 1.0)
    # Terms of one later cell alone don't move the optimum, and nor does a floor against underflow.
    gain = (2 * x0 @ x1.T - np.square(x0).sum(axis=1, keepdims=True)) / (unit * BLUR)
    kernel = np.exp(np.maximum(gain - gain.max(axis=0), -200))
    rows, mass = prior, prior
    for _ in range(CENTRING_ROUNDS):
        # Moving x0 adds a term of each earlier cell alone to the cost, which is the same as tilting its prior.
        tilt = x0 @ (mass @ x0) * 2 / (unit * (1 + BLUR))
        rows, mass = _sinkhorn(kernel, prior * np.exp(np.maximum(tilt - tilt.max(), -100)), rows)
    mass = np.maximum(mass, LEAST_MASS / len(mass))
    return mass / mass.sum()


def _sinkhorn(kernel: np.ndarray, prior: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row scaling and row sums of the plan with equal columns and relaxed rows (Chizat et al. 2018).

    POT's solver waits for the scalings' common factor to settle, which takes most of its time and moves no mass.
    """
    previous = np.zeros_like(prior)
    for _ in range(MAX_SINKHORN_STEPS):
        reach = kernel @ (1 / (rows @ kernel)) / kernel.shape[1]
        if np.abs((mass := rows * reach) - previous).sum() < MASS_TOLERANCE:
            return rows, mass
        rows, previous = prior * reach ** (-1 / (1 + BLUR)), mass
    raise RuntimeError("Unbalanced optimal transport did not converge. Try `unbalanced=False`.")


def draw_partners(plan: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a column for each of ``rows``, in proportion to that row of the plan."""
    row, column = np.divmod(np.flatnonzero(plan > 0), plan.shape[1])
    ends = np.cumsum(plan[row, column] / plan.sum(axis=1)[row])  # row i covers (i, i + 1]
    return column[np.searchsorted(ends, rows + rng.uniform(1e-6, 1 - 1e-6, len(rows)))]


def systematic_sample(weights: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """Draw ``n`` positions in proportion to ``weights``, with as few repeats as that allows."""
    order = rng.permutation(len(weights))
    ends = np.cumsum(weights[order])
    return rng.permutation(
        order[np.searchsorted(ends, (np.arange(n) + rng.uniform(0.01, 0.99)) / max(n, 1) * ends[-1])]
    )


def balance(links: sparse.csr_array, source: np.ndarray, n_rounds: int) -> sparse.csr_array:
    """Scale a sparse matrix until its rows sum to ``source`` and its columns are near equal (Sinkhorn's iteration).

    The rounds are few on purpose: they correct sampling noise, without forcing mass through rare stray links.
    """
    rows = source / links.sum(axis=1)
    for _ in range(n_rounds):
        columns = 1 / (rows @ links)
        rows = source / (links @ columns)
    return sparse.csr_array(links * rows[:, None] * columns)
