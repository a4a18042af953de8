import gc
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from fitting import fit_vae

from flatscvi import FlatSCVI, LatentFlowModel, tl
from flatscvi._scvi import release
from flatscvi._settings import Settings
from flatscvi.baselines import GeodesicAE
from flatscvi.flow import _model
from flatscvi.training import FORMAT_VERSION

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("name", [f"format{k}-python{v}" for k in (1, 2, 3, 4) for v in ("3.11", "3.12")])
def test_models_saved_by_each_release_and_stack_still_load(name):
    folder = FIXTURES / name
    expected, flow = np.load(folder / "expected.npz"), LatentFlowModel.load(folder / "flow")
    arm = flow.experiment.cells.condition
    for name in "ab":  # format 1's releases put the first cells in their label's arm alone
        kept = (arm == name) & ((flow.experiment.cells.time > 0) | folder.name.startswith("format1"))
        assert np.allclose(flow.get_velocity(condition=name)[kept], expected["flow"][kept], atol=1e-3)
    if "fates" in expected:
        assert np.allclose(tl.fate_probabilities(flow, fates={"mine": np.arange(80, 90)}), expected["fates"], atol=1e-3)
    if "predicted" in expected:
        with pytest.warns(UserWarning, match="could not be checked"):
            predicted = tl.predict(flow, FlatSCVI.load(folder / "vae"), 2, 20, "a").layers["mean"]
        assert predicted.shape[1] == 14 and np.allclose(predicted, expected["predicted"], rtol=1e-2)
    if "joint" in expected:
        joint = FlatSCVI.load(folder / "joint")
        found = joint.decode(joint.encode(np.arange(74).reshape(2, 37)), modality="atac")
        assert np.allclose(found, expected["joint"], rtol=1e-4)
    assert list(flow.time_points.values()) == [0, 1, 3] and flow.conditions == ["a", "b"]
    for cls, kind in ((FlatSCVI, "vae"), (GeodesicAE, "autoencoder")):
        model = cls.load(folder / kind)
        assert np.allclose(model.decode(expected["z"]), expected[kind], rtol=1e-4)
        assert model.history["train_loss"].shape == (3, 1)


@pytest.mark.parametrize("data", ["none", "all", "subset", "saved"])
def test_loaded_models_predict_the_same_and_save_again(trained, tmp_path, data):
    adata, vae, flow = trained
    given = {"all": adata.copy(), "subset": adata[adata.obs["day"] == 2].copy()}.get(data)
    models = []
    for model in (flow, vae):
        model.save(path := tmp_path / type(model).__name__, save_anndata=data == "saved")
        assert b"pandas" not in (path / "model.pt").read_bytes()
        type(model).load(path, given).save(path, overwrite=True)
        models.append(type(model).load(path, given))
        assert models[-1].history["train_loss"].equals(model.history["train_loss"])
    assert (tl.predict(*models, 5).X != tl.predict(flow, vae, 5).X).nnz == 0


def test_a_saved_flow_keeps_its_settings_whatever_the_defaults_become(tmp_path, monkeypatch):
    def answer(flow):
        return flow.transport(flow.experiment.cells.z[:20], 0, 3, "a", diffusion=1)

    released = FIXTURES / "format1-python3.12" / "flow"
    flow = LatentFlowModel.load(released)
    assert flow.format_version_ == FORMAT_VERSION and flow.settings_["score_noise"] == 0.1
    expected = answer(flow)
    flow.save(tmp_path / "migrated")
    monkeypatch.setattr(_model, "Settings", partial(Settings, score_noise=0.05, min_steps=3))
    for folder in (released, tmp_path / "migrated"):
        assert np.array_equal(answer(LatentFlowModel.load(folder)), expected)
    flow.settings_ |= {"score_noise": 0.05}
    assert not np.allclose(answer(flow), expected)


def test_an_older_encoder_still_sees_counts_at_their_own_depth(tmp_path):
    folder = FIXTURES / "format2-python3.12"
    counts = np.arange(24.0).reshape(2, 12)
    FlatSCVI.load(folder / "vae").save(tmp_path)
    for vae in map(FlatSCVI.load, (folder / "vae", tmp_path)):
        u = vae.module.z_encoder(torch.tensor(counts, device=vae.device).float().log1p())[0].loc
        assert np.allclose(vae.encode(counts), (u * vae.module.scale).numpy(force=True), atol=1e-5)
    assert LatentFlowModel.load(folder / "flow").settings_["widest_pace"] == 0


def test_a_newer_format_is_refused(trained, tmp_path):
    trained[1].save(tmp_path / "vae")
    saved = torch.load(tmp_path / "vae/model.pt", weights_only=False)
    saved["attr_dict"]["format_version_"] += 1
    torch.save(saved, tmp_path / "vae/model.pt")
    with pytest.raises(ValueError, match="newer flatscvi"):
        FlatSCVI.load(tmp_path / "vae")


def test_neither_a_second_save_nor_a_full_disk_harms_the_first(trained, tmp_path, monkeypatch):
    vae = trained[1]
    vae.save(tmp_path)
    before = (tmp_path / "model.pt").read_bytes()
    with pytest.raises(ValueError, match="overwrite=True"):
        vae.save(tmp_path)

    def full_disk(_, path):
        Path(path).write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", full_disk)
    with pytest.raises(OSError, match="No space"):
        vae.save(tmp_path, overwrite=True, save_anndata=True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_a_released_model_lets_go_of_its_data(small):
    adata = small.copy()
    release(fit_vae(adata, max_epochs=1))
    reference = weakref.ref(adata)
    del adata
    gc.collect()
    gc.collect()
    assert reference() is None
