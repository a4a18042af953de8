"""The report's figures."""

import base64
import io
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData

from flatscvi import _keys, pl, tl
from flatscvi.experiment import locate
from flatscvi.pl._style import panels, text
from flatscvi.report._findings import Findings
from flatscvi.report._models import FlatDecoder
from flatscvi.report._story import FEW_CELLS, Story

GEOMETRY_CELLS = 3000
MAX_FATES, MAX_TRENDS, MAX_LINEAGES = 24, 12, 4


def _image(axes: Any) -> str:
    figure, buffer = np.ravel(axes)[0].figure, io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    plt.close(figure)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


class Figures(dict[str, str]):
    """Each figure's name → its image, as a URL that holds it."""

    def __init__(self, findings: Findings, story: Story | None, basis: str) -> None:
        self._findings, self._rng, self._basis, flow = findings, np.random.default_rng(0), basis, findings.flow
        (adata, rows), cells = locate(flow.experiment, flow.adata), flow.experiment.cells
        obsm = {_keys.LATENT: cells.z, _keys.VELOCITY: findings.velocity}
        self._cells = AnnData(
            obs=adata.obs.iloc[rows].set_axis(np.arange(len(rows)).astype(str)),
            obsm={basis: np.asarray(adata.obsm[basis])[rows]} | obsm,
            uns={**adata.uns, _keys.LATENT_KEY: _keys.LATENT},
        )
        self._cells.obs[_keys.TIME] = cells.time
        self._of_the_flow()
        if isinstance(findings.vae, FlatDecoder):
            self._of_the_vae(findings.vae)
        if story is not None:
            self._of_fates(story)
        if findings.holdout is not None:
            self["holdout"] = _image(pl.holdout(findings.holdout))

    def _of_the_flow(self) -> None:
        flow, arm, cells, basis = self._findings.flow, self._findings.reference, self._cells, self._basis
        ax = pl.velocity(cells, _keys.TIME, basis)
        ax.figure.axes[-1].set_ylabel("time")
        self["velocity"], self["flow"] = _image(ax), _image(pl.history(flow.history))
        if (rates := self._findings.growth_rate) is not None:
            cells.obs[_keys.GROWTH_RATE] = rates
            self["growth"] = _image(pl.embedding(cells, _keys.GROWTH_RATE, basis)) if rates.any() else ""
        widest = max(flow.experiment.course(arm).segments, key=lambda segment: segment.gap)
        z = flow.sample(midway := float(f"{widest.start + widest.gap / 2:.6g}"), n_cells=500, condition=arm)
        prediction = AnnData(obs={_keys.PREDICTED_TIME: np.full(len(z), midway)}, obsm={_keys.LATENT: z})
        self["predicted"] = _image(
            pl.predicted(cells, prediction, getattr(self._findings.question, "cluster_key", None), basis)
        )

    def _of_the_vae(self, vae: FlatDecoder) -> None:
        rows = np.sort(self._rng.permutation(self._cells.n_obs)[:GEOMETRY_CELLS])
        some, ends = self._cells[rows], self._cells.obsm[_keys.LATENT][self._rng.choice(rows, (2, 8))]
        self["vae"] = _image(pl.history(vae.history))
        self["geometry"] = _image(
            pl.geometry(some, vae.get_geometry(indices=rows).set_axis(some.obs_names), basis=self._basis)
        )
        self["geodesics"] = _image(pl.geodesics(self._cells, vae.get_geodesic(*ends)))
        if self._findings.timing is not None:
            shares = vae.get_modality_shares(indices=rows).set_axis(some.obs_names)
            self["modalities"] = _image(pl.modality_shares(some, shares, self._basis))

    def _of_fates(self, story: Story) -> None:
        findings, cells, key = self._findings, self._cells, self._findings.asked["cluster_key"]
        assert findings.fates is not None and findings.flows is not None
        fates = list(
            findings.asked["fates"] or [e.name for e in story.ends if e.n_cells >= FEW_CELLS] or findings.fates
        )
        cells.obs[key], fates = cells.obs[key].astype("category"), fates[:MAX_FATES]
        self["clusters"] = _image(pl.embedding(cells, key, self._basis, on_data=True))
        self["tree"], self["sankey"] = (
            _image(plot(findings.flows, cells, key)) for plot in (pl.lineage_tree, pl.sankey)
        )
        self["fates"] = _image(pl.fates(cells, findings.fates.set_axis(cells.obs_names), fates, self._basis))
        if findings.comparison is not None:
            self["arms"] = _image(pl.arms(findings.comparison[findings.comparison["fate"].isin(fates)]))
        if findings.drivers is None:
            return
        drivers = findings.drivers[findings.drivers["fate"].isin(fates)]
        drivers = (
            drivers[drivers["modality"] == drivers["modality"].iloc[0]]
            if "modality" in drivers and len(drivers)
            else drivers
        )
        best = findings.significant.merge(drivers[["fate", "gene"]].drop_duplicates())
        if len(best):
            self["drivers"] = _image(pl.drivers(drivers, n_genes=int(np.clip(60 // len(fates), 3, 10))))
        if findings.vae is not None:
            reached = tl.fate_probabilities(findings.flow, **findings.asked).any()
            self._trends([fate for fate in fates if reached.get(fate)], best)

    def _trends(self, fates: list, best: pd.DataFrame) -> None:
        """Draw the genes that were asked for along the first lineages, or else each lineage's best driver."""
        findings, genes = self._findings, self._findings.genes
        plots: list[tuple[Any, list]]
        if genes is not None and findings.drivers is not None:
            names = [name for name in genes if (findings.drivers["gene"] == name).any()][:MAX_TRENDS]
            plots = [
                ({name: genes[name] for name in names} if isinstance(genes, dict) else names, fates[:MAX_LINEAGES])
            ]
        else:
            top = best.groupby("fate", sort=False)["gene"].first()
            plots = [([top[fate]], [fate]) for fate in fates if fate in top.index][:MAX_TRENDS]
        if not (n := sum(len(asked) * bool(lineages) for asked, lineages in plots)):
            return
        level = 0.9 if len(findings.flow.experiment.course(findings.reference).times) > 2 else None
        grid = panels(None, n, (3.4, 2.6))
        for place, (asked, lineages) in enumerate(plots):
            models, options = (findings.flow, findings.vae, asked), findings.asked
            trends = {
                f: tl.gene_trends(*models, fate=f, times=25, n_cells=200, level=level, **options) for f in lineages
            }
            observed = {f: tl.observed_trends(*models, fate=f, **options) for f in lineages}
            (ax, *_) = pl.gene_trends(
                trends, observed, self._cells, options["cluster_key"], grid[place : place + len(asked)]
            )
            if len(lineages) == 1:
                ax.set_title(f"{ax.get_title()}, towards {text(lineages[0])}")
        self["trends"] = _image(grid)
