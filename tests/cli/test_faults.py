from uuid import uuid4

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
from lightning.pytorch.utilities import rank_zero_only

from flatscvi import FlatSCVI, LatentFlowModel
from flatscvi._io import sole_writer
from flatscvi.cli import _run, main

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run the command on some data, briefly and with a stand-in for the report, and return its status."""
    monkeypatch.setattr(_run, "page", lambda *_: "")

    def command(adata, *words, out="out"):
        if isinstance(adata, ad.AnnData):
            adata.write_h5ad(adata := tmp_path / f"{uuid4().hex}.h5ad")
        given = ["run", adata, "--time-key", "day", "--out", tmp_path / out, "--max-epochs", 2, *words]
        return main(list(map(str, given)))

    return command


def test_a_later_task_of_a_job_writes_its_own_results(small, run, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setattr(rank_zero_only, "rank", 1)
    assert run(small) == 0
    results = ad.read_h5ad(tmp_path / "out/results.h5ad")
    assert np.allclose(LatentFlowModel.load(tmp_path / "out/flow").get_velocity(), results.obsm["velocity_flatscvi"])


def test_a_folder_holds_one_runs_results(small, run, tmp_path, capsys):
    assert run(small, "--cluster-key", "cell_type") == 0
    assert run(tmp_path / "out/results.h5ad", "--balanced", out="again") == 0
    again = ad.read_h5ad(tmp_path / "again/results.h5ad")
    assert "fate_probabilities" not in again.obsm and not again.obs.columns.str.startswith("growth_rate").any()
    (tmp_path / "out/holdout.csv").touch()
    with sole_writer(tmp_path / "out", "flatscvi"):
        assert run(small, "--overwrite") == 1 and "Another flatscvi is writing" in capsys.readouterr().err
    assert run(small, "--overwrite") == 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"vae", "flow", "results.h5ad", "report.html"}


def test_the_models_are_saved_before_the_results_can_fail(small, run, tmp_path, monkeypatch):
    monkeypatch.setattr(_run.Findings, "collect", lambda *_, **__: 1 / 0)
    assert run(small) == 1
    for cls, name in ((FlatSCVI, "vae"), (LatentFlowModel, "flow")):
        assert cls.load(tmp_path / "out/flatscvi_checkpoints" / name).is_trained


def test_awkward_files_give_results_that_old_readers_open(small, run, tmp_path, capsys):
    counts = small.X.toarray()
    small.var_names = [*small.var_names[:-1], small.var_names[0]]
    small.obs["cell_type"] = small.obs["cell_type"].astype(str).where(np.arange(240) % 7 > 0, "")
    small.obs["growth_rate"], small.uns["nothing"] = 0.1, {"here": None}
    small.raw = small.copy()
    small.X = small.X.log1p()
    del small.layers["counts"]
    small.write_h5ad(path := tmp_path / "odd.h5ad")
    with h5py.File(path, "r+") as file:  # as anndata wrote it before 0.12
        file["obs"].create_dataset("G2/M", data=np.zeros(240))
        file["obs"].attrs["column-order"] = [*file["obs"].attrs["column-order"], "G2/M"]
    assert run(path) == 1 and "--use-raw" in capsys.readouterr().err
    assert run(path, "--use-raw", "--cluster-key", "cell_type", "--growth-key", "growth_rate") == 0
    assert main(["predict", str(tmp_path / "out"), "--time", "1", "2", "--out", str(tmp_path / "p.h5ad")]) == 0

    results = ad.read_h5ad(tmp_path / "out/results.h5ad")
    assert np.array_equal(results.X.toarray(), counts) and (results.obs["growth_rate_input"] == 0.1).all()
    assert "G2|M" in results.obs and "unlabelled" in results.obsm["fate_probabilities"]
    assert list(ad.read_h5ad(tmp_path / "p.h5ad").var_names) == list(small.var_names)
    for name in ("out/results.h5ad", "p.h5ad"):
        with h5py.File(tmp_path / name) as file:
            kinds = set()
            file.visititems(lambda _, item, kinds=kinds: kinds.add(item.attrs.get("encoding-type")))
        assert "string-array" in kinds and not kinds & {"nullable-string-array", "null"}


def test_a_number_that_is_also_a_label_is_asked_about(small, run, tmp_path, capsys):
    assert run(small, "--time-map", "0.0=0", "1.0=2", "3.0=12") == 0
    words = [
        "predict",
        str(tmp_path / "out"),
        "--out",
        str(tmp_path / "p.h5ad"),
        "--cluster-key",
        "cell_type",
        "--time",
    ]
    assert main([*words, "3"]) == 1 and "t=3" in capsys.readouterr().err
    assert main([*words, "t=3"]) == 0
    assert pd.unique(ad.read_h5ad(tmp_path / "p.h5ad").obs["time"]).tolist() == [3]
