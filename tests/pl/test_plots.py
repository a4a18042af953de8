import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from fitting import as_cells
from matplotlib.colors import to_hex

from flatscvi import pl, tl
from flatscvi.pl._view import View


@pytest.fixture(autouse=True)
def _close():
    yield
    plt.close("all")


@pytest.fixture
def cells():
    z = np.random.default_rng(0).normal(size=(2000, 3)) * [3, 2, 0.1]
    adata = as_cells(z, 0, type=pd.Categorical(np.where(z[:, 0] > 0, "$x^{$", "_b")))
    adata.obsm["X_umap"], adata.obsm["velocity_flatscvi"] = z[:, [1, 0]], np.tile([1.0, 0, 0], (2000, 1))
    return adata


def test_scanpys_colours_are_used_and_labels_stay_text(cells):
    cells.uns["type_colors"] = ["#ff0000", "#0000ff"]
    ax = plt.subplots()[1]
    assert pl.embedding(cells, "type", "umap", ax=ax) is ax
    ax.figure.canvas.draw()
    dots = ax.collections[0]
    assert {to_hex(c) for c in dots.get_facecolors()[dots.get_offsets()[:, 1] > 0]} == {"#ff0000"}
    assert len(ax.get_legend().get_texts()) == 2


def test_streams_follow_the_velocity_on_another_embedding(cells):
    steps = np.concatenate(
        [np.diff(line, axis=0) for line in pl.velocity(cells, basis="umap").collections[1].get_segments()]
    )
    assert steps[:, 1].sum() > 5 * np.abs(steps[:, 0]).sum()


def test_points_land_on_their_cells(cells):
    path = cells.obsm["X_flatscvi"][:6].reshape(3, 2, 3)
    drawn = pl.paths(cells, path, basis="umap").collections[2].get_offsets()
    assert np.allclose(np.sort(drawn, axis=0), np.sort(cells.obsm["X_umap"][:2], axis=0), atol=1e-4)


def test_charts_draw_their_frames(trained_arms):
    adata, vae, flow = trained_arms
    bars = pl.sankey(tl.cluster_flows(flow, "cell_type", "treated"), adata, "cell_type").containers[-1]
    last = adata.obs.query("day == 8 and condition == 'treated'")["cell_type"]
    assert [bar.get_height() for bar in bars] == pytest.approx([(last == fate).mean() for fate in "AB"])
    comparison = tl.compare_fates(flow, "cell_type", "control")
    assert np.allclose(
        pl.arms(comparison)[0].collections[-1].get_offsets()[:, 1], comparison.query("fate == 'A'")["difference"]
    )
    trends = tl.gene_trends(flow, vae, ["gene_1"], times=5, condition="control")
    assert np.allclose(pl.gene_trends(trends)[0].lines[0].get_ydata(), trends["gene_1"])
    table = tl.driver_genes(flow, vae, "cell_type")
    assert pl.drivers(table).images[0].get_array().max() == table["correlation"].max()


def test_two_samples_of_one_population_are_drawn_the_same_way_up():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(6000, 6)) * [4, 2, 1, 1, 1, 1] @ np.linalg.qr(rng.normal(size=(6, 6)))[0]
    views = [View(as_cells(part, 0), None, "X_flatscvi").place(z) for part in np.split(z, 10)]
    assert all(np.abs(view - views[0]).mean() < 0.5 for view in views)


def test_a_subset_keeps_the_wholes_axes_and_colours(trained):
    adata, drawn = trained[0], []
    for part in (adata, adata[adata.obs["cell_type"] == "B"].copy()):
        ax = pl.embedding(part, "cell_type")
        dots = ax.collections[0]
        drawn.append(
            {(*xy.round(4), to_hex(c)) for xy, c in zip(dots.get_offsets().data, dots.get_facecolors(), strict=True)}
        )
        drawn.append(ax.get_xlim() + ax.get_ylim())
    assert drawn[2] < drawn[0] and np.allclose(drawn[1], drawn[3])


def test_a_gene_is_drawn_log_normalised_and_growth_around_zero(trained):
    adata = trained[0].copy()
    counts = adata.X.toarray()
    shown = pl.embedding(adata, "gene_3").collections[0].get_array()
    assert np.allclose(np.sort(shown), np.sort(np.log1p(1e4 * counts[:, 3] / counts.sum(axis=1))), atol=1e-4)
    adata.obs["growth_rate"] = np.linspace(-0.1, 1, adata.n_obs)
    assert sum(pl.embedding(adata, "growth_rate").collections[0].get_clim()) == 0


def test_the_tree_and_the_sankey_name_what_comes_from_what(trained):
    adata, _, flow = trained
    flows = tl.cluster_flows(flow, "cell_type")
    ax = pl.lineage_tree(flows, adata, "cell_type")
    names = [label.get_text() for label in ax.get_yticklabels()]
    assert {(names[a.xyann[1]], names[a.xy[1]]) for a in ax.texts} == {("progenitor", "A"), ("progenitor", "B")}
    assert {label.get_text() for label in pl.sankey(flows).texts} == {"progenitor", "A", "B"}
    assert ax.get_xlabel().startswith("time (days)")
