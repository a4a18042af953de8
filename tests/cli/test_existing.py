import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scvi
from clones import crossing

from flatscvi import FlatSCVI, LatentFlowModel, tl
from flatscvi.cli import main


def command(*words):
    return main([str(word) for word in words])


def test_a_run_on_a_bare_embedding_with_barcodes_scores_its_fates(tmp_path, capsys):
    adata, out = crossing(n_cells=250, share=0.4), tmp_path / "out"
    adata.obsm["X_harmony"] = adata.obsm.pop("X_flatscvi")
    adata.write_h5ad(data := tmp_path / "data.h5ad")
    words = ["run", data, "--time-key", "time", "--latent-key", "X_harmony", "--cluster-key", "lineage"]
    assert command(*words, "--holdout", "--out", out) == 1 and "--latent-key" in capsys.readouterr().err
    assert command(*words, "--clone-key", "clone", "--debug", "--out", out) == 0
    brier = pd.read_csv(out / "fate_scores.csv").query("time == 'all'").set_index("method")["brier"]
    assert brier["flow"] < 0.5 * brier["without_barcodes"]
    assert "better than the flow without barcodes" in (out / "report.html").read_text(encoding="utf-8")
    assert command("predict", out, "--time", 1.5, "--out", tmp_path / "p.h5ad") == 1
    assert "embedding" in capsys.readouterr().err


@pytest.mark.parametrize("flatten", [False, True])
def test_a_run_on_a_saved_scvi_model_predicts_and_maps(small, tmp_path, flatten):
    small.write_h5ad(data := tmp_path / "data.h5ad")
    scvi.model.SCVI.setup_anndata(chosen := small[:, 5:].copy(), layer="counts")
    (stock := scvi.model.SCVI(chosen)).train(5, enable_progress_bar=False)
    stock.save(str(tmp_path / "atlas"))
    out = tmp_path / "out"
    words = ["run", data, "--time-key", "day", "--model", tmp_path / "atlas", "--cluster-key", "cell_type"]
    assert command(*words, *["--flatten", "--max-epochs", 3] * flatten, "--out", out) == 0
    results = ad.read_h5ad(out / "results.h5ad")
    assert np.allclose(results.obsm["X_flatscvi"], stock.get_latent_representation(), atol=1e-5) != flatten
    assert command("predict", out, "--time", 2, "--genes", "gene_0", "--out", tmp_path / "p.h5ad") == 0

    words = ["map", out, data, "--sample-key", "day", "--cluster-key", "cell_type", "--out", tmp_path / "mapped"]
    assert command(*words) == 0 and command(*words) == 1
    models = LatentFlowModel.load(out / "flow", results), FlatSCVI.load(out / "vae", results) if flatten else stock
    expected, cells = (
        tl.map_query(*models, small, "cell_type", sample_key="day"),
        pd.read_csv(tmp_path / "mapped/cells.csv"),
    )
    assert np.allclose(cells[["time", "sample_time", "A"]], expected[["time", "sample_time", "A"]], atol=1e-3)
    assert pd.read_csv(tmp_path / "mapped/samples.csv")["n_cells"].sum() == small.n_obs
