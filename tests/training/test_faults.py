import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anndata as ad
import numpy as np
import pytest
import scvi
import torch
from fitting import fit_flow, fit_vae
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import rank_zero_only

from flatscvi import FlatSCVI, LatentFlowModel, tl
from flatscvi._checks import memory_limit
from flatscvi._io import staged

QUIET = {"enable_progress_bar": False}


def vae_of(adata, **keys):
    scvi.settings.seed = 0
    FlatSCVI.setup_anndata(adata, **keys)
    return FlatSCVI(adata)


def flow_of(adata, **keys):
    scvi.settings.seed = 0
    LatentFlowModel.setup_anndata(adata, "day", "true_state", **keys)
    return LatentFlowModel(adata)


@pytest.mark.parametrize("change", ["labels", "one count", "plan", "precision"])
def test_a_checkpoint_belongs_to_all_of_its_data_and_settings(small, tmp_path, change):
    options = {"checkpoint_dir": tmp_path, "plan_kwargs": {"lr": np.float64(1e-3)}} | QUIET
    vae_of(small, batch_key="sample").train(2, **options)
    vae_of(small, batch_key="sample").train(2, **options | {"plan_kwargs": {"lr": 1e-3}})
    if change == "labels":
        small.obs["sample"] = small.obs["sample"].to_numpy()[::-1]
    small.X.data[77] += change == "one count"
    options |= {
        "plan": {"plan_kwargs": {"lr": 1e-3, "weight_decay": 0.1}},
        "precision": {"precision": "bf16-mixed"},
    }.get(change, {})
    with pytest.raises(ValueError, match="other data or settings"):
        vae_of(small, batch_key="sample").train(2, **options)


def test_a_flow_does_not_resume_that_of_its_mirror_image(small, tmp_path):
    flow_of(small).train(1, checkpoint_dir=tmp_path, **QUIET)
    small.obsm["true_state"] *= -1
    with pytest.raises(ValueError, match="other data or settings"):
        flow_of(small).train(1, checkpoint_dir=tmp_path, **QUIET)


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), PermissionError(13, "Permission denied")])
def test_a_failed_write_is_an_error_and_the_last_checkpoint_survives(small, tmp_path, monkeypatch, error):
    def fail(path, data):
        path.write_text("half")
        raise error

    epochs = []
    breaking = LambdaCallback(
        on_train_epoch_start=lambda t, _: t.current_epoch == 2 and monkeypatch.setattr(Path, "write_bytes", fail)
    )
    with pytest.raises(type(error)):
        vae_of(small).train(4, checkpoint_dir=tmp_path, callbacks=[breaking], **QUIET)
    monkeypatch.undo()
    watch = LambdaCallback(on_train_epoch_start=lambda trainer, _: epochs.append(trainer.current_epoch))
    vae_of(small).train(4, checkpoint_dir=tmp_path, callbacks=[watch], **QUIET)
    assert epochs == [2, 3]


def test_cut_off_files_are_named(small, tmp_path):
    (vae := vae_of(small)).train(1, checkpoint_dir=tmp_path, **QUIET)
    vae.save(tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ValueError, match="model.pt is damaged"):
        FlatSCVI.load(tmp_path)
    with pytest.raises(ValueError, match="FlatSCVI.ckpt is not a whole checkpoint.*Delete"):
        vae_of(small).train(1, checkpoint_dir=tmp_path, **QUIET)


def test_writers_can_share_a_new_folder(tmp_path):
    def write(number):
        with staged(tmp_path / f"folder_{number // 8}") as stage:
            (stage / str(number)).touch()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(160)))
    assert len(list(tmp_path.glob("*/*"))) == 160


def test_one_task_of_a_job_trains_saves_and_loads_by_itself(small, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setattr(rank_zero_only, "rank", 1)
    monkeypatch.setattr(scvi.settings, "logging_dir", tmp_path)
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("another model's")
    small.obs["note"] = small.obs["sample"].astype("string")
    (vae := vae_of(small)).train(2, checkpoint_dir=tmp_path, **QUIET)
    vae.save(tmp_path / "vae", save_anndata=True)
    assert np.array_equal(FlatSCVI.load(tmp_path / "vae").get_latent_representation(), vae.get_latent_representation())
    assert (tmp_path / "FlatSCVI.ckpt").exists() and small.obs["note"].dtype == "string"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("new", [vae_of, flow_of])
@pytest.mark.parametrize(
    "options",
    [
        {"deterministic": True},
        {"learning_rate_monitor": True},
        {"precision": "64-true"},
        {"precision": "bf16-mixed", "gradient_clip_val": 1000},
    ],
)
def test_trainer_options_train_about_as_well(small, new, options):
    (plain := new(small)).train(3, **QUIET)
    try:
        (model := new(small)).train(3, **options, **QUIET)
    finally:
        torch.use_deterministic_algorithms(False)
    assert model.history["train_loss"].iloc[-1, 0] == pytest.approx(plain.history["train_loss"].iloc[-1, 0], rel=0.05)
    assert ("lr-AdamW" in model.history) == ("learning_rate_monitor" in options)
    assert np.isfinite(model.get_velocity() if new is flow_of else model.get_elbo().item()).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("new", [vae_of, flow_of])
def test_compile_compiles_the_step(small, new):
    graphs = []
    backend = {"backend": lambda graph, _: graphs.append(graph) or graph.forward}
    (model := new(small)).train(1, plan_kwargs={"compile": True, "compile_kwargs": backend}, **QUIET)
    (plain := new(small)).train(1, **QUIET)
    assert graphs and np.allclose(model.history["train_loss"], plain.history["train_loss"], rtol=0.01)


def test_scaled_gradients_never_meet_a_fused_optimiser_and_graphs_need_a_gpu(small):
    fused = []
    watch = LambdaCallback(on_train_start=lambda trainer, _: fused.append(trainer.optimizers[0].defaults["fused"]))
    half = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    vae_of(small).train(1, "cpu", callbacks=[watch], plugins=[half], **QUIET)
    assert fused == [False]
    with pytest.raises(ValueError, match="one GPU in float32"):
        vae_of(small).train(1, "cpu", plan_kwargs={"cuda_graphs": True}, **QUIET)


def test_callbacks_hear_of_each_validation(small):
    heard = []
    watch = LambdaCallback(on_validation_end=lambda t, _: heard.append(t.callback_metrics["elbo_validation"].item()))
    (vae := vae_of(small)).train(3, callbacks=[watch], **QUIET)
    assert heard == pytest.approx(vae.history["elbo_validation"].iloc[:, 0].tolist())


def test_the_users_own_split_is_kept_and_other_options_are_named(small):
    (vae := vae_of(small)).train(1, datasplitter_kwargs={"external_indexing": [range(200), range(200, 230)]}, **QUIET)
    assert vae.validation_indices.tolist() == list(range(200, 230))
    with pytest.raises(ValueError, match="'drop_last' cannot be set"):
        vae.train(1, datasplitter_kwargs={"drop_last": True})
    with pytest.raises(TypeError, match="no argument 'bach_key'.*batch_key"):
        FlatSCVI.setup_anndata(small, bach_key="sample")


@pytest.mark.filterwarnings("ignore")
def test_scvis_methods_work_on_backed_and_minified_data(small, tmp_path, capsys):
    small.obs["stage"] = "E" + (small.obs["day"] + 14.5).astype(str)
    small.write_h5ad(tmp_path / "x.h5ad")
    vae = fit_vae(adata := ad.read_h5ad(tmp_path / "x.h5ad", backed="r"), max_epochs=2)
    table = vae.differential_expression(groupby="fate", group1="A", silent=True).loc[small.var_names]
    assert np.allclose(table["raw_mean1"], small[small.obs["fate"] == "A"].X.toarray().mean(axis=0))
    expected = tl.predict(fit_flow(adata, "stage", max_epochs=1), vae, 16).layers["mean"]
    adata.obsm["X_latent_qzm"], adata.obsm["X_latent_qzv"] = vae.get_latent_representation(return_dist=True)
    vae.minify_adata()
    fit_flow(vae.adata, "stage", max_epochs=1).save(tmp_path / "flow")
    flow = LatentFlowModel.load(tmp_path / "flow", vae.adata)
    assert np.allclose(tl.predict(flow, vae, 16).layers["mean"], expected)
    flow.view_anndata_setup()
    assert "stage" in capsys.readouterr().out


def test_counts_normalised_after_set_up_are_refused_everywhere(small):
    vae = fit_vae(small, max_epochs=1)
    flow, fresh = fit_flow(small, "day", max_epochs=1), FlatSCVI(small)
    small.X.data[:] = np.log1p(small.X.data)
    for call in (vae.get_latent_representation, vae.get_elbo, fresh.train, lambda: tl.predict(flow, vae, 2)):
        with pytest.raises(ValueError, match="changed after set-up.*log-normalised"):
            call()


def test_the_memory_limit_is_the_least_that_applies(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    for name, text in {"own": "0::/job/step", "job/memory.max": "3000000000", "job/step/memory.max": "max"}.items():
        (tmp_path / name).write_text(text + "\n")
    assert memory_limit(tmp_path, tmp_path / "own") == 3e9
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1000")
    assert memory_limit(tmp_path, tmp_path / "own") == 1000 * 2**20


@pytest.mark.slow
def test_choosing_genes_leaves_the_number_of_threads_alone():
    script = "import torch; from flatscvi import datasets, pp; pp.select_genes(datasets.simulate(200, 50), 10)"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "2"}
    command = [sys.executable, "-c", f"{script}; print(torch.get_num_threads())"]
    assert subprocess.run(command, env=environment, capture_output=True, text=True).stdout == "1\n"
