"""Placing left-out time points, and flagging left-out cell types. Arguments, if any, are the tasks to run."""

import sys

import anndata as ad
import numpy as np
import pandas as pd
from common import FILES, N_GENES, cached_vae, data_path, load, quiet, standard_folds
from fitting import fit_flow
from queries import damaged
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, normalize

from flatscvi import pp, tl

# Each reference lacks a few unrelated types at once. Their nearest kin stay in it. Each has its own split.
REMOVED = [
    ("lung", ["Endothel", "Neut", "Ciliated", "NK"]),
    ("lung", ["AT1", "B", "Pericytes", "Mast"]),
    ("lung", ["AT2", "T", "Smooth", "Baso"]),
    *(("celegans", [name]) for name in ("AWB", "AWA", "ASG", "AWC", "ADL")),
    ("lung", ["DC", "Ciliated", "Smooth", "B"]),
    ("lung", ["MacI", "ILC", "Endothel", "AT2"]),
    *(("celegans", [name]) for name in ("AWB", "AWA", "ASG", "AWC", "ADL")),
    *(("semrau", [name]) for name in ("Extraembryonic_Endoderm", "Neuroectoderm")),
]
HARDEST = [("celegans", ["AWA"])] * 6  # with the genes chosen on the reference alone, as the command chooses them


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
    print(pd.DataFrame(rows).T.sort_index().astype(float).round(3).to_string(), flush=True)


def removals():
    for number, (name, types) in enumerate(REMOVED + HARDEST):
        adata = load(name) if number < len(REMOVED) else ad.read_h5ad(data_path(FILES[name]))
        order = np.random.default_rng(number).permutation(adata.n_obs)
        n_query = min(4000, adata.n_obs // 3)
        query, whole = adata[np.sort(order[:n_query])].copy(), adata[np.sort(order[n_query:][:8000])]
        reference = whole[~whole.obs["cell_type"].isin(types)].copy()
        reference = reference if number < len(REMOVED) else pp.select_genes(reference, N_GENES)
        vae = cached_vae(f"without_{number}", reference, time_key="time")
        yield types, fit_flow(reference), vae, query, whole


def classified(whole, query) -> np.ndarray:
    """Return the query's types by a classifier that was shown them all. What it can't find is hardly a type apart."""
    logged = FunctionTransformer(lambda counts: np.log1p(1000 * normalize(counts, "l1").toarray()))
    classifier = make_pipeline(logged, PCA(30, random_state=0), LogisticRegression(max_iter=1000))
    return classifier.fit(whole.X, whole.obs["cell_type"]).predict(query.X)


def novelty() -> None:
    for types, flow, vae, query, whole in removals():
        kind = query.obs["cell_type"].astype(str).where(query.obs["cell_type"].isin(types), "the others")
        table = tl.map_query(flow, vae, query).assign(classifier=np.isin(classified(whole, query), types))
        shares = table.groupby(kind).agg(
            cells=("novel", "size"), flagged=("novel", "mean"), classifier=("classifier", "mean")
        )
        print(shares.round(3).rename_axis(None).to_string(), flush=True)


if __name__ == "__main__":
    quiet()
    for task in (times, novelty):
        if task.__name__ in sys.argv[1:] or not sys.argv[1:]:
            task()
