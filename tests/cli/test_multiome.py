import numpy as np
import pandas as pd

from flatscvi import datasets
from flatscvi._io import as_mudata, read_data, write_data
from flatscvi.cli import main


def command(*words):
    return main([*map(str, words)])


def test_a_run_on_an_h5mu_file_answers_for_each_modality(tmp_path, capsys):
    whole, out = datasets.simulate(600, 50, (0, 3, 5, 8), depth=400, n_peaks=300), tmp_path / "out"
    write_data(as_mudata({"gex": whole["rna"], "open": whole["atac"]}, whole.obs[[]]), data := tmp_path / "data.h5mu")
    words = ["run", data, "--time-key", "day", "--cluster-key", "cell_type", "--max-epochs", 40, "--out", out]
    assert command(*words, "--debug", "--n-top-peaks", 100, "--modalities", "rna=gex", "atac=open") == 0
    assert read_data(out / "results.h5mu").obsm["fate_probabilities"].shape[0] == 600
    best = pd.read_csv(out / "drivers.csv").query("fate == 'A' and rank == 1").set_index("modality")["gene"]
    assert whole["rna"].var["driver"][best["gex"]] == whole["atac"].var["driver"][best["open"]] == "A"
    assert " in open)</span>" in (out / "report.html").read_text(encoding="utf-8")

    for name in ("cells.h5mu", "means.csv"):
        assert command("predict", out, "--time", 4, 6, "--n-cells", 50, "--out", tmp_path / name, "--debug") == 0
    cells, means = read_data(tmp_path / "cells.h5mu"), pd.read_csv(tmp_path / "means.csv")
    assert (cells["gex"].shape, cells["open"].shape) == ((100, 50), (100, 100))
    assert np.array_equal(cells["gex"].obsm["X_flatscvi"], cells["open"].obsm["X_flatscvi"])
    assert means["modality"].value_counts().to_dict() == {"open": 200, "gex": 100}
    assert command("map", out, data, "--sample-key", "day", "--out", tmp_path / "mapped", "--debug") == 0
    samples = pd.read_csv(tmp_path / "mapped/samples.csv")
    assert np.abs(samples["time"] - samples["sample"]).max() < 0.75
