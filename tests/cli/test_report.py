import shutil

import anndata as ad
import pytest

from flatscvi import _keys, datasets
from flatscvi._io import write_h5ad
from flatscvi.cli import main


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    adata, folder = datasets.simulate(500, 40, (0, 4, 8), depth=400), tmp_path_factory.mktemp("report")
    adata.obs["side"], adata.obsm["X_mine"] = "<" + adata.obs["fate"].astype(str), adata.obsm["true_state"][:, :2]
    write_h5ad(adata, folder / "data.h5ad")
    words = ["--time-key", "day", "--cluster-key", "cell_type", "--basis", "mine", "--max-epochs", "5", "--debug"]
    assert main(["run", str(folder / "data.h5ad"), *words, "--out", str(folder / "out")]) == 0
    return folder / "out"


def test_the_report_leads_with_findings_and_says_that_training_was_short(run):
    page = (run / "report.html").read_text(encoding="utf-8")
    assert page.index("had not finished learning") < page.index("have become at 8") < page.index("<h2>Diagnostics")


def test_the_report_is_drawn_again_as_it_was_or_with_other_clusters_and_genes(run, tmp_path):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert main(["report", str(run), "--debug"]) == 0
    words = ["--cluster-key", "side", "--genes", "gene_1", "--out", str(tmp_path / "other.html")]
    assert main(["report", str(run), *words, "--debug"]) == 0 and main(["report", str(run), *words]) == 1
    page = (tmp_path / "other.html").read_text(encoding="utf-8")
    assert "<td>&lt;A</td>" in page and "The genes that you named" in page
    after = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    for files in (before, after):
        files[run / "report.html"] = files[run / "report.html"].split(b"Settings and versions")[0]
    assert after == before


def test_a_run_that_kept_no_flags_does_not_lose_its_reports_fates(run, tmp_path, capsys):
    old = shutil.copytree(run, tmp_path / "old")
    del (results := ad.read_h5ad(old / "results.h5ad")).uns[_keys.RUN]
    write_h5ad(results, old / "results.h5ad")
    assert main(["report", str(old)]) == 1 and "--cluster-key" in capsys.readouterr().err
    assert (old / "report.html").read_bytes() == (run / "report.html").read_bytes()
