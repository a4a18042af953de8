"""The whole job: checks, training, and writing the results."""

import json
import shutil
from argparse import Namespace
from typing import Any

import anndata as ad
import numpy as np
import scvi

from flatscvi import _keys
from flatscvi._checks import modalities_of
from flatscvi._io import staged, write_csv, write_data, write_h5ad
from flatscvi._scvi import quietly
from flatscvi.cli import _flags
from flatscvi.cli._holdout import scores
from flatscvi.cli._output import RUN_FILES, UNFINISHED, say
from flatscvi.cli._report import flags_of, page, questions
from flatscvi.cli._representation import check_sources, representation
from flatscvi.experiment import Experiment, Keys, named_batches
from flatscvi.flow import LatentFlowModel
from flatscvi.report import Findings
from flatscvi.vae import FlatSCVI

RUN_FOLDS = 3


def run_job(source: ad.AnnData, args: Namespace) -> None:
    """Check all that can be known, train both models, and write them with their answers."""
    with quietly():
        scvi.settings.seed = args.seed
    check_sources(args)
    asked, settings = _checked(source, args), _flags.settings(args)
    adata, vae = representation(source, asked["knock_out"], args)
    asked = asked if adata is source or args.is_follower else _checked(adata, args)
    _rehearse(adata, args)
    results = None
    if args.holdout:
        say(args, "Testing predictions on left-out time points.")
        methods = [{"flat": settings}, "pca_ot", "previous", "mixture"]
        results = scores(source, args, methods=methods, seeds=[args.seed], max_folds=RUN_FOLDS)

    if vae is not None and not vae.is_trained:
        say(args, f"Training the flat VAE on {vae.adata.n_obs:,} cells and {vae.adata.n_vars:,} features.")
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
    if isinstance(vae, FlatSCVI) and not modalities_of(adata):
        vae.fit_readout(adata, args.layer)
    _write(Findings.collect(flow, vae, n_resamples=args.resamples, holdout=results, **asked), flow, vae, args)


def _checked(adata: ad.AnnData, args: Namespace) -> dict[str, Any]:
    """Check the design, and return what will be asked of the models."""
    experiment = Experiment.read(adata, Keys.among(_flags.flow_keys(args) | {"latent_key": args.latent_key}))
    if not args.allow_confounded_batches:
        experiment.check_batches(named_batches(adata, [args.batch_key]))
    return questions(experiment, adata, args)


def _rehearse(adata: ad.AnnData, args: Namespace) -> None:
    """Make a flow on a stand-in embedding and write the annotations, so that neither can fail after training."""
    z = np.random.default_rng(0).random((adata.n_obs, args.n_latent), np.float32)
    stand_in = ad.AnnData(
        obs=adata.obs.copy(),
        var=_flags.first_part(adata, args).var,
        uns=adata.uns.copy(),
        obsm={**adata.obsm, _keys.LATENT: z},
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
    adata, results = flow.adata, "results.h5mu" if modalities_of(flow.adata) else "results.h5ad"
    adata.obs[_keys.TIME], adata.obsm[_keys.VELOCITY] = flow.experiment.cells.time, findings.velocity
    adata.uns.pop(_keys.COUNTS_LAYER, None)
    adata.uns.update({_keys.COUNTS_LAYER: args.layer} if args.layer else {})
    if findings.growth_rate is not None:
        adata.obs[_keys.GROWTH_RATE] = findings.growth_rate
    for key, frame in {_keys.FATES: findings.fates, _keys.FATES_SD: findings.fates_sd}.items():
        if frame is not None:
            adata.obsm[key] = frame.rename(columns=_flags.writable)
    fates = None if findings.fates is None else findings.fates.reset_index(names="cell", allow_duplicates=True)
    tables = {
        "fates.csv": fates,
        "drivers.csv": findings.drivers,
        "timing.csv": findings.timing,
        "knock_outs.csv": findings.knock_outs,
        "arms.csv": findings.comparison,
        "fate_scores.csv": findings.fate_scores and findings.fate_scores.table.reset_index(),
        "holdout.csv": findings.holdout,
    }
    html, adata.uns[_keys.RUN] = page(findings, args), json.dumps(flags_of(args))
    written = {
        "report.html": "open this in a browser",
        results: "the cells with their latent, velocities" + (" and fates" if args.cluster_key else ""),
        "flow": "the flow",
    } | ({} if vae is None else {"vae": "the model of the embedding"})
    written |= {name: "" for name, table in tables.items() if table is not None}
    with staged(args.out) as stage:
        if vae is not None:
            vae.save(str(stage / "vae"))
        flow.save(stage / "flow")
        write_data(adata, stage / results)
        for name, table in tables.items():
            if table is not None:
                write_csv(table, stage / name)
        (stage / "report.html").write_text(html, encoding="utf-8")
    shutil.rmtree(args.out / UNFINISHED, ignore_errors=True)
    for name in set(RUN_FILES) - set(written):  # an overwritten run's tables would pass for this one's
        (args.out / name / "model.pt" if name == "vae" else args.out / name).unlink(missing_ok=True)
    say(args, "Wrote:\n" + "\n".join(f"  {args.out / name}{what and ': '}{what}" for name, what in written.items()))
