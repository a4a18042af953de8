import anndata as ad
import numpy as np
import pytest
from scipy import sparse

from flatscvi import datasets
from flatscvi._counts import check_counts, read_rows

REAL = [
    "lung_dev_cohen2018",
    "celegans_packer2019",
    "mesc_ra_semrau2017",
    "malaria_pb_howick2019_inferredtime",
    "mef_schiebinger2019_tiny",
    "pancreas_bastidas2019_e15_notime",
]
SIMULATED = {"simulated_shallow": 400, "simulated_deep": 100_000}  # a cell's median total count


def scaled(x, total):
    return x / x.sum(axis=1, keepdims=True) * total


NOT_COUNTS = {
    "per 10,000": (lambda x: scaled(x, 1e4), "depth-normalised"),
    "per million": (lambda x: scaled(x, 1e6), "depth-normalised"),
    "per median": (lambda x: scaled(x, np.median(x.sum(axis=1))), "depth-normalised"),
    "logged": (lambda x: np.log1p(scaled(x, 1e4)), "log-normalised"),
    "log2 per million": (lambda x: np.log2(1 + scaled(x, 1e6)), "log-normalised"),
    "logged raw": (np.log1p, "log-normalised"),
    "z-scored": (lambda x: (x - x.mean(axis=0)) / (x.std(axis=0) + 1), "negative"),
}


@pytest.fixture(params=[*SIMULATED, *REAL])
def matrix(request):
    if request.param in SIMULATED:
        return datasets.simulate(600, 500, depth=SIMULATED[request.param]).X
    return ad.read_h5ad(request.getfixturevalue("data_dir") / f"{request.param}.h5ad").X


@pytest.mark.parametrize("step", [1, 3])
def test_counts_are_told_from_normalised_ones(matrix, step):
    x = matrix[:: 1 + matrix.shape[0] // 300].toarray()
    rng = np.random.default_rng(0)

    def check(values):
        check_counts(ad.AnnData(sparse.csr_matrix(values[x[:, ::step].sum(axis=1) > 0, ::step].astype(np.float32))))

    ambient = np.maximum(x - 0.05 * x.sum(axis=1, keepdims=True) * x.sum(axis=0) / x.sum(), 0)  # as SoupX subtracts
    for counts in (x, ambient, x * rng.uniform(0.7, 1, x.shape), x * rng.uniform(0.8, 1, (len(x), 1))):
        check(counts)
    for transform, message in NOT_COUNTS.values():
        with pytest.raises(ValueError, match=message):
            check(transform(x))


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "NaN"), (np.inf, "infinite"), (-1, "negative"), (0, "no counts")]
)
def test_one_bad_cell_is_found_and_named(small, value, message):
    small.X = small.X.toarray()
    small.X[217] = value
    with pytest.raises(ValueError, match=rf"{message}.* 1 cell \('cell_217'\)"):
        check_counts(small)


def test_the_error_points_to_the_counts(small):
    small.raw = small.copy()
    small.X = small.X.log1p()
    with pytest.raises(ValueError, match="layer='counts'"):
        check_counts(small)
    del small.layers["counts"]
    with pytest.raises(ValueError, match=r"adata\.raw\.to_adata"):
        check_counts(small)


@pytest.mark.parametrize("dense", [False, True])
def test_rows_on_disk_come_in_the_order_asked(small, tmp_path, dense):
    expected, rows = small.X.toarray(), np.array([200, 9, 2, 9, 5])
    ad.AnnData(expected if dense else small.X).write_h5ad(tmp_path / "x.h5ad")
    assert (read_rows(ad.read_h5ad(tmp_path / "x.h5ad", backed="r").X, rows).toarray() == expected[rows]).all()


@pytest.mark.parametrize("ambient", [False, True])
@pytest.mark.parametrize("kind", ["per 10,000", "logged", "log2 per million", "logged raw"])
def test_one_normalised_sample_is_enough(kind, ambient):
    x = datasets.simulate(1200, 200, depth=2000).X.toarray()
    mixed = x * np.random.default_rng(0).uniform(0.7, 1, x.shape) if ambient else x.copy()
    mixed[100:140] = NOT_COUNTS[kind][0](x[100:140])
    with pytest.raises(ValueError, match=NOT_COUNTS[kind][1]):
        check_counts(ad.AnnData(mixed))


def test_values_per_length_of_gene_are_not_counts():
    x = datasets.simulate(600, 200, depth=2000).X.toarray()
    rate = x / np.random.default_rng(0).uniform(0.5, 5, 200)
    for values in (1e6 * rate / x.sum(axis=1, keepdims=True), scaled(rate, 1e6)[:, :80]):
        with pytest.raises(ValueError, match="TPM or FPKM"):
            check_counts(ad.AnnData(values))


@pytest.mark.parametrize("depth", [15, 40, 400])
def test_reads_shared_among_genes_are_counts_though_shallow_cells_have_equal_totals(depth):
    x = datasets.simulate(3000, 100, depth=depth).X.toarray().astype(float)
    x[0, 50] += 30
    x[:, :10] = x[:, :10].sum(axis=1, keepdims=True) * np.random.default_rng(0).dirichlet(np.ones(10), len(x))
    x[0, 0] += 0.5
    check_counts(ad.AnnData(x))
    x[100:700] = scaled(x[100:700], 1e4)
    with pytest.raises(ValueError, match="depth-normalised"):
        check_counts(ad.AnnData(x))
