"""The whole job: checks, training, and writing the results."""

import shutil
from argparse import Namespace
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
import scvi

from flatscvi import _keys, pp
from flatscvi._io import read_data, staged, write_csv, write_h5ad
from flatscvi._scvi import quietly
from flatscvi.cli import _flags
from flatscvi.cli._holdout import scores
from flatscvi.cli._output import RUN_FILES, say
from flatscvi.cli._saved import load_vae
from flatscvi.experiment import Counts, Experiment, Keys, all_counts, named_batches
from flatscvi.expression import read_features
from flatscvi.flow import LatentFlowModel
from flatscvi.report import Findings, render
from flatscvi.vae import FlatSCVI

RUN_FOLDS = 3
ROW = "_flatscvi_row"
_OF_A_NEW_VAE = ["holdout", "batch_key", "keep_genes"]
UNFINISHED = "flatscvi_checkpoints"  # in --out, until the run is complete


def run_job(source: ad.AnnData, args: Namespace) -> None:
    """Check all that can be known, train both models, and write them with their answers."""
    with quietly():
        scvi.settings.seed = args.seed
    _check_sources(args)
    asked, settings = _checked(source, args), _flags.settings(args)
    adata, vae = _representation(source, asked["knock_out"], args)
    asked = asked if adata is source or args.is_follower else _checked(adata, args)
    _rehearse(adata, args)
    results = None
    if args.holdout:
        say(args, "Testing predictions on left-out time points.")
        methods = [{"flat": settings}, "pca_ot", "previous", "mixture"]
        results = scores(source, args, methods=methods, seeds=[args.seed], max_folds=RUN_FOLDS)

    if vae is not None and not vae.is_trained:
        say(args, f"Training the flat VAE on {vae.adata.n_obs:,} cells and {vae.adata.n_vars:,} genes.")
        _train(vae, "vae", args, checkpoint_dir=args.out / UNFINISHED, **settings["vae_train"])
    if vae is not None:
        adata.obsm[_keys.LATENT] = vae.get_latent_representation()
        adata.uns[_keys.EMBEDDINGS] = vae.adata.uns.get(_keys.EMBEDDINGS, "[]")
    LatentFlowModel.setup_anndata(adata, latent_key=args.latent_key or _keys.LATENT, **_flags.flow_keys(args))
    flow = LatentFlowModel(adata, **settings["flow"])
    say(args, "Training the flow.")
    _train(flow, "flow", args)  # it takes seconds, so it needs no checkpoint
    if args.is_follower:
        return
    say(args, f"Computing the results. Until they are written, the models are in {args.out / UNFINISHED}.")
    if isinstance(vae, FlatSCVI):
        vae.fit_readout(adata, args.layer)
    _write(Findings.collect(flow, vae, n_resamples=args.resamples, holdout=results, **asked), flow, vae, args)


def _check_sources(args: Namespace) -> None:
    """Refuse flags that a given embedding or model would make idle."""
    if args.flatten and not args.model:
        raise ValueError("--flatten needs the --model to start from.")
    idle = {"latent_key": ["model", "knock_out", *_OF_A_NEW_VAE], "model": _OF_A_NEW_VAE}
    for source, flags in idle.items():
        if getattr(args, source) and (given := next((flag for flag in flags if getattr(args, flag)), None)):
            raise ValueError(f"`{given}` cannot be used with `{source}`: it needs a VAE that this run sets up itself.")


def _representation(source: ad.AnnData, knock_out: Any, args: Namespace) -> tuple[ad.AnnData, Any]:
    """Return the cells to use, and the model of their embedding: none, a given one, or one to train."""
    if args.latent_key:
        return source, None
    if args.model:
        model = load_vae(args.model, source, args.layer, args.accelerator)
        if knock_out:
            read_features(knock_out, pd.Index(model.get_var_names()))
        if args.flatten:
            weight = {} if args.flatness_weight is None else {"flatness_weight": args.flatness_weight}
            return source, FlatSCVI.from_scvi_model(model, **_flags.time_keys(args), **weight)
        return source, model
    adata, chosen, layer = source, source, args.layer
    if source.n_vars > args.n_top_genes:
        (adata, chosen), layer = _choose_genes(source, knock_out, args), None
    FlatSCVI.setup_anndata(chosen, layer=layer, batch_key=args.batch_key, **_flags.time_keys(args))
    return adata, FlatSCVI(chosen, **_flags.settings(args)["vae"])


def _checked(adata: ad.AnnData, args: Namespace) -> dict[str, Any]:
    """Check the design, and return what will be asked of the models."""
    experiment = Experiment.read(adata, Keys.among(_flags.flow_keys(args) | {"latent_key": args.latent_key}))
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
    if (
        args.latent_key
        and drivers
        and not Counts.find(adata, experiment.rows(), [args.layer] if args.layer else [None, "counts"])
    ):
        if args.layer or args.versus or args.genes:
            all_counts(experiment, adata, None, args.layer)  # which says what is wrong with them
        drivers = {}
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


def _write(findings: Findings, flow: LatentFlowModel, vae: Any, args: Namespace) -> None:
    adata = flow.adata
    adata.obs[_keys.TIME], adata.obsm[_keys.VELOCITY] = flow.experiment.cells.time, findings.velocity
    adata.uns.pop(_keys.COUNTS_LAYER, None)
    adata.uns.update({_keys.COUNTS_LAYER: args.layer} if args.layer else {})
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
        "fate_scores.csv": findings.fate_scores and findings.fate_scores.table.reset_index(),
        "holdout.csv": findings.holdout,
    }
    options = {
        f"--{k.replace('_', '-')}": v for k, v in vars(args).items() if v is not None and v is not False and v != []
    }
    options = {k: v for k, v in options.items() if k not in ("--command", "--out", "--data")} | {"data": args.data.name}
    written = {
        "report.html": "open this in a browser",
        "results.h5ad": "the cells with their latent, velocities" + (" and fates" if args.cluster_key else ""),
        "flow": "the flow",
    } | ({} if vae is None else {"vae": "the model of the embedding"})
    written |= {name: "" for name, table in tables.items() if table is not None}
    with staged(args.out) as stage:
        if vae is not None:
            vae.save(str(stage / "vae"))
        flow.save(stage / "flow")
        write_h5ad(adata, stage / "results.h5ad")
        for name, table in tables.items():
            if table is not None:
                write_csv(table, stage / name)
        (stage / "report.html").write_text(render(findings, options), encoding="utf-8")
    shutil.rmtree(args.out / UNFINISHED, ignore_errors=True)
    for name in set(RUN_FILES) - set(written):  # an overwritten run's tables would pass for this one's
        (args.out / name / "model.pt" if name == "vae" else args.out / name).unlink(missing_ok=True)
    say(args, "Wrote:\n" + "\n".join(f"  {args.out / name}{what and ': '}{what}" for name, what in written.items()))
