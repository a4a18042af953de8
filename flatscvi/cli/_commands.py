"""The subcommands."""

from argparse import Namespace
from contextlib import nullcontext

import anndata as ad

from flatscvi import datasets, tl
from flatscvi._checks import as_list
from flatscvi._io import read_data, sole_writer, staged, write_h5ad
from flatscvi._scvi import quietly
from flatscvi.cli import _flags
from flatscvi.cli._holdout import holdout
from flatscvi.cli._output import check_paths, say
from flatscvi.cli._parser import build_parser
from flatscvi.cli._run import run_job
from flatscvi.flow import LatentFlowModel
from flatscvi.training import Hardware
from flatscvi.vae import FlatSCVI


def dispatch(args: Namespace) -> None:
    """Run a subcommand, as the only writer of its output."""
    args.is_follower = Hardware.choose(args.accelerator, getattr(args, "devices", "auto")).is_follower
    place = (args.out.parent, args.out.name) if args.command == "predict" else (args.out, "flatscvi")
    with nullcontext() if args.is_follower or getattr(args, "shard", None) else sole_writer(*place):
        check_paths(args)  # another run may have finished while this one was importing
        {"demo": demo, "run": run, "predict": predict, "holdout": holdout}[args.command](args)


def demo(args: Namespace) -> None:
    """Run the whole job on the simulation."""
    given = ["run", "simulation", "--out", "-", "--time-key", "day", "--cluster-key", "cell_type"]
    say(args, "Simulating a time course in which progenitors choose between two fates.")
    run_job(datasets.simulate(seed=args.seed), Namespace(**vars(build_parser().parse_args(given)) | vars(args)))


def run(args: Namespace) -> None:
    """Run the whole job on a file."""
    run_job(_flags.read_input(args), args)


def predict(args: Namespace) -> None:
    """Predict cells from a saved run."""
    adata = read_data(args.run / "results.h5ad")
    with quietly():
        vae = FlatSCVI.load(args.run / "vae", adata, accelerator=args.accelerator)
        flow = LatentFlowModel.load(args.run / "flow", adata, accelerator=args.accelerator)
    condition = _flags.named(args.condition, flow.conditions, "--condition")
    groups = {", ".join(map(str, as_list(group))): group for group in flow.experiment.groups if group is not None}
    group = None if args.group is None else groups[_flags.named(", ".join(args.group), groups, "--group")]
    times = dict.fromkeys(_flags.time_of(text, flow.experiment.axis) for text in args.time)
    parts = [
        tl.predict(flow, vae, t, n_cells=args.n_cells, condition=condition, group=group, seed=args.seed) for t in times
    ]
    genes = parts[0].var_names
    for part in parts:  # anndata cannot join on names that repeat
        part.var_names = list(map(str, range(len(genes))))
    predicted = ad.concat(parts)
    predicted.var_names = genes
    if args.cluster_key:
        tl.transfer_labels(flow, predicted, args.cluster_key)
    with staged(args.out.parent) as stage:
        write_h5ad(predicted, stage / args.out.name)
    say(args, f"Wrote {args.out}: {predicted.n_obs:,} predicted cells × {predicted.n_vars:,} genes.")
