import anndata as ad
import numpy as np
import pytest
from scipy import sparse

from flatscvi import pp
from flatscvi.pp._growth import APOPTOSIS, PROLIFERATION


def test_selection_finds_variable_genes_and_drops_emptied_cells():
    rng = np.random.default_rng(0)
    x = rng.poisson(rng.uniform(0.5, 4, 300), (400, 300))
    x[:, :10] = rng.poisson(rng.uniform(1, 3, 10) * 2 * (rng.random((400, 10)) < 0.5))
    x[:, 299], x[7] = 0, 0
    x[7, 299] = 1
    chosen = pp.select_genes(ad.AnnData(sparse.csr_matrix(x)), 30)
    assert set(map(str, range(10))) <= set(chosen.var_names) and chosen.shape == (399, 30)
    assert (chosen.X.toarray() == np.delete(x, 7, axis=0)[:, chosen.var_names.astype(int)]).all()


@pytest.fixture
def cycling():
    names = [gene.title() for gene in PROLIFERATION.split()[:20] + APOPTOSIS.split()[:20]]
    rates = np.tile(np.random.default_rng(0).uniform(0.5, 3, 400), (300, 1))
    rates[:, :40] = 0.5
    rates[:100, :20] = rates[100:200, 20:40] = 5
    adata = ad.AnnData(np.random.default_rng(1).poisson(rates))
    adata.var_names = names + [f"g{i}" for i in range(360)]
    adata.obs["hours"], adata.obs["number"] = np.tile(["0h", "12h"], 150), np.tile([0, 12], 150)
    return adata


def test_growth_prior_has_the_right_sign_and_unit(cycling):
    pp.growth_prior(cycling, time_unit="days", key_added="daily")
    pp.growth_prior(cycling, "hours")
    dividing, dying, resting = cycling.obs["daily"].to_numpy().reshape(3, 100).mean(axis=1)
    assert dividing > 1 and dying < -1 and abs(resting) < 0.2
    assert np.allclose(cycling.obs["growth_prior"] * 24, cycling.obs["daily"])


def test_growth_prior_guesses_neither_unit_nor_genes(cycling):
    with pytest.raises(ValueError, match="time_unit"):
        pp.growth_prior(cycling, "number")
    with pytest.raises(ValueError, match="proliferation_genes"):
        pp.growth_prior(cycling[:, 40:].copy(), time_unit="days")
    pp.growth_prior(cycling, time_unit="days", proliferation_genes=cycling.var_names[20:40], apoptosis_genes=[])
    assert cycling.obs["growth_prior"][100:200].mean() > 1
