import re
import subprocess
import sys

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from flatscvi import FlatSCVI, LatentFlowModel, datasets, tl
from flatscvi.cli import main

SCRIPT = "<script>alert(1)</script>"


def command(*words):
    return main([str(word) for word in words])


def test_help_imports_nothing_heavy():
    script = "import sys, flatscvi.cli; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.slow
def test_a_run_writes_models_results_and_a_report_that_predict_reads(tmp_path, capsys):
    adata = datasets.simulate(700, 80, (0, 4, 8), depth=400, arms={"control": 0, "=drug": 1})
    adata.obs["stage"] = adata.obs["day"].map({0: "E18.5", 4: "P3", 8: "P7"})
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories({"A": SCRIPT})
    adata.write_h5ad(data := tmp_path / "data.h5ad")
    before, out = data.read_bytes(), tmp_path / "out"
    words = ["run", data, "--out", out, "--time-key", "stage", "--n-top-genes", 60, "--max-epochs", 10, "--holdout"]
    words += ["--cluster-key", "cell_type", "--condition-key", "condition", "--sample-key", "sample"]
    assert command(*words) == 1 and "--time-map 'E18.5=...' 'P3=...'" in capsys.readouterr().err
    words += ["--time-map", "E18.5=0", "P3=4", "P7=8"]
    assert command(*words) == 0 and data.read_bytes() == before

    results = ad.read_h5ad(out / "results.h5ad")
    assert np.allclose(
        FlatSCVI.load(out / "vae", results).get_latent_representation(), results.obsm["X_flatscvi"], atol=1e-5
    )
    assert np.allclose(LatentFlowModel.load(out / "flow").get_velocity(), results.obsm["velocity_flatscvi"])
    assert (results.X != adata.X).nnz == 0 and set(pd.read_csv(out / "arms.csv")["condition"]) == {"'=drug"}
    assert set(pd.read_csv(out / "arms.csv")["reference"]) == {"control"}
    assert np.allclose(pd.read_csv(out / "fates.csv", index_col="cell"), results.obsm["fate_probabilities"])
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page and "&lt;script&gt;" in page and "mixture" in page
    without_images = re.sub(r'src="data:image/png;base64,[A-Za-z0-9+/=]+"', "", page)
    assert without_images.count("<img") > 8 and not re.search(r"://|src=|href=|url\(|@import", without_images)
    assert command(*words) == 1 and "--overwrite" in capsys.readouterr().err

    words = ["predict", out, "--time", 2, "P3", "--condition", "control", "--n-cells", 50, "--cluster-key", "cell_type"]
    assert command(*words, "--out", tmp_path / "p.h5ad") == 0
    assert ad.read_h5ad(tmp_path / "p.h5ad").obs["time"].value_counts().to_dict() == {2: 50, 4: 50}
    words = ["predict", out, "--time", 9, 2, "--condition", "control", "--cluster-key", "cell_type", "--fate", "B"]
    assert command(*words, "--out", tmp_path / "means.csv") == 1 and "`--extrapolate`" in capsys.readouterr().err
    assert command(*words, "--extrapolate", "--out", tmp_path / "means.csv") == 0
    models = LatentFlowModel.load(out / "flow", results), FlatSCVI.load(out / "vae", results)
    expected = tl.predict_expression(*models, 2, cluster_key="cell_type", fate=["B"], condition="control")
    assert np.allclose(pd.read_csv(tmp_path / "means.csv", index_col=["time", "gene"]).loc[2], expected)
    assert pd.read_csv(tmp_path / "means.csv")["time"].unique().tolist() == [9, 2]
    assert list(models[1].time_residuals) == ["E18.5", "P3", "P7"]


def test_a_run_keeps_every_gene_and_tests_drivers_and_knock_outs(small, tmp_path):
    counts, rare = small.X.toarray(), "gene_39"
    counts[:, -1], counts[0] = 0, np.arange(40) == 39  # only this cell has the gene, and it has no other
    small.layers["counts"], small.X = sparse.csr_matrix(counts), sparse.csr_matrix(np.log1p(counts))
    small.obs["one"] = "all"
    small.write_h5ad(tmp_path / "data.h5ad")
    words = ["run", tmp_path / "data.h5ad", "--time-key", "day", "--max-epochs", 2, "--layer", "counts"]
    words += ["--n-top-genes", 15, "--overwrite", "--out", (out := tmp_path / "out")]
    asked = [
        "--versus",
        "A",
        "B",
        "--genes",
        "gene_1",
        f"pair=gene_2,{rare}",
        "--knock-out",
        "gene_3",
        "--keep-genes",
        "gene_4",
    ]
    assert command(*words, *asked) == 1 and command(*words, "--cluster-key", "cell_type", *asked) == 0

    results = ad.read_h5ad(out / "results.h5ad")
    assert (small.X[1:] != results.X).nnz == 0 and (results.layers["counts"] != small.layers["counts"][1:]).nnz == 0
    vae, flow = FlatSCVI.load(out / "vae", results), LatentFlowModel.load(out / "flow", results)
    assert {"gene_3", "gene_4"} <= set(vae.get_var_names()) and len(vae.get_var_names()) <= 17
    sets = {"gene_1": ["gene_1"], "pair": ["gene_2", rare]}
    expected = tl.driver_genes(flow, vae, "cell_type", versus=("A", "B"), gene_list=sets)
    assert np.allclose(pd.read_csv(out / "drivers.csv")["pvalue"], expected["pvalue"], rtol=1e-3)
    assert np.allclose(
        pd.read_csv(out / "knock_outs.csv")["shift"], tl.screen(flow, vae, "cell_type", "gene_3")["shift"]
    )
    assert command("predict", out, "--time", 2, "--out", tmp_path / "p.h5ad") == 0
    assert ad.read_h5ad(tmp_path / "p.h5ad").var_names.equals(small.var_names)

    assert command(*words, "--cluster-key", "one") == 0 and not (out / "knock_outs.csv").exists()
    assert "No gene is a significant driver" in (page := (out / "report.html").read_text()) and "gene_0" not in page


def test_a_run_answers_the_users_own_question(small, tmp_path):
    small.obs["gate"] = np.tile([1, 2], 120)
    small.write_h5ad(tmp_path / "data.h5ad")
    words = ["run", tmp_path / "data.h5ad", "--time-key", "day", "--out", (out := tmp_path / "out"), "--max-epochs", 2]
    words += ["--cluster-key", "cell_type", "--fates", "mature=A,B", "--end-time", 1, "--resamples", 3]
    assert command(*words, "--couple-within", "sample", "--couple-within", "gate") == 0
    results = ad.read_h5ad(out / "results.h5ad")
    flow, early = LatentFlowModel.load(out / "flow", results), results.obs["day"] <= 1
    expected = tl.fate_probabilities(flow, "cell_type", end_time=1, fates={"mature": ["A", "B"]}, n_resamples=3)
    assert np.allclose(results.obsm["fate_probabilities"][early], expected.estimate)
    assert np.allclose(results.obsm["fate_probabilities_sd"][early], expected.sd)
    assert results.obsm["fate_probabilities"][~early].isna().all(axis=None)
    assert command("predict", out, "--time", 2, "--group", "sample_2", "--group", 1, "--out", tmp_path / "p.h5ad") == 0
    assert set(ad.read_h5ad(tmp_path / "p.h5ad").obs[["sample", "gate"]].itertuples(False)) == {("sample_2", 1)}


@pytest.mark.filterwarnings("ignore")
def test_holdout_reads_zarr_and_merges_its_shards(small, tmp_path, capsys):
    small.write_zarr(tmp_path / "data.zarr")
    words = ["holdout", tmp_path / "data.zarr", "--time-key", "day", "--out", tmp_path / "out", "--max-epochs", 2]
    words += ["--methods", "mixture", "--flatness-weights", 3]
    assert [command(*words, *more) for more in (["--shard", "0/2"], ["--shard", "1/2"], [])] == [0, 0, 0]
    assert set(pd.read_csv(tmp_path / "out/holdout.csv")["method"]) == {"noise_floor", "mixture", "flat, λ = 3"}
    assert "mixture of the neighbouring" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("missing.h5ad", [], "does not exist"),
        ("cut.h5ad", [], "not a whole AnnData"),
        ("logged.h5ad", [], "--layer counts"),
        ("logged.h5ad", ["--time-key", "hour"], "no column 'hour'"),
        ("logged.h5ad", ["--batch-key", "day"], "--allow-confounded-batches"),
        ("out/results.h5ad", ["--overwrite"], "would change the input"),
        ("logged.h5ad", ["--layer", "counts", "--n-latent", 600], "up to 512"),
        ("logged.h5ad", ["--layer", "counts", "--growth-penalty", 0], "--growth-penalty"),
        ("logged.h5ad", ["--cluster-key", "cell_type", "--diffusion", 1000], "--diffusion"),
        ("logged.h5ad", ["--cluster-key", "cell_type", "--fates", "A", "x=A,B"], "twice"),
        ("logged.h5ad", ["--cluster-key", "cell_type", "--condition-key", "sample"], "--reference is one of"),
        ("logged.h5ad", ["--accelerator", "mps"], "--accelerator cpu"),
        ("seurat.rds", [], "anndataR::write_h5ad"),
        ("tenx", [], "read_10x_mtx"),
    ],
)
def test_errors_are_one_line_before_any_training(small, tmp_path, capsys, file, options, message):
    (tmp_path / "out").mkdir()
    small.X = small.X.log1p()
    small.write_h5ad(tmp_path / ("out/results.h5ad" if "out" in file else "logged.h5ad"))
    (tmp_path / "cut.h5ad").write_bytes(b"\x89HDF")
    (tmp_path / "tenx").mkdir()
    for name in ("seurat.rds", "tenx/matrix.mtx.gz"):
        (tmp_path / name).touch()
    assert command("run", tmp_path / file, "--time-key", "day", "--out", tmp_path / "out", *options) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1 and not list(tmp_path.rglob("*.ckpt"))
