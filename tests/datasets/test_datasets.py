import gzip
import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from scipy import sparse
from scipy.io import mmwrite

from flatscvi import datasets
from flatscvi.datasets._embryoid_body import SAMPLES


def test_the_simulation_is_seeded_sparse_and_uneven():
    adata = datasets.simulate(501, 200)
    assert adata.shape == (501, 200) and (adata.X != datasets.simulate(501, 200).X).nnz == 0
    assert (adata.X != datasets.simulate(501, 200, seed=1).X).nnz > 0
    depth = np.asarray(adata.X.sum(axis=1))
    assert adata.X.nnz < 0.4 * 501 * 200 and depth.std() > 0.3 * depth.mean()


def test_the_true_velocities_explain_the_change_in_the_data():
    adata = datasets.simulate(20_000, 50, np.linspace(0, 8, 17), depth=1000)
    x, day = adata.X.toarray(), adata.obs["day"].to_numpy()
    means = [1000 * (x / x.sum(axis=1, keepdims=True))[day == t].mean(axis=0) for t in (0, 8)]
    integral = np.trapezoid(adata.varm["true_velocity"], dx=0.5)
    assert np.linalg.norm(integral - (means[1] - means[0])) < 0.1 * np.linalg.norm(integral)


def test_growth_and_arms_shift_the_final_fates():
    def final(**kwargs):
        return datasets.simulate(4000, 10, (0, 8), **kwargs).obs.query("day == 8").eval("a = fate == 'A'")

    assert final()["a"].mean() == pytest.approx(0.5, abs=0.08)
    assert final(growth=0.3)["a"].mean() > 0.7
    by_arm = final(arms={"control": 0, "treated": 1}).groupby("condition", observed=True)["a"].mean()
    assert by_arm["treated"] > by_arm["control"] + 0.25


def test_the_embryoid_body_archive_is_checked_cached_and_read(tmp_path):
    archive, requests = io.BytesIO(), []
    with zipfile.ZipFile(archive, "w") as files:
        for k, sample in enumerate(SAMPLES):
            matrix = io.BytesIO()
            mmwrite(matrix, sparse.coo_matrix([[k + 1, 0], [0, 2], [3, 0]]))
            members = {
                "matrix.mtx": matrix.getvalue(),
                "genes.tsv": b"E1\tA\nE2\tNA\nE3\tA\n",
                "barcodes.tsv": b"AA-1\nCC-1\n",
            }
            for name, content in members.items():
                files.writestr(
                    f"scRNAseq/{sample}/{name}{'.gz' * (k % 2)}", gzip.compress(content) if k % 2 else content
                )

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.headers["User-Agent"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(archive.getvalue())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, checksum = f"http://127.0.0.1:{server.server_port}/file", hashlib.sha256(archive.getvalue()).hexdigest()
        with pytest.raises(ValueError, match="SHA256"):
            datasets.embryoid_body(tmp_path, url)
        datasets.embryoid_body(tmp_path, url, checksum)
        adata = datasets.embryoid_body(tmp_path, url, checksum)
        server.shutdown()
    assert len(requests) == 2 and "flatscvi" in requests[0]
    assert list(adata.var_names) == ["A", "NA", "A-1"] and adata.obs_names.is_unique
    assert adata[adata.obs["day"] == "Day 12-15"].X.toarray().tolist() == [[3, 0, 3], [0, 2, 0]]
