import anndata as ad
import mudata
import numpy as np
import pytest
import torch
from fitting import fit_flow, fit_vae
from modalities import early_auroc, variants
from scipy import sparse, stats
from sklearn.neighbors import KNeighborsRegressor

from flatscvi import FlatSCVI, LatentFlowModel, datasets, pl, pp, tl
from flatscvi._io import as_mudata, read_data, write_data
from flatscvi.training import CellLoader


@pytest.fixture
def tiny():
    return datasets.simulate(240, 30, (0, 1, 3), depth=200, n_samples=2, n_peaks=60, n_proteins=10)


@pytest.fixture(scope="module")
def models():
    """A quarter of the cells lack ATAC, and a tenth RNA. The time is only in the modalities, in another order."""
    whole, rng = datasets.simulate(1500, 100, depth=400, n_peaks=300, n_proteins=20), np.random.default_rng(0)
    parts = {"rna": whole["rna"][rng.random(1500) > 0.1], "atac": whole["atac"][rng.permutation(1500)[:1125]]}
    parts = {name: part.copy() for name, part in (parts | {"protein": whole["protein"]}).items()}
    for part in parts.values():
        part.obs = whole.obs.loc[part.obs_names]
    mdata = as_mudata(parts, whole.obs[[]])
    vae = fit_vae(mdata, max_epochs=60, time_key="day")
    return mdata, vae, fit_flow(mdata, "day"), whole.obs.loc[mdata.obs_names]


def test_the_joint_metric_is_the_hessian_of_the_joint_kl_divergence(tiny):
    vae = fit_vae(tiny, max_epochs=3, batch_key="sample", time_key="day")
    z, found = vae.get_latent_representation(indices=[7]).astype(float), vae.get_pullback_metric(indices=[7])[0]
    vae.to_device("cpu")
    module, batch = vae.module.double(), vae._covariates(None, [7])["batch"]

    def means(point):  # through scvi-tools' own generative process
        return module.generative(point / module.scale, module.library_size.log()[None], batch)["px"].mean[0]

    mu, theta, is_poisson = means(torch.tensor(z)).detach(), module.px_r.exp().detach(), np.arange(100) // 30 % 3 > 0
    assert np.allclose([mu[:30].sum(), mu[30:90].sum(), mu[90:].sum()], list(vae.reference_library_sizes.values()))

    def divergence(point):
        other = means(point[None])
        rest = torch.where(torch.tensor(is_poisson), mu - other, (mu + theta) * ((mu + theta) / (other + theta)).log())
        return (mu * (mu / other).log() - rest).sum()

    hessian = torch.autograd.functional.hessian(divergence, torch.tensor(z[0]))
    assert np.allclose(hessian, found, rtol=1e-6, atol=1e-9 * found.max())


def test_the_loss_is_each_modalitys_own_likelihood_and_skips_what_a_cell_lacks(tiny):
    tiny["atac"].X = sparse.csr_matrix(tiny["atac"].X.toarray() * (np.arange(240) % 3 > 0)[:, None])
    vae = fit_vae(tiny, max_epochs=2)
    with torch.no_grad():
        loss, _, u = vae.module.sparse_elbo(CellLoader(vae.adata_manager, np.arange(240), 240).sample(vae.device))
    z, expected = (u * vae.module.scale).numpy(force=True), 0
    for name, one in vae.modalities.items():
        x, theta = tiny[name].X.toarray(), vae.module.px_r.exp().numpy(force=True)[one.span]
        mu = vae.decode(z, 1.0, modality=name) * x.sum(axis=1, keepdims=True)
        pmf = stats.poisson(mu) if name == "atac" else stats.nbinom(theta, theta / (theta + mu))
        expected -= pmf.logpmf(x).sum() / 240
    assert loss.item() == pytest.approx(expected, rel=1e-4)
    assert abs(vae.get_reconstruction_error()["reconstruction_loss"].item()) == pytest.approx(expected, rel=0.02)


def test_rna_alone_in_a_mudata_is_the_same_model_as_in_an_anndata(tiny):
    alone = fit_vae(tiny["rna"].copy(), max_epochs=3, time_key="day")
    joint = fit_vae(tiny, max_epochs=3, time_key="day", modalities={"rna_layer": "rna"})
    assert np.array_equal(alone.get_latent_representation(), joint.get_latent_representation())
    assert list(joint.get_normalized_expression()) == list(tiny["rna"].var_names)


def test_reads_and_a_file_on_disk_give_what_fragments_in_memory_do(tiny, tmp_path):
    expected = fit_vae(tiny, max_epochs=2).get_latent_representation()
    tiny["atac"].X.data = 2 * tiny["atac"].X.data - (np.arange(tiny["atac"].X.nnz) % 10 == 0)
    write_data(tiny, tmp_path / "reads.h5mu")
    for data in (tiny, mudata.read_h5mu(tmp_path / "reads.h5mu", backed="r")):
        assert np.array_equal(fit_vae(data, max_epochs=2).get_latent_representation(), expected)


def test_bad_set_ups_and_scvis_methods_for_rna_are_refused(tiny):
    with pytest.raises(ValueError, match="Say which"):
        FlatSCVI.setup_mudata(as_mudata({"x": tiny["rna"], "y": tiny["atac"]}, tiny.obs))
    with pytest.raises(ValueError, match="setup_mudata"):
        FlatSCVI.setup_anndata(tiny)
    with pytest.raises(ValueError, match="for one modality"):
        fit_vae(tiny, max_epochs=1).differential_expression(groupby="fate")
    tiny["protein"].X = tiny["protein"].X.log1p()
    with pytest.raises(ValueError, match=r"'protein'.*log-normalised"):
        FlatSCVI.setup_mudata(tiny)


def test_cells_that_lack_a_modality_lie_among_those_that_have_it(models):
    mdata, vae, _, obs = models
    z, has = mdata.obsm["X_flatscvi"], mdata.obs_names.isin(mdata["atac"].obs_names)
    day = KNeighborsRegressor(15).fit(z[has], obs["day"][has]).predict(z[~has])
    assert np.abs(day - obs["day"][~has]).mean() < 0.5
    shares = vae.get_modality_shares()
    assert np.allclose(shares.sum(axis=1), 1) and shares.mean().min() > 0.05
    assert [ax.get_title().split(":")[0] for ax in pl.modality_shares(mdata, shares)] == ["rna", "atac", "protein"]


@pytest.mark.parametrize("name", ["rna", "atac", "protein"])
def test_each_modality_has_its_predictions_trends_velocities_and_drivers(models, name):
    mdata, vae, flow, _ = models
    part = mdata[name]
    counts = part[part.obs["day"] == 6].X.toarray()
    real = (counts / counts.sum(axis=1, keepdims=True)).mean(axis=0) * vae.reference_library_sizes[name]
    assert np.allclose(tl.observed_trends(flow, vae, modality=name).loc[6], real, rtol=1e-3)
    predicted = tl.predict(flow, vae, 6, 1000)[name]
    assert predicted.var_names.equals(part.var_names) and np.corrcoef(predicted.X.mean(axis=0).A1, real)[0, 1] > 0.98
    assert tl.predict_expression(flow, vae, 6, modality=name).eval("low <= @real <= high").mean() > 0.9

    drives = part.var_names[part.var["driver"] == "A"]
    best = tl.driver_genes(flow, vae, "cell_type", modality=name).query("fate == 'A'")["gene"][: len(drives)]
    assert best.isin(drives).mean() >= 0.8
    velocity = tl.gene_velocity(flow, vae, part.obs_names[part.obs["day"] == 4.5], modality=name).mean()
    change = tl.observed_trends(flow, vae, modality=name).loc[[3, 6]].diff().loc[6] / 3
    assert np.corrcoef(velocity, change)[0, 1] > 0.9


def test_chromatin_moves_before_its_genes_and_protein_after(models):
    mdata, vae, flow, _ = models
    table = tl.feature_timing(flow, vae, "cell_type", "A", min_change=0.5)
    drivers = [name for part in mdata.mod.values() for name in part.var_names[part.var["driver"] == "A"]]
    times = table[table["feature"].isin(drivers)].groupby("modality")["half_time"].median()
    assert times["atac"] < times["rna"] < times["protein"]


@pytest.mark.parametrize("given", ["none", "file", "saved"])
def test_loaded_models_predict_the_same(models, tmp_path, given):
    mdata, vae, flow, _ = models
    write_data(mdata, tmp_path / "data.h5mu")
    data, loaded = read_data(tmp_path / "data.h5mu") if given == "file" else None, []
    for cls, model in ((LatentFlowModel, flow), (FlatSCVI, vae)):
        model.save(tmp_path / cls.__name__, save_anndata=given == "saved")
        loaded.append(cls.load(tmp_path / cls.__name__, data))
    assert (tl.predict(*loaded, 5, 50)["atac"].X != tl.predict(flow, vae, 5, 50)["atac"].X).nnz == 0


@pytest.mark.parametrize("names", [["rna", "atac", "protein"], ["atac"], "rna"])
def test_a_query_is_placed_by_whichever_modalities_it_has(models, names):
    mdata, vae, flow, _ = models
    parts = {name: part[part.obs["day"] == 4.5].copy()[:, :1:-1].copy() for name, part in mdata.mod.items()}
    query = parts[names] if names == "rna" else mudata.MuData({name: parts[name] for name in names})
    table = tl.map_query(flow, vae, query)
    assert abs(table["sample_time"].iloc[0] - 4.5) < 0.5 and table["novel"].mean() <= 0.1


def test_new_batches_are_learned_from_a_mudata(tiny):
    reference, query = (tiny[(tiny.obs["sample"] == name).to_numpy()].copy() for name in ("sample_1", "sample_2"))
    vae = fit_vae(reference, max_epochs=2, batch_key="sample")
    extended = FlatSCVI.load_query_data(query, vae)
    extended.train(2, enable_progress_bar=False)
    assert extended.batches == ["sample_1", "sample_2"]
    assert np.allclose(extended.get_latent_representation(reference), vae.get_latent_representation(), atol=1e-4)


def test_holdout_scores_each_modality():
    mdata = datasets.simulate(1200, 60, (0, 2, 4, 6), depth=400, n_peaks=400)
    methods = [{"flat": {"vae_train": {"max_epochs": 60}}}, "previous"]
    table = tl.summarize_holdout(tl.holdout(mdata, "day", [4], methods, n_top_peaks=150, progress=False)).table
    for name in ("rna", "atac"):
        assert table.loc[(name, "flat"), "mean"] < 0.6 * table.loc[(name, "previous"), "mean"]


def test_peaks_are_chosen_for_differing_between_cells_and_not_for_being_open():
    rng, kind = np.random.default_rng(0), np.arange(2000) % 4
    rates = np.tile(rng.lognormal(0, 1, 20_000), (4, 1))
    rates[:, :1000] = np.where(np.arange(1000) % 4 == np.arange(4)[:, None], 6, 0.3)
    counts = sparse.csr_matrix(rng.poisson(300 * rates[kind] / rates.sum(axis=1)[kind, None]).astype(np.float32))
    assert (pp.select_peaks(ad.AnnData(counts), 1000).var_names.astype(int) < 1000).mean() > 0.9
    assert (np.argsort(-counts.sum(axis=0).A1)[:1000] < 1000).mean() < 0.1


@pytest.mark.slow
def test_chromatin_that_leads_improves_early_fates_and_noise_costs_little():
    scores = {name: early_auroc(data, max_epochs=40) for name, data in variants(n_genes=200, n_peaks=500).items()}
    assert scores["both"] >= scores["rna"] + 0.05 and scores["noise"] >= scores["rna"] - 0.02
