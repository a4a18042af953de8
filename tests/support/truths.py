"""Simulations whose truth is known, and how near the flow comes. Tests bound the figures, and benchmarks print them."""

import numpy as np
import pandas as pd
from fitting import as_cells, fit_flow, fit_vae
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict

from flatscvi import datasets, metrics, tl


def many_times(n_cells: int, n_times: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the simulation's true states, mixed into 10 dimensions, with their times and clusters."""
    adata, rng = datasets.simulate(n_cells, 10, np.arange(n_times)), np.random.default_rng(0)
    z = (adata.obsm["true_state"] * [6, 2, 0.5, 0.5, 0.5]) @ np.linalg.qr(rng.normal(size=(10, 5)))[0].T
    z = z + 0.2 * rng.normal(size=z.shape)
    return (z - z.mean(axis=0)) / z.std(), adata.obs["day"].to_numpy(), adata.obs["cell_type"].to_numpy(str)


def relative_error(found, truth) -> float:
    return float(np.linalg.norm(found - truth, axis=-1).mean() / np.linalg.norm(truth, axis=-1).mean())


def drift(model=None) -> dict:
    """A Gaussian cloud at a constant velocity, sampled at uneven times."""
    time, velocity = np.repeat([0, 0.5, 2, 3, 7], 600), np.array([1.0, -0.5, 0.25, 0])
    z = time[:, None] * velocity + 0.4 * np.random.default_rng(0).normal(size=(len(time), 4))
    return {
        "velocity error per cell": relative_error(fit_flow(as_cells(z, time), model=model).get_velocity(), velocity)
    }


def second_sample(model=None) -> dict:
    """Daily samples of a cloud on a curve, with and without another one an hour after day 2."""
    time = np.repeat([0, 1, 2, 3, 4, 2 + 1 / 24], 500)
    z = np.column_stack([time, 0.2 * time**2, 0 * time]) + 0.4 * np.random.default_rng(0).normal(size=(len(time), 3))
    daily = fit_flow(as_cells(z[:2500], time[:2500]), model=model).get_velocity()
    both = fit_flow(as_cells(z, time), model=model).get_velocity()
    return {
        "change of velocities": relative_error(both[:2500], daily),
        "change at day 2": relative_error(both[1000:1500], daily[1000:1500]),
    }


def doubling(prior=True) -> dict:
    """Two separate lineages that drift side by side, while one doubles at each step."""
    rng, time = np.random.default_rng(0), np.repeat(np.arange(4.0), 800)
    grows = np.tile(np.arange(800) / 800, 4) < 2**time / (2**time + 2)
    z = np.column_stack([time, 4.0 * grows]) + 0.3 * rng.normal(size=(len(time), 2))
    flow = fit_flow(as_cells(z, time, rate=np.log(2) * grows), growth_key="rate" if prior else None)
    rate, between = flow.get_growth_rate(), np.array([0.5, 1.5, 2.5])
    shares = [(flow.sample(t, 4000)[:, 1] > 2).mean() for t in between]
    return {
        "crossing over": float(((flow.transport(z[:800], 0, 3)[:, 1] > 2) != grows[:800]).mean()),
        "composition error": float(np.abs(shares - 2**between / (2**between + 2)).max()),
        "growth difference / log 2": float((rate[grows].mean() - rate[~grows].mean()) / np.log(2)),
    }


def parting_arms() -> dict:
    """Two arms share day 0 and move alike until day 1. Then the treated one turns, and skips day 2."""
    time = np.repeat([0, 1, 2, 3, 1, 3], 500).astype(float)
    arm = np.repeat(["untreated", "control", "control", "control", "treated", "treated"], 500)
    centre = np.column_stack([time, np.where(arm == "treated", 1, -1) * np.maximum(time - 1, 0)])
    z = centre + 0.3 * np.random.default_rng(0).normal(size=centre.shape)
    flow = fit_flow(as_cells(z, time, arm=arm), condition_key="arm")
    steps = {"control": [3, -2], "treated": [3, 2]}
    return {
        f"{a} error": relative_error(flow.transport(z[:500], 0, 3, a) - z[:500], np.array(s)) for a, s in steps.items()
    }


def long_course() -> dict:
    """The first of 39 time points, pushed through all the others."""
    z, time, _ = many_times(39_000, 39)
    first, last = z[time == 0][:500], z[time == 38]
    pushed = fit_flow(as_cells(z, time)).transport(first, 0, 38)
    return {
        "W1 / W1 without moving": metrics.wasserstein(pushed, last, 1) / metrics.wasserstein(first, last, 1),
        "spread / true spread": float(np.sqrt(pushed.var(axis=0).sum() / last.var(axis=0).sum())),
    }


def score_fates(flow, adata, best=None) -> dict:
    found = tl.fate_probabilities(flow, "cell_type")["A"].to_numpy()
    obs = adata.obs
    early, outcome = obs["day"] < obs["day"].max(), obs["fate"] == "A"
    best = obs["fate_probability"] if best is None else best
    means = pd.Series(found).groupby(obs["day"].to_numpy()).mean()
    return {
        "graded share": float(((found > 0.05) & (found < 0.95))[early].mean()),
        "AUROC short of the best": roc_auc_score(outcome[early], best[early])
        - roc_auc_score(outcome[early], found[early]),
        "Brier over the best": float(((found - outcome) ** 2 - (best - outcome) ** 2)[early].mean()),
        "composition error": float((means - outcome[~early].mean()).abs().max()),
    }


def bifurcation() -> dict:
    """The simulation's noisy fate decision, given the cells' true maturity and branch."""
    adata = datasets.simulate(5000, 10)
    adata.obsm["X_flatscvi"] = adata.obsm["true_state"][:, :2] * [3, 1]
    return score_fates(fit_flow(adata, "day"), adata)


def from_counts(adata=None, vae=None, flow=None) -> dict:
    """The whole job on the default simulation."""
    if adata is None:
        adata = datasets.simulate()
        vae = fit_vae(adata)
        flow = fit_flow(adata, "day")
    found = tl.gene_velocity(flow, vae).groupby(adata.obs["day"].to_numpy()).mean().to_numpy()
    pairs = list(zip(adata.varm["true_velocity"].T, found, strict=True))
    slopes = [np.polyfit(*pair, 1)[0] for pair in pairs]
    top = tl.driver_genes(flow, vae, "cell_type").query("rank <= 10")
    is_driver = adata.var["driver"].astype(str)[top["gene"]].to_numpy() == top["fate"].to_numpy()
    # Counts measure a state with noise, so the fair bar is a classifier that is told the fates and sees the latent.
    day, outcome, taught = adata.obs["day"].to_numpy(), (adata.obs["fate"] == "A").to_numpy(), np.zeros(adata.n_obs)
    for rows in (day == t for t in np.unique(day)):
        z = adata.obsm["X_flatscvi"][rows]
        taught[rows] = cross_val_predict(LogisticRegression(), z, outcome[rows], method="predict_proba")[:, 1]
    return score_fates(flow, adata, taught) | {
        "AUROC short of the true state's": score_fates(flow, adata)["AUROC short of the best"],
        "lowest gene velocity correlation": min(np.corrcoef(*pair)[0, 1] for pair in pairs),
        "lowest slope": min(slopes),
        "highest slope": max(slopes),
        "fewest true drivers in a top 10": int(is_driver.reshape(-1, 10).sum(axis=1).min()),
    }


def false_positives(n_draws=200) -> dict:
    """Two arms of 4 samples with no true difference, redrawn from a pool of samples that differ from each other."""
    pool = datasets.simulate(24_000, 10, (0, 4, 8), n_samples=160)
    pool.obsm["X_flatscvi"] = pool.obsm["true_state"][:, :2] * [3, 1]
    rng, names, excluded = np.random.default_rng(0), pool.obs["sample"].cat.categories, []
    for draw in range(n_draws):
        chosen = rng.choice(names, 8, replace=False)
        adata = pool[pool.obs["sample"].isin(chosen)].copy()
        adata.obs["arm"] = np.where(adata.obs["sample"].isin(chosen[:4]), "control", "treated")
        flow = fit_flow(adata, "day", seed=draw, max_epochs=1, condition_key="arm", sample_key="sample")
        table = tl.compare_fates(flow, "cell_type", "control").query("fate == 'A'").set_index("time")
        excluded.append((table["low"] > 0) | (table["high"] < 0))
    return {f"day {day:g}": share for day, share in pd.concat(excluded, axis=1).mean(axis=1).items()}
