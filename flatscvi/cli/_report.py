"""What a run is asked, and drawing its report again."""

import json
from argparse import Namespace
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd

from flatscvi import _keys
from flatscvi._checks import obs_column
from flatscvi._io import staged
from flatscvi.cli import _flags
from flatscvi.cli._output import say
from flatscvi.cli._parser import build_parser
from flatscvi.cli._saved import load_run, saved_flags
from flatscvi.experiment import Counts, Experiment, all_counts
from flatscvi.expression import read_features
from flatscvi.report import Findings, basis_or_umap, find_basis, render

_NOT_SETTINGS = ("command", "out", "run", "data", "overwrite", "debug", "is_follower")


def questions(experiment: Experiment, adata: ad.AnnData, args: Namespace) -> dict[str, Any]:
    """Return what the flags ask of the models, checked."""
    find_basis(adata, args.basis)
    reference = _flags.named(args.reference, experiment.courses, "--reference")
    if reference is None and args.cluster_key is None:  # nothing is compared, and the report says which arm it shows
        reference = next(iter(experiment.courses))
    reference = experiment.reference(reference, "--reference")
    part = _flags.first_part(adata, args)
    question, knock_out = (
        _flags.question(experiment, adata, reference, args),
        _flags.genes(args.knock_out, part.var_names),
    )
    for genes in filter(None, [knock_out, args.keep_genes]):
        read_features(genes, part.var_names)
    drivers, layers = (
        _flags.driver_options(experiment, adata, question, args),
        [args.layer] if args.layer else [None, "counts"],
    )
    if args.latent_key and drivers and not Counts.find(part, np.arange(part.n_obs), layers):
        if args.layer or args.versus or args.genes:
            all_counts(experiment, adata, None, args.layer)  # which says what is wrong with them
        drivers = {}
    return {"reference": reference, "question": question, "driver_options": drivers, "knock_out": knock_out}


def flags_of(args: Namespace) -> dict[str, Any]:
    """Return the flags that are set, as a run's results keep them."""
    given = {k: v for k, v in vars(args).items() if v is not None and v is not False and v != []}
    kept = {key: value for key, value in given.items() if key not in _NOT_SETTINGS} | {"data": str(args.data.name)}
    return json.loads(json.dumps(kept, default=str))


def page(findings: Findings, args: Namespace) -> str:
    """Return the report. If it needs a UMAP, that is left in the flow's data."""
    flow = findings.flow
    basis = basis_or_umap(flow.adata, args.basis, str(flow.experiment.keys.latent_key))
    settings = {k if k == "data" else f"--{k.replace('_', '-')}": v for k, v in flags_of(args).items()}
    return render(findings, settings, basis)


def report(args: Namespace) -> None:
    """Ask a saved run what it was asked, but for the flags that are given now."""
    flow, vae = load_run(args)
    keys, given = flow.experiment.keys, {k: v for k, v in vars(args).items() if v is not None and v is not False}
    if not (saved := saved_flags(flow)) and args.cluster_key is None and _keys.FATES in flow.adata.obsm:
        raise ValueError(f"{args.run} has fates, but did not record of which clusters. Name them with --cluster-key.")
    if args.cluster_key not in (None, saved.get("cluster_key")) or args.fates:  # they named the earlier clusters
        saved = {key: value for key, value in saved.items() if key not in ("fates", "versus")}
    defaults = build_parser().parse_args(
        ["run", "./" + saved.pop("data", args.run.resolve().name), "--out", "-", "--time-key", "-"]
    )
    known = {"time_key": keys.time_key, "layer": flow.adata.uns.get(_keys.COUNTS_LAYER)}
    args = Namespace(**vars(defaults) | known | saved | given | {"is_follower": False})
    if args.cluster_key is not None:
        flow.adata.obs[args.cluster_key] = obs_column(flow.adata, args.cluster_key).array
    scores = args.run / "holdout.csv"
    holdout = pd.read_csv(scores, dtype={"group": str}) if scores.exists() else None
    findings = Findings.collect(
        flow, vae, n_resamples=None, holdout=holdout, **questions(flow.experiment, flow.adata, args)
    )
    with staged(args.out.parent) as stage:
        (stage / args.out.name).write_text(page(findings, args), encoding="utf-8")
    say(args, f"Wrote {args.out}.")
