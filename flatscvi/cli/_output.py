"""Where the command may write. This imports nothing heavy."""

from argparse import Namespace
from pathlib import Path

_TABLES = ["fates.csv", "timing.csv", "drivers.csv", "knock_outs.csv", "arms.csv", "fate_scores.csv", "holdout.csv"]
RUN_FILES = ["vae", "flow", "results.h5ad", "results.h5mu", "report.html", *_TABLES]
UNFINISHED = "flatscvi_checkpoints"  # in --out, until the run is complete
ONE_FILE = ("predict", "report")  # the commands whose --out is no folder
MAP_FILES = ["cells.csv", "samples.csv", "query.png"]


def say(args: Namespace, message: str) -> None:
    """Print, unless this process only helps a distributed fit."""
    if not args.is_follower:
        print(message, flush=True)


def results_in(run: Path) -> Path:
    """Return the file that holds a run's cells."""
    return next(filter(Path.exists, [run / "results.h5mu"]), run / "results.h5ad")


def check_paths(args: Namespace) -> None:
    """Refuse to replace the input, or without ``--overwrite`` any earlier result."""
    if args.command == "report" and args.out is None:
        args.out, args.overwrite = args.run / "report.html", True
    out, source = args.out.resolve(), None
    if args.command in ONE_FILE:
        targets, source = [out], results_in(args.run).resolve()
        if args.command == "report" and out.suffix != ".html":
            raise ValueError(f"--out must name an .html file, not {args.out}.")
        if args.command == "predict" and out.suffix not in (".h5ad", ".h5mu", ".csv"):
            raise ValueError(
                f"--out must name an .h5ad or .h5mu file for cells, or a .csv file for means, not {args.out}."
            )
    else:
        targets = [out / name for name in (MAP_FILES if args.command == "map" else RUN_FILES)]
        source = args.data.resolve() if args.command != "demo" else None
        if out.is_file():
            raise ValueError(f"--out must name a folder, and {args.out} is a file.")
    inputs = [source, getattr(args, "model", None), results_in(args.run) if args.command == "map" else None]
    for path in (path.resolve() for path in inputs if path is not None):
        if not path.exists():
            raise ValueError(f"{path} does not exist.")
        if any(path.is_relative_to(target) or target.is_relative_to(path) for target in targets):
            raise ValueError(f"Writing to {args.out} would change the input. Choose another --out.")
    if args.command == "holdout" and any(path.exists() for path in targets[:-1]):
        raise ValueError(f"{args.out} holds a run, and a folder is for one run's results. Choose another --out.")
    if not args.overwrite and (found := next(filter(Path.exists, targets), None)):
        raise ValueError(f"{found} exists. Choose another --out, or pass --overwrite.")
