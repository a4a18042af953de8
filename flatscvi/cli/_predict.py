"""Predictions from a saved run."""

from argparse import Namespace
from typing import Any

import anndata as ad
import pandas as pd

from flatscvi import tl
from flatscvi._io import as_mudata, staged, write_csv, write_data
from flatscvi.cli import _flags
from flatscvi.cli._output import say
from flatscvi.cli._saved import load_run
from flatscvi.experiment import clusters, part_of
from flatscvi.flow import LatentFlowModel
from flatscvi.training import as_decoder


def predict(args: Namespace) -> None:
    """Write predicted cells, or a table of mean expression."""
    flow, vae = load_run(args)
    if vae is None:
        raise ValueError(f"{args.run} was run on an embedding, which nothing decodes into genes. Run it with --model.")
    known = list((decoder := as_decoder(vae)).modalities)
    if args.out.suffix == ".h5mu" and not known:
        raise ValueError(f"{args.run} was run on an AnnData. Let --out name an .h5ad file.")
    modalities: list = [_flags.named(args.modality, known, "--modality")] if args.modality else known
    modalities = modalities[: 1 if args.genes or args.out.suffix == ".h5ad" else None] or [None]
    options = _flags.population(flow.experiment, args) | {
        "transform_batch": _flags.named(args.transform_batch, decoder.batches, "--transform-batch"),
        "extrapolate": args.extrapolate,
        "gene_list": _flags.genes(args.genes, getattr(part_of(flow.adata, modalities[0]), "var_names", [])),
        "seed": args.seed,
    }
    times = list(dict.fromkeys(_flags.time_of(text, flow.experiment.axis) for text in args.time))
    with staged(args.out.parent) as stage:
        if args.out.suffix == ".csv":
            write_csv(table := _means(flow, vae, times, modalities, options, args), stage / args.out.name)
            what = f"{len(table) // len(times):,} genes' mean counts, with their intervals"
        else:
            write_data(cells := _cells(flow, vae, times, modalities, options, args), stage / args.out.name)
            what = f"{cells.n_obs:,} predicted cells × {cells.n_vars:,} genes"
    say(args, f"Wrote {args.out}: {what}.")


def _cells(
    flow: LatentFlowModel, vae: Any, times: list, modalities: list, options: dict[str, Any], args: Namespace
) -> ad.AnnData:
    if args.fate or args.cluster or args.level is not None:
        raise ValueError("--fate, --cluster and --level are for a table of means: let --out name a .csv file.")
    found = {}
    for name in modalities:  # one seed gives the same cells in each
        parts = [tl.predict(flow, vae, time, n_cells=args.n_cells, modality=name, **options) for time in times]
        genes = parts[0].var_names
        for part in parts:  # anndata cannot join on names that repeat
            part.var_names = list(map(str, range(len(genes))))
        predicted = found[name] = ad.concat(parts)
        predicted.var_names = genes
    if args.out.suffix == ".h5mu":
        predicted = as_mudata(found, predicted.obs, predicted.obsm)
    if args.cluster_key:
        tl.transfer_labels(flow, predicted, args.cluster_key)
    return predicted


def _means(
    flow: LatentFlowModel, vae: Any, times: list, modalities: list, options: dict[str, Any], args: Namespace
) -> pd.DataFrame:
    if bool(args.cluster_key) != bool(args.fate or args.cluster):
        raise ValueError("For a table of means, --cluster-key and one of --fate and --cluster go together.")
    known = clusters(flow.experiment, flow.adata, args.cluster_key).categories if args.cluster_key else []
    for name in ("fate", "cluster"):
        options[name] = getattr(args, name) and [_flags.named(text, known, f"--{name}") for text in getattr(args, name)]
    level = 0.9 if args.level is None else args.level
    options |= {"cluster_key": args.cluster_key, "times": times, "level": level, "n_cells": 2000}
    tables = {}
    for name in modalities:
        band = tl.gene_trends(flow, vae, modality=name, **options)
        for time, means in band.mean.loc[times].iterrows():
            if means.isna().all():
                raise ValueError(f"These cells were not seen on both sides of time {time:g}.")
            tables[name, time] = pd.DataFrame(
                {k: frame.loc[time].to_numpy() for k, frame in band._asdict().items()}, means.index
            )
    table = pd.concat(
        tables.values(), keys=[(str(name), time) for name, time in tables], names=["modality", "time", "gene"]
    ).reset_index()
    return table.drop(columns="modality") if modalities == [None] else table
