"""What each subcommand does."""

import shutil
from argparse import Namespace
from pathlib import Path
from typing import Any

import anndata as ad
import pandas as pd
import scvi
from lightning.pytorch.utilities import rank_zero_only

from flatscvi import _keys, datasets, pp, tl
from flatscvi._checks import as_list, one_of, whole
from flatscvi._io import read_data, staged, write_csv, write_h5ad
from flatscvi._scvi import quietly
from flatscvi.cli._parser import build_parser
from flatscvi.experiment import Experiment, Keys, clusters, named_batches
from flatscvi.flow import LatentFlowModel
from flatscvi.report import Findings, Question, render
from flatscvi.vae import FlatSCVI

RUN_FOLDS = 3
UNFINISHED = "flatscvi_checkpoints"  # in --out, until the run is complete


@rank_zero_only
def _say(message: str) -> None:
    print(message, flush=True)


def _flow_keys(args: Namespace) -> dict[str, Any]:
    keys = ("time_key", "condition_key", "couple_within", "sample_key", "growth_key", "allow_confounded_batches")
    return {key: getattr(args, key) for key in keys} | {"time_map": dict(args.time_map) if args.time_map else None}


def _settings(args: Namespace) -> dict[str, dict]:
    return {
        "vae": {"n_latent": args.n_latent, "flatness_weight": args.flatness_weight},
        "vae_train": {"max_epochs": args.max_epochs},
        "flow": {"interpolation": args.interpolation, "unbalanced": not args.balanced},
    }


def _named(text: str | None, options: Any, flag: str) -> Any:
    """Return the label that is typed as ``text``: arms and groups may be numbers."""
    labels = {str(label): label for label in options}
    if text is not None:
        one_of(flag, text, list(labels))
    return None if text is None else labels[text]


def demo(args: Namespace) -> None:
    """Run the whole job on the simulation."""
    given = ["run", "simulation", "--out", "-", "--time-key", "day", "--cluster-key", "cell_type"]
    _say("Simulating a time course in which progenitors choose between two fates.")
    _run(datasets.simulate(seed=args.seed), Namespace(**vars(build_parser().parse_args(given)) | vars(args)))


def run(args: Namespace) -> None:
    """Run the whole job on a file."""
    _run(read_data(args.data), args)


def _question(experiment: Experiment, adata: ad.AnnData, reference: Any, args: Namespace) -> Question | None:
    """Return the fates that the flags ask for, checked."""
    if args.cluster_key is None:
        if args.fates or args.end_time or args.resamples:
            raise ValueError("--fates, --end-time and --resamples need --cluster-key.")
        return None
    known = clusters(experiment, adata, args.cluster_key).unique()
    end_time = None if args.end_time is None else experiment.axis.resolve(args.end_time)
    experiment.reaching(end_time, reference)
    if args.resamples is not None:
        whole("--resamples", args.resamples, 2)
    fates = {}
    for text in args.fates or []:
        name, _, listed = text.partition("=")
        name, members = (text, [text]) if text in map(str, known) or not listed else (name, listed.split(","))
        fates[name] = [_named(member, known, "--fates") for member in members]
    return Question(args.cluster_key, fates=fates or None, end_time=end_time)


def _run(source: ad.AnnData, args: Namespace) -> None:
    with quietly():
        scvi.settings.seed = args.seed
    experiment = Experiment.read(source, Keys.among(_flow_keys(args)))
    if not args.allow_confounded_batches:
        experiment.check_batches(named_batches(source, [args.batch_key]))
    reference = _named(args.reference, experiment.courses, "--reference")
    question = _question(experiment, source, reference, args)
    settings, checkpoints = _settings(args), args.out / UNFINISHED
    results = None
    if args.holdout:
        _say("Testing predictions on left-out time points.")
        methods = [{"flat": settings}, "pca_ot", "previous", "mixture"]
        results = _holdout(source, args, methods=methods, seeds=[args.seed], max_folds=RUN_FOLDS)

    adata, layer = source, args.layer
    adata.obsm.pop(_keys.SCVI_COVARIATES, None)  # of some earlier model
    if adata.n_vars > args.n_top_genes:
        adata, layer = pp.select_genes(adata, args.n_top_genes, layer=layer, seed=args.seed), None
        _say(f"Kept the {adata.n_vars:,} most variable of {source.n_vars:,} genes.")
    FlatSCVI.setup_anndata(adata, layer=layer, batch_key=args.batch_key)
    vae = FlatSCVI(adata, **settings["vae"])
    _say(f"Training the flat VAE on {adata.n_obs:,} cells and {adata.n_vars:,} genes.")
    _train(vae, args, checkpoints, **settings["vae_train"])
    adata.obsm[_keys.LATENT] = vae.get_latent_representation()

    LatentFlowModel.setup_anndata(adata, **_flow_keys(args))
    flow = LatentFlowModel(adata, **settings["flow"])
    _say("Training the flow.")
    _train(flow, args, checkpoints)
    _say("Computing the results.")
    _write_run(flow, vae, args, question=question, reference=reference, holdout=results)


def _train(model: FlatSCVI | LatentFlowModel, args: Namespace, checkpoints: Path, **kwargs: Any) -> None:
    try:
        model.train(accelerator=args.accelerator, devices=args.devices, checkpoint_dir=checkpoints, **kwargs)
    except KeyboardInterrupt:
        if model.is_trained:
            model.save(path := checkpoints / type(model).__name__, overwrite=True)
            _say(f"\nThe model as far as it was trained is in {path}.")
        raise


@rank_zero_only
def _write_run(flow: LatentFlowModel, vae: FlatSCVI, args: Namespace, **asked: Any) -> None:
    findings, adata = Findings.collect(flow, vae, n_resamples=args.resamples, **asked), flow.adata
    adata.obs[_keys.TIME], adata.obsm[_keys.VELOCITY] = flow.experiment.cells.time, findings.velocity
    if flow.dynamics.grows:
        adata.obs[_keys.GROWTH_RATE] = flow.get_growth_rate()
    for key, frame in {_keys.FATES: findings.fates, _keys.FATES_SD: findings.fates_sd}.items():
        if frame is not None:
            adata.obsm[key] = frame.rename(columns=lambda fate: str(fate).replace("/", "|"))  # HDF5 paths
    tables = {"drivers.csv": findings.drivers, "arms.csv": findings.comparison, "holdout.csv": findings.holdout}
    options = {f"--{k.replace('_', '-')}": v for k, v in vars(args).items() if v is not None and v is not False}
    options = {k: v for k, v in options.items() if k not in ("--command", "--out", "--data")} | {"data": args.data.name}
    with staged(args.out) as stage:
        vae.save(stage / "vae")
        flow.save(stage / "flow")
        write_h5ad(adata, stage / "results.h5ad")
        for name, table in tables.items():
            if table is not None:
                write_csv(table, stage / name)
        (stage / "report.html").write_text(render(findings, options), encoding="utf-8")
    shutil.rmtree(args.out / UNFINISHED, ignore_errors=True)
    for name in ("drivers.csv", "arms.csv"):  # an overwritten run's tables would pass for this one's
        if tables[name] is None and args.overwrite:
            (args.out / name).unlink(missing_ok=True)
    written = {
        "report.html": "open this in a browser",
        "results.h5ad": "the cells with their latent, velocities" + (" and fates" if args.cluster_key else ""),
        "vae": "the flat VAE",
        "flow": "the flow",
    } | {name: "" for name, table in tables.items() if table is not None}
    _say("Wrote:\n" + "\n".join(f"  {args.out / name}{what and ': '}{what}" for name, what in written.items()))


def predict(args: Namespace) -> None:
    """Predict cells from a saved run."""
    adata = read_data(args.run / "results.h5ad")
    with quietly():
        vae = FlatSCVI.load(args.run / "vae", adata, accelerator=args.accelerator)
        flow = LatentFlowModel.load(args.run / "flow", adata, accelerator=args.accelerator)
    condition = _named(args.condition, flow.conditions, "--condition")
    groups = {", ".join(map(str, as_list(group))): group for group in flow.experiment.groups if group is not None}
    group = None if args.group is None else groups[_named(", ".join(args.group), groups, "--group")]
    times = dict.fromkeys(map(flow.experiment.axis.resolve, args.time))
    parts = [
        tl.predict(flow, vae, t, n_cells=args.n_cells, condition=condition, group=group, seed=args.seed) for t in times
    ]
    predicted = ad.concat(parts)
    if args.cluster_key:
        tl.transfer_labels(flow, predicted, args.cluster_key)
    with staged(args.out.parent) as stage:
        write_h5ad(predicted, stage / args.out.name)
    _say(f"Wrote {args.out}: {predicted.n_obs:,} predicted cells × {predicted.n_vars:,} genes.")


def _holdout(adata: ad.AnnData, args: Namespace, **kwargs: Any) -> pd.DataFrame:
    return tl.holdout(
        adata,
        layer=args.layer,
        batch_key=args.batch_key,
        n_top_genes=args.n_top_genes,
        cache_dir=args.out / "folds",
        train_kwargs={"accelerator": args.accelerator, "devices": args.devices},
        **_flow_keys(args) | kwargs,
    )


def holdout(args: Namespace) -> None:
    """Score predictions of left-out time points."""
    settings = _settings(args)

    def flat(weight: float | None) -> dict:
        return settings | {"vae": settings["vae"] | {"flatness_weight": weight}}

    learned = {"flat": settings, "nbvae": flat(0), "geodesic_ae": settings | {"vae": {"n_latent": args.n_latent}}}
    methods = [{name: learned[name]} if name in learned else name for name in args.methods]
    methods += [{f"flat, λ = {weight:g}": flat(weight)} for weight in args.flatness_weights]
    seeds = range(args.seed, args.seed + args.seeds)
    test = {"times": args.times, "protocol": args.protocol, "shard": args.shard}
    results = _holdout(read_data(args.data), args, methods=methods, seeds=seeds, **test)
    if args.shard:
        _say(f"Wrote this part to {args.out / 'folds'}. When all are done, merge them by a run without --shard.")
        return
    summary = tl.summarize_holdout(results)
    with staged(args.out) as stage:
        write_csv(results, stage / "holdout.csv")
    _say(f"Energy distance in gene space (lower is better):\n{summary}\n\nWrote {args.out / 'holdout.csv'}.")
