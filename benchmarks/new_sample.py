"""Placing left-out time points, and flagging left-out cell types. Arguments, if any, are the tasks to run."""

import sys

import numpy as np
import pandas as pd
from common import cached_vae, load, quiet, standard_folds
from fitting import fit_flow
from queries import damaged

from flatscvi import tl

# Each reference lacks a few unrelated types at once. Their nearest kin stay in it.
REMOVED = [
    ("lung", ["Endothel", "Neut", "Ciliated", "NK"]),
    ("lung", ["AT1", "B", "Pericytes", "Mast"]),
    ("lung", ["AT2", "T", "Smooth", "Baso"]),
    *(("celegans", [name]) for name in ("AWB", "AWA", "ASG", "AWC", "ADL")),
]


def folds():
    for name in ("semrau", "celegans", "lung"):
        adata, left_out = standard_folds(name)
        for time in left_out:
            reference, query = (adata[(adata.obs["time"] == time) == is_query].copy() for is_query in (False, True))
            vae = cached_vae(f"fold_{name}_{time}", reference, time_key="time")
            yield name, time, fit_flow(reference), vae, query


def times() -> None:
    rows = {}
    for name, time, flow, vae, query in folds():
        known = flow.experiment.times
        before, after = known[known < time].max(), known[known > time].min()
        for kind, cells in {"as it is": query, "damaged": damaged(query, np.random.default_rng(0))}.items():
            table = tl.map_query(flow, vae, cells)
            found, low, high = table[["sample_time", "sample_low", "sample_high"]].dropna().iloc[0]
            scores = {"error": (found - time) / (after - before), "width": (high - low) / (after - before)}
            rows[kind, name, time] = scores | {"inside": low <= time <= high, "flagged": table["novel"].mean()}
    print(pd.DataFrame(rows).T.sort_index().astype(float).round(2).to_string(), flush=True)


def removals():
    for number, (name, types) in enumerate(REMOVED):
        adata = load(name)
        order = np.random.default_rng(number).permutation(adata.n_obs)
        n_query = min(4000, adata.n_obs // 3)
        query, reference = adata[np.sort(order[:n_query])].copy(), adata[np.sort(order[n_query:][:8000])]
        reference = reference[~reference.obs["cell_type"].isin(types)].copy()
        vae = cached_vae(f"without_{number}", reference, time_key="time")
        yield types, fit_flow(reference), vae, query


def novelty() -> None:
    for types, flow, vae, query in removals():
        kind = query.obs["cell_type"].astype(str).where(query.obs["cell_type"].isin(types), "the others")
        print(tl.map_query(flow, vae, query)["novel"].groupby(kind).mean().round(3).to_dict(), flush=True)


if __name__ == "__main__":
    quiet()
    for task in (times, novelty):
        if task.__name__ in sys.argv[1:] or not sys.argv[1:]:
            task()
