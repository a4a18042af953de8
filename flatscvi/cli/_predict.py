"""Predictions from a saved run."""

from argparse import Namespace
from typing import Any

import anndata as ad
import pandas as pd

from flatscvi import tl
from flatscvi._io import staged, write_csv, write_h5ad
from flatscvi.cli import _flags
from flatscvi.cli._output import say
from flatscvi.cli._saved import load_run
from flatscvi.experiment import clusters
from flatscvi.flow import LatentFlowModel
from flatscvi.training import as_decoder


def predict(args: Namespace) -> None:
    """Write predicted cells, or a table of mean expression."""
    flow, vae = load_run(args)
    if vae is None:
        raise ValueError(f"{args.run} was run on an embedding, which nothing decodes into genes. Run it with --model.")
    options = _flags.population(flow.experiment, args) | {
        "transform_batch": _flags.named(args.transform_batch, as_decoder(vae).batches, "--transform-batch"),
        "extrapolate": args.extrapolate,
        "gene_list": _flags.genes(args.genes, flow.adata.var_names),
        "seed": args.seed,
    }
    times = list(dict.fromkeys(_flags.time_of(text, flow.experiment.axis) for text in args.time))
    with staged(args.out.parent) as stage:
        if args.out.suffix == ".csv":
            write_csv(table := _means(flow, vae, times, options, args), stage / args.out.name)
            what = f"{len(table) // len(times):,} genes' mean counts, with their intervals"
        else:
            write_h5ad(cells := _cells(flow, vae, times, options, args), stage / args.out.name)
            what = f"{cells.n_obs:,} predicted cells × {cells.n_vars:,} genes"
    say(args, f"Wrote {args.out}: {what}.")


def _cells(flow: LatentFlowModel, vae: Any, times: list, options: dict[str, Any], args: Namespace) -> ad.AnnData:
    if args.fate or args.cluster or args.level is not None:
        raise ValueError("--fate, --cluster and --level are for a table of means: let --out name a .csv file.")
    parts = [tl.predict(flow, vae, time, n_cells=args.n_cells, **options) for time in times]
    genes = parts[0].var_names
    for part in parts:  # anndata cannot join on names that repeat
        part.var_names = list(map(str, range(len(genes))))
    predicted = ad.concat(parts)
    predicted.var_names = genes
    if args.cluster_key:
        tl.transfer_labels(flow, predicted, args.cluster_key)
    return predicted


def _means(flow: LatentFlowModel, vae: Any, times: list, options: dict[str, Any], args: Namespace) -> pd.DataFrame:
    if bool(args.cluster_key) != bool(args.fate or args.cluster):
        raise ValueError("For a table of means, --cluster-key and one of --fate and --cluster go together.")
    known = clusters(flow.experiment, flow.adata, args.cluster_key).categories if args.cluster_key else []
    for name in ("fate", "cluster"):
        options[name] = getattr(args, name) and [_flags.named(text, known, f"--{name}") for text in getattr(args, name)]
    level = 0.9 if args.level is None else args.level
    tables = {t: tl.predict_expression(flow, vae, t, level, cluster_key=args.cluster_key, **options) for t in times}
    return pd.concat(tables, names=["time", "gene"]).reset_index()
