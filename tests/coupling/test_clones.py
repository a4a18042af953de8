import logging

import numpy as np
import pandas as pd
import pytest
from clones import barcodes, brownian, crossing, shuffled, shuffling_cost, unbarcoded_auroc
from fitting import as_cells, fit_flow

from flatscvi import LatentFlowModel, datasets, tl
from flatscvi.experiment import read_clones


@pytest.fixture(scope="module")
def crossed():
    adata = crossing(n_cells=400, share=0.25)
    return adata, fit_flow(adata, clone_key="clone")


def test_a_tenth_of_the_cells_barcoded_uncross_the_others():
    assert unbarcoded_auroc(crossing(1)) < 0.1
    assert unbarcoded_auroc(crossing(1), clone_key="clone") >= 0.9


def test_the_field_follows_clones_that_pass_without_meeting():
    adata = crossing()
    adata.obsm["X_flatscvi"][:, 2] += np.where(adata.obs["lineage"] == "a", 2, -2)  # one state has one velocity
    flow = fit_flow(adata, clone_key="clone")
    first = (adata.obs["time"] == 1).to_numpy()
    side = flow.transport(adata.obsm["X_flatscvi"][first], 1, 2)[:, 1]
    assert ((side < 0) == (adata.obs["lineage"][first] == "a")).mean() > 0.8


def test_shuffled_barcodes_cost_next_to_nothing(caplog):
    logging.getLogger("scvi").addHandler(caplog.handler)
    try:
        assert shuffling_cost() <= 0.02
    finally:
        logging.getLogger("scvi").removeHandler(caplog.handler)
    assert "no more alike than random cells" in caplog.text


@pytest.mark.parametrize("diffusion", [0.1, 1.0])
def test_clones_give_the_diffusion(diffusion, tmp_path):
    flow = fit_flow(brownian(diffusion, n_clones=700), clone_key="clone", max_epochs=1)
    assert flow.diffusion == pytest.approx(diffusion, rel=0.25)
    flow.save(tmp_path)
    loaded = LatentFlowModel.load(tmp_path, flow.adata)
    assert tl.fate_probabilities(loaded, "lineage").equals(tl.fate_probabilities(flow, "lineage", flow.diffusion))


def test_clone_sizes_give_growth_within_one_population():
    rng = np.random.default_rng(0)
    founders = rng.normal(size=(1200, 3))
    later = np.repeat(np.arange(1200), rng.poisson(np.where(founders[:, 0] > 0, 3, 1)))
    clone, time = np.r_[np.arange(1200), later], np.r_[np.zeros(1200), np.ones(len(later))]
    adata = as_cells(founders[clone] + 0.1 * rng.normal(size=(len(clone), 3)), time, clone=clone)
    rate = fit_flow(adata, clone_key="clone").get_growth_rate()[:1200]
    assert rate[founders[:, 0] > 0.5].mean() - rate[founders[:, 0] < -0.5].mean() == pytest.approx(np.log(3), abs=0.3)


@pytest.mark.parametrize("blank", [np.nan, "", "NA", "unassigned", -1, "no_barcode"])
def test_cells_without_a_barcode_are_no_clone_however_that_is_written(blank):
    rng, time = np.random.default_rng(0), np.repeat([0.0, 1, 2], 500)
    clean = pd.Series(barcodes(time, np.zeros(1500), rng))
    typed = clean.astype(object).where(clean.notna(), blank)
    assert np.array_equal(*(read_clones(column, time, np.zeros(1500)) for column in (clean, typed)))


def test_barcodes_in_the_wrong_place_are_pointed_to_the_right_one():
    adata = crossing(n_cells=200)
    with pytest.raises(ValueError, match="clone_key"):
        LatentFlowModel.setup_anndata(adata, "time", couple_within="clone")
    adata.obs["prefixed"] = adata.obs["time"].astype(str) + "_" + np.arange(adata.n_obs).astype(str)
    with pytest.raises(ValueError, match="two time points"):
        LatentFlowModel.setup_anndata(adata, "time", clone_key="prefixed")


def test_hidden_clones_show_whether_barcodes_helped(crossed):
    adata, flow = crossed
    scores = tl.score_fates(flow, "lineage", n_folds=3, progress=False)
    brier = scores.table.loc["all", "brier"]
    assert brier["flow"] < 0.5 * brier["composition"] < 0.5 * brier["without_barcodes"]
    assert "better than the flow without barcodes" in scores.verdict

    flow = fit_flow(shuffled(adata), max_epochs=1)  # a hidden clone that leaked would be predicted even now
    scores = tl.score_fates(flow, "lineage", "clone", n_folds=3, progress=False)
    assert scores.table.loc[("all", "flow"), "vs_composition"] > 0.95
    with pytest.raises(ValueError, match="needs lineage barcodes"):
        tl.score_fates(flow, "lineage")


def test_a_group_with_no_cell_that_has_a_fate_is_scored_against_the_others_cells(crossed):
    adata = crossed[0].copy()
    adata.obs["gate"] = np.where((adata.obs["time"] < 2) & (np.arange(adata.n_obs) % 3 == 0), "early", "all")
    flow = fit_flow(adata, clone_key="clone", couple_within="gate", max_epochs=1)
    brier = tl.score_fates(flow, "lineage", n_folds=2, progress=False).table.loc["all", "brier"]
    assert brier["composition"] == pytest.approx(0.5, abs=0.05) and np.isfinite(brier).all()


def test_simulated_sisters_share_a_fate_and_leave_the_rest_as_it_was():
    obs = datasets.simulate(4000, 20, barcoded=0.5).obs
    assert obs["clone"].notna().mean() == pytest.approx(0.5, abs=0.03) and obs["clone"].value_counts().median() <= 3
    pairs = (
        obs[obs["day"] >= 6].groupby("clone", observed=True)["fate"].agg(["first", "last", "size"]).query("size > 1")
    )
    assert 0.6 < (pairs["first"] == pairs["last"]).mean() < 1
    assert obs["fate_probability"].equals(datasets.simulate(4000, 20).obs["fate_probability"])
