"""Findings as one self-contained page."""

import base64
import io
from importlib.metadata import version
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from jinja2 import Environment, PackageLoader

from flatscvi import _keys, pl, tl
from flatscvi.experiment import locate
from flatscvi.report._findings import Findings
from flatscvi.report._models import FlatDecoder

PACKAGES = ("flatscvi", "scvi-tools", "torch", "lightning", "anndata", "scanpy", "pot", "torchdyn")
GEOMETRY_CELLS = 3000
MAX_FATES = 12


def _image(axes: Any) -> str:
    figure, buffer = np.ravel(axes)[0].figure, io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    plt.close(figure)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def render(findings: Findings, settings: dict[str, Any]) -> str:
    """Return the report's HTML. Every label from the data is escaped."""
    flow, vae = findings.flow, findings.vae
    experiment, rng = flow.experiment, np.random.default_rng(0)
    adata, cells = locate(experiment, flow.adata)[0], experiment.cells
    light = AnnData(
        obs=adata.obs.copy(),
        obsm={_keys.LATENT: cells.z, _keys.VELOCITY: findings.velocity},
        uns={**adata.uns, _keys.LATENT_KEY: _keys.LATENT},
    )
    light.obs["time"], light.obs_names = cells.time, np.arange(adata.n_obs).astype(str)
    sample = np.sort(rng.permutation(adata.n_obs)[:GEOMETRY_CELLS])
    ends, course = cells.z[rng.choice(adata.n_obs, (2, 8))], experiment.course(findings.reference)
    widest = max(course.segments, key=lambda segment: segment.gap)
    starts = cells.z[rng.permutation(course.populations[0])[:60]]
    steps = np.interp(np.linspace(0, len(course.segments), 40), range(len(course.times)), course.times)
    color = None if findings.question is None else findings.question.cluster_key
    plots = {
        "flow": pl.history(flow.history),
        "velocity": pl.velocity(light, "time"),
        "paths": pl.paths(
            light,
            flow.get_trajectories(starts, steps, condition=findings.reference),
            color,
        ),
    }
    midway = float(f"{widest.start + widest.gap / 2:.6g}")
    z = flow.sample(midway, n_cells=500, condition=findings.reference)
    prediction = AnnData(obs={_keys.PREDICTED_TIME: np.full(len(z), midway)}, obsm={_keys.LATENT: z})
    plots["predicted"] = pl.predicted(light, prediction, "time")
    if is_flat := isinstance(vae, FlatDecoder):
        geometry = vae.get_geometry(indices=sample).set_axis(light.obs_names[sample])
        plots |= {"vae": pl.history(vae.history), "geometry": pl.geometry(light[sample], geometry)}
        plots["geodesics"] = pl.geodesics(light, vae.get_geodesic(*ends))
        if findings.timing is not None:
            shares = vae.get_modality_shares(indices=sample).set_axis(light.obs_names[sample])
            plots["modalities"] = pl.modality_shares(light[sample], shares)
    images = {name: _image(axes) for name, axes in plots.items()} | _fate_images(findings, light)
    if findings.holdout is not None:
        images["holdout"] = _image(pl.holdout(findings.holdout))
    labels = pd.Series(adata.obs[experiment.keys.time_key].astype(str).to_numpy())
    environment = Environment(loader=PackageLoader("flatscvi.report", ""), autoescape=True)
    return environment.get_template("report.html.jinja").render(
        shape=adata.shape,
        unit=experiment.axis.unit,
        times=[(t, ", ".join(group.unique()), len(group)) for t, group in labels.groupby(cells.time)],
        arms=experiment.conditions,
        reference=findings.reference,
        flatness=vae.get_flatness_summary(n_pairs=100) if is_flat else None,
        has_fates=findings.fates is not None,
        has_clones=experiment.keys.clone_key is not None,
        fate_scores=findings.fate_scores,
        images=images,
        drivers=None if findings.drivers is None else _driver_rows(findings.drivers),
        timing=None if findings.timing is None else findings.timing.groupby("modality", sort=False),
        knock_outs=None if findings.knock_outs is None else _largest_shifts(findings.knock_outs),
        notes=[] if findings.comparison is None else [note for note in findings.comparison["note"].unique() if note],
        holdout=None if findings.holdout is None else tl.summarize_holdout(findings.holdout),
        versions={name: version(name) for name in PACKAGES},
        settings=settings,
    )


def _largest_shifts(table: pd.DataFrame) -> list:
    passed = table[table["pvalue"] < 0.05].sort_values("shift", key=abs, ascending=False)
    return list(passed.groupby("gene").head(3).sort_index().itertuples())


def _significant(drivers: pd.DataFrame) -> pd.DataFrame:
    return drivers.query("qvalue < 0.05 and correlation > 0")


def _driver_rows(drivers: pd.DataFrame) -> list[tuple]:
    """Return each fate, its cells, its number of significant drivers, and the best of them."""
    if "modality" in drivers:
        drivers = drivers.assign(fate=drivers["fate"].astype(str) + " (" + drivers["modality"] + ")")
    passed, sizes = _significant(drivers), drivers.groupby("fate", sort=False)["n_cells"].first()
    genes = {fate: passed.loc[passed["fate"] == fate, "gene"].tolist() for fate in sizes.index}
    return [(fate, n_cells, len(genes[fate]), genes[fate][:10]) for fate, n_cells in sizes.items()]


def _fate_images(findings: Findings, light: AnnData) -> dict[str, str]:
    flow, vae, arm = findings.flow, findings.vae, findings.reference
    if findings.question is None or findings.fates is None:
        return {}
    key, asked = findings.question.cluster_key, vars(findings.question) | {"condition": arm}
    flows = tl.cluster_flows(flow, key, condition=arm, diffusion=findings.question.diffusion)
    images = {
        "fates": _image(pl.fates(light, findings.fates.set_axis(light.obs_names))),
        "sankey": _image(pl.sankey(flows, light, key)),
    }
    shares = findings.fates.mean()
    if findings.comparison is not None:
        common = shares.nlargest(MAX_FATES).index
        images["arms"] = _image(pl.arms(findings.comparison[findings.comparison["fate"].isin(common)]))
    if findings.drivers is None:
        return images
    first = findings.drivers
    first = first[first["modality"] == first["modality"].iloc[0]] if "modality" in first else first
    passed = _significant(first)
    driven = shares[shares.index.isin(passed["fate"])].nlargest(MAX_FATES).index
    drivers = first[first["fate"].isin(driven)]
    reached = tl.fate_probabilities(flow, **asked).any()
    shown = [fate for fate in driven if reached.get(fate)][:4]
    is_gene = passed["gene"].isin(locate(flow.experiment, flow.adata)[0].var_names)  # sets have no trend here
    best = passed[passed["fate"].isin(shown) & is_gene]
    genes = list(dict.fromkeys(best.groupby("fate", sort=False)["gene"].first()))
    if len(driven):
        images["drivers"] = _image(pl.drivers(drivers))
    if genes and vae is not None:
        level = 0.9 if len(flow.experiment.course(arm).times) > 2 else None
        options: dict[str, Any] = {"times": 25, "n_cells": 200, "level": level}
        trends = {fate: tl.gene_trends(flow, vae, genes, fate=fate, **options, **asked) for fate in shown}
        observed = {fate: tl.observed_trends(flow, vae, genes, fate=fate, **asked) for fate in shown}
        images["trends"] = _image(pl.gene_trends(trends, observed, light, key))
    return images
