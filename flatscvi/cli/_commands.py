"""The subcommands."""

from argparse import Namespace
from contextlib import nullcontext

from flatscvi import datasets
from flatscvi._io import sole_writer
from flatscvi.cli import _flags
from flatscvi.cli._holdout import holdout
from flatscvi.cli._map import place
from flatscvi.cli._output import ONE_FILE, check_paths, say
from flatscvi.cli._parser import build_parser
from flatscvi.cli._predict import predict
from flatscvi.cli._report import report
from flatscvi.cli._run import run_job
from flatscvi.training import Hardware


def dispatch(args: Namespace) -> None:
    """Run a subcommand, as the only writer of its output."""
    args.is_follower = Hardware.choose(args.accelerator, getattr(args, "devices", "auto")).is_follower
    output = (args.out.parent, args.out.name) if args.command in ONE_FILE else (args.out, "flatscvi")
    with nullcontext() if args.is_follower or getattr(args, "shard", None) else sole_writer(*output):
        check_paths(args)  # another run may have finished while this one was importing
        commands = {"demo": demo, "run": run, "report": report, "predict": predict, "map": place, "holdout": holdout}
        commands[args.command](args)


def demo(args: Namespace) -> None:
    """Run the whole job on the simulation."""
    given = ["run", "simulation", "--out", "-", "--time-key", "day", "--cluster-key", "cell_type"]
    say(args, "Simulating a time course in which progenitors choose between two fates.")
    run_job(datasets.simulate(seed=args.seed), Namespace(**vars(build_parser().parse_args(given)) | vars(args)))


def run(args: Namespace) -> None:
    """Run the whole job on a file."""
    run_job(_flags.read_input(args), args)
