"""Findings as one self-contained page."""

from importlib.metadata import version
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader

from flatscvi import tl
from flatscvi._checks import modalities_of, obs_column
from flatscvi.experiment import locate
from flatscvi.report._figures import Figures
from flatscvi.report._findings import Findings
from flatscvi.report._models import FlatDecoder, Trained
from flatscvi.report._story import FEW_CELLS, N_RESAMPLES, Story
from flatscvi.tl._models import time_label
from flatscvi.training import default_batch_size, default_epochs

PACKAGES = ("flatscvi", "scvi-tools", "torch", "lightning", "anndata", "scanpy", "pot", "torchdyn")
MAX_CONDITION = 2.0
LEAST_SCHEDULE = 0.25  # of the default one
MAX_FALL = 0.01  # of the VAE's loss over the last fifth of its training


def _last_fall(model: Trained, name: str) -> float | None:
    """Return the share by which a loss fell over the last fifth of the epochs."""
    if len(losses := model.history.get(name, pd.DataFrame()).to_numpy().ravel()) < 2:
        return None
    return float(1 - losses[-1] / losses[-1 - max(1, len(losses) // 5)])


def render(findings: Findings, settings: dict[str, Any], basis: str) -> str:
    """Return the report's HTML, drawn on ``obsm[basis]``. Every label from the data is escaped."""
    flow, vae, experiment = findings.flow, findings.vae, findings.flow.experiment
    (adata, rows), story = locate(experiment, flow.adata), None if findings.question is None else Story(findings)
    labels = pd.Series(obs_column(adata, experiment.keys.time_key).astype(str).to_numpy()[rows])
    flatness, fall, alerts = None, None, []
    if isinstance(vae, FlatDecoder):
        flatness, fall = vae.get_flatness_summary(n_pairs=100), _last_fall(vae, "elbo_validation")
        if flatness["condition_number"] > MAX_CONDITION and settings.get("--flatness-weight") != 0:
            alerts.append(f"The latent space is not flat: its condition number is {flatness['condition_number']:.1f}.")
        # The rate decays with the schedule, so even one that is far too short ends on a level loss.
        usual = default_epochs(len(rows), default_batch_size(len(rows)))
        if (fall or 0) > MAX_FALL or len(vae.history["train_loss"]) < LEAST_SCHEDULE * usual:
            alerts.append("The VAE had not finished learning.")
    environment = Environment(loader=PackageLoader("flatscvi.report", ""), autoescape=True)
    environment.filters |= {"count": "{:,}".format, "percent": "{:.0%}".format, "time": "{:g}".format}
    return environment.get_template("report.html.jinja").render(
        findings=findings,
        story=story,
        few_cells=FEW_CELLS,
        n_resamples=N_RESAMPLES,
        images=Figures(findings, story, basis),
        alerts=alerts,
        n_cells=len(rows),
        features={name: part.n_vars for name, part in modalities_of(adata).items()} or {"": adata.n_vars},
        time_label=time_label(flow),
        times=[(t, ", ".join(group.unique()), len(group)) for t, group in labels.groupby(experiment.cells.time)],
        arms=experiment.conditions,
        has_clones=experiment.keys.clone_key is not None,
        has_prior=experiment.keys.growth_key is not None,
        flatness=flatness,
        falls={"vae": fall, "flow": _last_fall(flow, "flow_loss_train")},
        knock_outs=None if findings.knock_outs is None else _largest_shifts(findings.knock_outs),
        notes=[] if findings.comparison is None else [note for note in findings.comparison["note"].unique() if note],
        holdout=None if findings.holdout is None else tl.summarize_holdout(findings.holdout),
        versions={name: version(name) for name in PACKAGES},
        settings=settings,
    )


def _largest_shifts(table: pd.DataFrame) -> list:
    passed = table[table["pvalue"] < 0.05].sort_values("shift", key=abs, ascending=False)
    return list(passed.groupby("gene").head(3).sort_index().itertuples())
