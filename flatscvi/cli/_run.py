"""The whole job: checks, training, and writing the results."""

import shutil
from argparse import Namespace
from typing import Any

import anndata as ad
import numpy as np
import scvi

from flatscvi import _keys, pp
from flatscvi._io import read_data, staged, write_csv, write_h5ad
from flatscvi._scvi import quietly
from flatscvi.cli import _flags
from flatscvi.cli._holdout import scores
from flatscvi.cli._output import RUN_FILES, say
from flatscvi.experiment import Experiment, Keys, named_batches
from flatscvi.expression import read_features
from flatscvi.flow import LatentFlowModel
from flatscvi.report import Findings, render
from flatscvi.vae import FlatSCVI

RUN_FOLDS = 3
ROW = "_flatscvi_row"
UNFINISHED = "flatscvi_checkpoints"  # in --out, until the run is complete


def run_job(source: ad.AnnData, args: Namespace) -> None:
    """Check all that can be known, train both models, and write them with their answers."""
    with quietly():
        scvi.settings.seed = args.seed
    asked, settings = _checked(source, args), _flags.settings(args)
    adata, chosen, layer = source, source, args.layer
    if source.n_vars > args.n_top_genes:
        (adata, chosen), layer = _choose_genes(source, asked["knock_out"], args), None
        asked = asked if adata is source or args.is_follower else _checked(adata, args)
    FlatSCVI.setup_anndata(chosen, layer=layer, batch_key=args.batch_key, **_flags.time_keys(args))
    vae = FlatSCVI(chosen, **settings["vae"])
    _rehearse(adata, args)
    results = None
    if args.holdout:
        say(args, "Testing predictions on left-out time points.")
        methods = [{"flat": settings}, "pca_ot", "previous", "mixture"]
        results = scores(source, args, methods=methods, seeds=[args.seed], max_folds=RUN_FOLDS)

    say(args, f"Training the flat VAE on {chosen.n_obs:,} cells and {chosen.n_vars:,} genes.")
    _train(vae, "vae", args, checkpoint_dir=args.out / UNFINISHED, **settings["vae_train"])
    adata.obsm[_keys.LATENT] = vae.get_latent_representation()
    adata.uns[_keys.EMBEDDINGS] = chosen.uns[_keys.EMBEDDINGS]
    LatentFlowModel.setup_anndata(adata, **_flags.flow_keys(args))
    flow = LatentFlowModel(adata, **settings["flow"])
    say(args, "Training the flow.")
    _train(flow, "flow", args)  # it takes seconds, so it needs no checkpoint
    if args.is_follower:
        return
    say(args, f"Computing the results. Until they are written, the models are in {args.out / UNFINISHED}.")
    vae.fit_readout(adata, args.layer)
    _write(Findings.collect(flow, vae, n_resamples=args.resamples, holdout=results, **asked), flow, vae, args)


def _checked(adata: ad.AnnData, args: Namespace) -> dict[str, Any]:
    """Check the design, and return what will be asked of the models."""
    experiment = Experiment.read(adata, Keys.among(_flags.flow_keys(args)))
    if not args.allow_confounded_batches:
        experiment.check_batches(named_batches(adata, [args.batch_key]))
    reference = _flags.named(args.reference, experiment.courses, "--reference")
    if reference is None and args.cluster_key is None:  # nothing is compared, and the report says which arm it shows
        reference = next(iter(experiment.courses))
    reference = experiment.reference(reference, "--reference")
    question, knock_out = (
        _flags.question(experiment, adata, reference, args),
        _flags.genes(args.knock_out, adata.var_names),
    )
    for genes in filter(None, [knock_out, args.keep_genes]):
        read_features(genes, adata.var_names)
    drivers = _flags.driver_options(experiment, adata, question, args)
    return {"reference": reference, "question": question, "driver_options": drivers, "knock_out": knock_out}


def _choose_genes(source: ad.AnnData, knock_out: Any, args: Namespace) -> tuple[ad.AnnData, ad.AnnData]:
    """Return the cells that have counts in the most variable genes: with every gene, and with those alone."""
    if not source.var_names.is_unique:
        source.var_names_make_unique()
        say(args, "Genes that shared a name were numbered.")
    keep = [*args.keep_genes, *source.var_names[read_features(knock_out, source.var_names).genes if knock_out else []]]
    source.obs[ROW] = range(source.n_obs)  # names may repeat
    chosen = pp.select_genes(source, args.n_top_genes, layer=args.layer, seed=args.seed, keep=keep or None)
    is_left = np.isin(source.obs.pop(ROW), chosen.obs.pop(ROW))
    say(args, f"The VAE learns from {chosen.n_vars:,} of the {source.n_vars:,} genes, and the rest are read out.")
    if is_left.all():
        return source, chosen
    if not source.isbacked or args.is_follower:
        return (chosen if args.is_follower else source[is_left].copy()), chosen
    with staged(args.out / UNFINISHED) as stage:
        write_h5ad(source, stage / "cells.h5ad", is_left)
    return read_data(args.out / UNFINISHED / "cells.h5ad"), chosen


def _rehearse(adata: ad.AnnData, args: Namespace) -> None:
    """Make a flow on a stand-in embedding and write the annotations, so that neither can fail after training."""
    z = np.random.default_rng(0).random((adata.n_obs, args.n_latent), np.float32)
    stand_in = ad.AnnData(
        obs=adata.obs.copy(), var=adata.var, uns=adata.uns.copy(), obsm={**adata.obsm, _keys.LATENT: z}
    )
    keys: dict[str, Any] = _flags.flow_keys(args) | {"allow_confounded_batches": True}  # they have been checked
    with quietly():
        LatentFlowModel.setup_anndata(stand_in, **keys)
    LatentFlowModel(stand_in, **_flags.settings(args)["flow"])
    with staged(args.out) as stage:
        write_h5ad(stand_in, stage / "results.h5ad")
        (stage / "results.h5ad").unlink()


def _train(model: FlatSCVI | LatentFlowModel, name: str, args: Namespace, **kwargs: Any) -> None:
    path = args.out / UNFINISHED / name
    try:
        model.train(accelerator=args.accelerator, devices=args.devices, **kwargs)
    except KeyboardInterrupt:
        if model.is_trained:
            model.save(path, overwrite=True)
            say(args, f"\nThe model as far as it was trained is in {path}.")
        raise
    model.save(path, overwrite=True)


def _write(findings: Findings, flow: LatentFlowModel, vae: FlatSCVI, args: Namespace) -> None:
    adata = flow.adata
    adata.obs[_keys.TIME], adata.obsm[_keys.VELOCITY] = flow.experiment.cells.time, findings.velocity
    if flow.dynamics.grows:
        adata.obs[_keys.GROWTH_RATE] = flow.get_growth_rate()
    for key, frame in {_keys.FATES: findings.fates, _keys.FATES_SD: findings.fates_sd}.items():
        if frame is not None:
            adata.obsm[key] = frame.rename(columns=_flags.writable)
    fates = None if findings.fates is None else findings.fates.reset_index(names="cell", allow_duplicates=True)
    tables = {
        "fates.csv": fates,
        "drivers.csv": findings.drivers,
        "knock_outs.csv": findings.knock_outs,
        "arms.csv": findings.comparison,
        "holdout.csv": findings.holdout,
    }
    options = {
        f"--{k.replace('_', '-')}": v for k, v in vars(args).items() if v is not None and v is not False and v != []
    }
    options = {k: v for k, v in options.items() if k not in ("--command", "--out", "--data")} | {"data": args.data.name}
    written = {
        "report.html": "open this in a browser",
        "results.h5ad": "the cells with their latent, velocities" + (" and fates" if args.cluster_key else ""),
        "vae": "the flat VAE",
        "flow": "the flow",
    } | {name: "" for name, table in tables.items() if table is not None}
    with staged(args.out) as stage:
        vae.save(stage / "vae")
        flow.save(stage / "flow")
        write_h5ad(adata, stage / "results.h5ad")
        for name, table in tables.items():
            if table is not None:
                write_csv(table, stage / name)
        (stage / "report.html").write_text(render(findings, options), encoding="utf-8")
    shutil.rmtree(args.out / UNFINISHED, ignore_errors=True)
    for name in set(RUN_FILES) - set(written):  # an overwritten run's tables would pass for this one's
        (args.out / name).unlink(missing_ok=True)
    say(args, "Wrote:\n" + "\n".join(f"  {args.out / name}{what and ': '}{what}" for name, what in written.items()))
