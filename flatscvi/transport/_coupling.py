"""Optimal transport between two small populations. POT is imported late, because it loads every array library."""

import warnings

import numpy as np
from scipy import sparse

MAX_ITERATIONS = 50_000_000  # POT's default stops early from about 2,000 × 2,000
BLUR = 0.1  # entropic regularisation, as a share of the relaxation
CENTRING_ROUNDS = 2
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
    import ot
    from scipy.spatial.distance import cdist

    prior, x1 = prior / prior.sum(), x1 - x1.mean(axis=0)
    target, blur, mass = np.full(len(x1), 1 / len(x1)), BLUR * relaxation, prior
    unit = (x0.var(axis=0).sum() + x1.var(axis=0).sum()) or 1.0
    for _ in range(CENTRING_ROUNDS):
        cost = cdist(x0 - mass @ x0, x1, "sqeuclidean") / (unit * blur)
        cost = np.minimum(cost - cost.min(axis=0), 200)  # neither step moves the optimum; both prevent underflow
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # judged by the mass below
            plan = ot.unbalanced.sinkhorn_unbalanced(
                prior, target, cost, 1.0, (1 / BLUR, np.inf), numItermax=2000, stopThr=1e-3
            )
        if not np.allclose(plan.sum(axis=0), target, rtol=0.01, atol=0):
            raise RuntimeError("Unbalanced optimal transport did not converge. Try `unbalanced=False`.")
        mass = plan.sum(axis=1)
    mass = np.maximum(mass, LEAST_MASS / len(mass))
    return mass / mass.sum()


def draw_partners(plan: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a column for each of ``rows``, in proportion to that row of the plan."""
    row, column = np.nonzero(plan > 0)
    ends = np.cumsum(plan[row, column] / plan.sum(axis=1)[row])  # row i covers (i, i + 1]
    return column[np.searchsorted(ends, rows + rng.uniform(1e-6, 1 - 1e-6, len(rows)))]


def systematic_sample(weights: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """Draw ``n`` positions in proportion to ``weights``, with as few repeats as that allows."""
    order = rng.permutation(len(weights))
    ends = np.cumsum(weights[order])
    return rng.permutation(
        order[np.searchsorted(ends, (np.arange(n) + rng.uniform(0.01, 0.99)) / max(n, 1) * ends[-1])]
    )


def balance(links: sparse.csr_array, source: np.ndarray, n_rounds: int = 10) -> sparse.csr_array:
    """Scale a sparse matrix until its rows sum to ``source`` and its columns are near equal (Sinkhorn's iteration).

    The rounds are few on purpose: they correct sampling noise, without forcing mass through rare stray links.
    """
    rows = source / links.sum(axis=1)
    for _ in range(n_rounds):
        columns = 1 / (rows @ links)
        rows = source / (links @ columns)
    return sparse.csr_array(links * rows[:, None] * columns)
