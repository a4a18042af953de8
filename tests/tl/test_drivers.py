import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scvi
from drivers import identical, leaders, shuffled
from fitting import fit_flow
from scipy import sparse, stats

from flatscvi import pl, tl


def test_shuffled_labels_and_identical_populations_give_no_drivers(trained):
    adata = trained[0]
    copy = fit_flow(adata.copy(), "day", max_epochs=1)
    assert (
        shuffled(copy, None, "cell_type", 20) <= 0.1
        and shuffled(copy, None, "cell_type", 20, time_window=(0, 3)) <= 0.1
    )
    found = identical(max_epochs=30)
    assert found["random"] == 0 and found["clustered"] <= 3  # of 900 tests, on clusters drawn from the same noise


def test_true_drivers_are_found_and_leaders_come_before_followers():
    found = leaders()
    assert found["true drivers found"] >= 0.8 and found["leaders over followers, all cells"] < 0.5
    assert found["leaders over followers, uncommitted"] >= 0.9 and found["leaders found, uncommitted"] > 0.5
    assert found["leaders part at"] < found["followers part at"]


@pytest.fixture(scope="module")
def tissue():
    """Three lineages. "shared" marks a and b alike; "one_sample" marks a in one replicate; "twice" is seen twice."""
    rng, time = np.random.default_rng(0), np.repeat([0, 1], 600)
    kind, sample = np.tile(np.repeat([*"abc"], 200), 2), np.tile(np.arange(4), 300)
    a, b = kind == "a", kind == "b"
    means = {"a": 1 + 4 * a, "b": 1 + 4 * b, "shared": 1 + 8 * (a | b), "one_sample": 1 + 30 * a * (sample == 0)}
    means |= {"late": 1 + 4 * a * time} | {f"noise{k}": np.full(1200, 8.0) for k in range(60)}
    counts = pd.DataFrame({name: rng.poisson(mean) for name, mean in means.items()}).assign(twice=0)
    counts.loc[[600, 601], "twice"] = 3
    z = np.column_stack([time, 4 * a, 4 * b]) + 0.3 * rng.normal(size=(1200, 3))
    obs = {"time": time, "kind": kind, "sample": sample}
    adata = ad.AnnData(
        sparse.csr_matrix(counts, dtype=np.float32), obs, {"var_names": list(counts)}, obsm={"X_flatscvi": z}
    )
    return adata, fit_flow(adata, max_epochs=1)


def of(table, fate):
    return table[table["fate"] == fate].set_index("gene")


def within_time(adata, flow):
    totals = adata.X.sum(axis=1).A
    frame = np.log1p(adata.to_df() / totals * np.median(totals[::2]))
    frame["p"] = tl.fate_probabilities(flow, "kind")["a"]
    return frame - frame.groupby(adata.obs["time"]).transform("mean")


def test_the_score_is_a_correlation_within_time_points(tissue):
    adata, flow = tissue
    table, centred = of(tl.driver_genes(flow, None, "kind"), "a"), within_time(adata, flow)
    assert np.allclose(table["correlation"], centred.corrwith(centred["p"])[table.index], atol=1e-4)
    assert table.loc[["a", "late"], "parts_at"].tolist() == [0, 1] and (table["n_cells"] == 200).all()
    assert table.loc["twice", "n_expressing"] == 2 and table.loc["twice", "pvalue"] > 0.05
    whole = tl.driver_genes(flow, None, "kind")
    assert np.allclose(whole["qvalue"], stats.false_discovery_control(whole["pvalue"]))


def test_versus_leaves_out_what_two_fates_share(tissue):
    _, flow = tissue
    assert of(tl.driver_genes(flow, None, "kind"), "a").loc["shared", "qvalue"] < 0.05
    pair = tl.driver_genes(flow, None, "kind", versus=("a", "b"))
    assert [of(pair, fate).index[0] for fate in "ab"] == ["a", "b"] and of(pair, "a").loc["shared", "qvalue"] > 0.05
    one = tl.driver_genes(flow, None, "kind", "a", versus="b")
    assert set(one["fate"]) == {"a"} and np.allclose(one["correlation"], of(pair, "a")["correlation"])
    with pytest.raises(ValueError, match="two fates"):
        tl.driver_genes(flow, None, "kind", versus="b")


def test_a_driver_must_hold_across_replicates(tissue):
    adata, flow = tissue
    assert of(tl.driver_genes(flow, None, "kind"), "a").loc["one_sample", "qvalue"] < 1e-6
    table = of(tl.driver_genes(fit_flow(adata.copy(), max_epochs=1, sample_key="sample"), None, "kind"), "a")
    assert table.loc["one_sample", "qvalue"] > 0.05 and table.loc["a", "qvalue"] < 1e-6


def test_a_fate_of_one_cell_or_of_all_has_no_drivers(tissue):
    adata, flow = tissue
    assert tl.driver_genes(flow, fates={"one": [600]})["qvalue"].min() > 0.05
    table = tl.driver_genes(flow, fates={"all": adata.obs["time"] == 1})
    assert (table["pvalue"] == 1).all() and (table["correlation"] == 0).all()
    assert "No gene is a significant driver" in pl.drivers(table).texts[0].get_text()


def test_cells_genes_and_sets_restrict_the_question(tissue, caplog):
    adata, flow = tissue
    early = tl.driver_genes(flow, None, "kind", cells=adata.obs["time"] == 0)
    pd.testing.assert_frame_equal(early, tl.driver_genes(flow, None, "kind", time_window=(0, 0)))
    assert of(early, "a").loc["late", "qvalue"] > 0.05
    whole, few = (of(tl.driver_genes(flow, None, "kind", gene_list=genes), "a") for genes in (None, ["b", "a", "Sox2"]))
    assert list(few.index) == ["a", "b"] and np.allclose(few["pvalue"], whole["pvalue"][["a", "b"]])
    sets = of(tl.driver_genes(flow, None, "kind", gene_list={"both": ["a", "late"], "just a": ["a", "Sox2"]}), "a")
    assert sets["correlation"]["just a"] == pytest.approx(whole["correlation"]["a"])
    centred = within_time(adata, flow)
    assert sets["correlation"]["both"] == pytest.approx((centred["a"] + centred["late"]).corr(centred["p"]), abs=1e-4)
    with pytest.raises(KeyError, match="Sox2"):
        tl.driver_genes(flow, None, "kind", gene_list=["Sox2"])


def test_counts_are_found_in_a_layer_on_disk_or_with_a_stock_model(tissue, tmp_path):
    adata, flow = tissue
    expected, other = tl.driver_genes(flow, None, "kind"), adata.copy()
    flow.save(tmp_path / "flow")
    adata.write_h5ad(tmp_path / "data.h5ad")
    other.layers["raw"], other.X = other.X, other.X.log1p()
    scvi.model.SCVI.setup_anndata(other, layer="raw")
    backed, logged = (type(flow).load(tmp_path / "flow", a) for a in (ad.read_h5ad(tmp_path / "data.h5ad", "r"), other))
    with pytest.raises(ValueError, match="layer='raw'"):
        tl.driver_genes(logged, None, "kind")
    for table in (
        tl.driver_genes(backed, None, "kind"),
        tl.driver_genes(logged, None, "kind", layer="raw"),
        tl.driver_genes(logged, scvi.model.SCVI(other), "kind"),
    ):
        pd.testing.assert_frame_equal(table, expected)


def test_a_knock_out_is_compared_with_like_genes(trained):
    adata, vae, flow = trained
    drivers = list(adata.var_names[adata.var["driver"] == "A"])
    plain = adata.to_df().mean()[adata.var["driver"] == "none"].nlargest(40).index[-10:].tolist()
    table = tl.screen(flow, vae, "cell_type", {"drivers": drivers[:10], "plain": plain}, n_controls=30)
    table = table[table["fate"] == "A"].set_index("gene")
    assert table.loc["drivers", "pvalue"] == 1 / 31 and table.loc["drivers", "z"] < -3 < table.loc["plain", "z"] < 3
    whole = tl.perturb(flow, vae, "cell_type", {"drivers": drivers[:10]})["A"].mean()
    assert table.loc["drivers", "shift"] == pytest.approx(whole, rel=0.2)
