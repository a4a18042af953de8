import anndata as ad
import numpy as np
import pytest
from fitting import fit_flow, fit_vae
from queries import damaged
from scipy import sparse
from sklearn.metrics import roc_auc_score

from flatscvi import datasets, pl, tl


@pytest.fixture(scope="module")
def models():
    adata = datasets.simulate(3000, 200, (0, 2, 3, 4, 6, 8), depth=800)
    is_query = (adata.obs["day"] == 3) | ((adata.obs["day"] == 6) & (np.arange(adata.n_obs) % 2 == 0))
    reference, query = adata[~is_query].copy(), adata[is_query].copy()
    query.obs["batch"], query.obs["truth"] = np.where(query.obs["day"] == 3, "early", "late"), query.obs.pop("day")
    del query.layers["counts"]
    vae = fit_vae(reference, max_epochs=50, time_key="day")
    return fit_flow(reference, "day"), vae, query


@pytest.mark.parametrize("harm", [False, True])
def test_samples_get_their_times_and_cells_their_fates(models, harm):
    flow, vae, query = models
    query = damaged(query, np.random.default_rng(0)) if harm else query.copy()
    table, obs = tl.map_query(flow, vae, query, "cell_type", sample_key="batch"), query.obs
    assert (table["sample_time"] - obs["truth"]).abs().max() < 0.5
    assert obs["truth"].between(table["sample_low"], table["sample_high"]).all()
    late = obs["truth"] == 6
    assert roc_auc_score(late, table["time"]) > 0.95 and table["novel"].mean() <= 0.1
    assert harm or (table["time"] - obs["truth"]).abs().median() < 0.7  # damage leaves a cell a fifth of its counts
    assert roc_auc_score(obs["fate"][late] == "A", table["A"][late]) > 0.95
    assert np.allclose(table[["A", "B"]].sum(axis=1), 1)
    assert [label.get_text() for label in pl.query(flow.adata, query, table, "batch")[1].get_yticklabels()] == [
        "early",
        "late",
    ]


def test_order_of_genes_extra_genes_and_storage_change_nothing(models, tmp_path):
    flow, vae, query = models
    expected = tl.map_query(flow, vae, query.copy())
    extra = ad.AnnData(query.X[:, :5], obs=query.obs[[]])
    ad.concat([extra, query[:, ::-1]], axis=1).write_h5ad(tmp_path / "query.h5ad")
    assert tl.map_query(flow, vae, ad.read_h5ad(tmp_path / "query.h5ad", backed="r")).equals(expected)


def with_new_type(query, n_new):
    query = query[query.obs["truth"] == 3].copy()
    counts, is_new = query.X.toarray(), np.arange(query.n_obs) < n_new
    counts[is_new, :12] += np.random.default_rng(0).poisson(25, (n_new, 12))
    counts[-1] = 0
    query.X = sparse.csr_matrix(counts)
    return query, is_new


def test_a_sample_that_is_all_of_a_new_type_does_not_pass_for_a_batch(models):
    flow, vae, query = models
    query, is_new = with_new_type(query, 200)
    assert tl.map_query(flow, vae, query[is_new].copy())["novel"].mean() >= 0.8


def test_a_type_that_the_reference_lacks_is_flagged_and_moves_no_time(models):
    flow, vae, query = models
    query, is_new = with_new_type(query, 80)
    table = tl.map_query(flow, vae, query)
    assert table["novel"][is_new].mean() >= 0.8 and table["novel"][~is_new].mean() <= 0.1
    assert abs(table["sample_time"].iloc[0] - 3) < 0.5 and table["novel"].iloc[-1] and np.isnan(table["time"].iloc[-1])


def test_a_sample_at_the_end_may_be_beyond_it(models):
    flow = models[0]
    last = flow.adata[flow.adata.obs["day"] == 8].copy()
    row = tl.map_query(flow, None, last).iloc[0]
    assert row["sample_low"] > 6 and row["sample_high"] == np.inf


def test_other_gene_names_and_normalised_counts_are_refused_with_the_cure(models):
    flow, vae, query = models
    renamed = query.copy()
    renamed.var_names = renamed.var_names.str.upper()
    renamed.var["symbol"] = query.var_names
    with pytest.raises(ValueError, match=r"query.var\['symbol'\]"):
        tl.map_query(flow, vae, renamed)
    logged = query.copy()
    logged.X = logged.X.log1p()
    with pytest.raises(ValueError, match="log-normalised"):
        tl.map_query(flow, vae, logged)
