"""The held-out test."""

from argparse import Namespace
from typing import Any

import anndata as ad
import pandas as pd

from flatscvi import tl
from flatscvi._checks import obs_column
from flatscvi._io import staged, write_csv
from flatscvi.cli import _flags
from flatscvi.cli._output import say
from flatscvi.experiment import TimeAxis


def scores(adata: ad.AnnData, args: Namespace, **kwargs: Any) -> pd.DataFrame:
    """Run :func:`flatscvi.tl.holdout` as the flags ask."""
    return tl.holdout(
        adata,
        layer=args.layer,
        batch_key=args.batch_key,
        n_top_genes=args.n_top_genes,
        n_top_peaks=args.n_top_peaks,
        modalities=dict(args.modalities or []),
        n_jobs=args.n_jobs,
        cache_dir=args.out / "folds",
        train_kwargs={"accelerator": args.accelerator, "devices": args.devices},
        **_flags.flow_keys(args) | kwargs,
    )


def holdout(args: Namespace) -> None:
    """Score predictions of left-out time points."""
    adata, settings = _flags.read_input(args), _flags.settings(args)

    def flat(weight: float | None) -> dict:
        return settings | {"vae": settings["vae"] | {"flatness_weight": weight}}

    learned = {"flat": settings, "nbvae": flat(0), "geodesic_ae": settings | {"vae": {"n_latent": args.n_latent}}}
    methods = [{name: learned[name]} if name in learned else name for name in args.methods]
    methods += [{f"flat, λ = {weight:g}": flat(weight)} for weight in args.flatness_weights]
    seeds = range(args.seed, args.seed + args.seeds)
    axis = TimeAxis.from_column(obs_column(adata, args.time_key), _flags.flow_keys(args)["time_map"])
    test = {
        "times": args.times and [_flags.time_of(text, axis) for text in args.times],
        "protocol": args.protocol,
        "extrapolate": args.extrapolate,
        "shard": args.shard,
    }
    results = scores(adata, args, methods=methods, seeds=seeds, **test)
    if args.is_follower:
        return
    if args.shard:
        say(args, f"Wrote this part to {args.out / 'folds'}. When all are done, merge them by a run without --shard.")
        return
    summary = tl.summarize_holdout(results)
    with staged(args.out) as stage:
        write_csv(results, stage / "holdout.csv")
    say(args, f"Energy distance in gene space (lower is better):\n{summary}\n\nWrote {args.out / 'holdout.csv'}.")
