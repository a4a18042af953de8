"""The command's entry point. It imports nothing heavy until the arguments are known to be good."""

import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from flatscvi.cli._parser import build_parser

# What an earlier run of each command leaves in --out.
_RUN = ["vae", "flow", "results.h5ad", "report.html", "drivers.csv", "arms.csv"]
OUTPUTS = {"run": _RUN, "demo": _RUN, "holdout": ["holdout.csv"]}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = build_parser()
    args = parser.parse_args(argv)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        _check_paths(args)
        getattr(import_module("flatscvi.cli._commands"), args.command)(args)
    except KeyboardInterrupt:
        print("\nflatscvi: interrupted. Run the same command again to go on from where it stopped.", file=sys.stderr)
        return 130
    except Exception as error:
        if args.debug:
            raise
        message = str(error.args[0] if isinstance(error, KeyError) and error.args else error) or type(error).__name__
        print(f"flatscvi: error: {_in_flags(' '.join(message.split()))}", file=sys.stderr)
        return 1
    return 0


def _in_flags(message: str) -> str:
    """Name the command's options where a message names Python arguments."""
    message = re.sub(r"`layer='([^']*)'`", r"`--layer \1`", message)
    message = re.sub(r"time_map=\{(.*)\}", lambda m: "--time-map " + re.sub(r"': \.\.\.,?", "=...'", m[1]), message)
    return message.replace("allow_confounded_batches=True", "--allow-confounded-batches").replace(
        "`time_map`", "--time-map"
    )


def _check_paths(args: Namespace) -> None:
    out = args.out.resolve()
    if args.command == "predict":
        targets, source = [out], (args.run / "results.h5ad").resolve()
        if out.suffix != ".h5ad":
            raise ValueError(f"--out must name an .h5ad file, not {args.out}.")
    else:
        targets = [out / name for name in OUTPUTS[args.command] + ["holdout.csv"] * getattr(args, "holdout", 0)]
        source = args.data.resolve() if args.command != "demo" else None
        if out.is_file():
            raise ValueError(f"--out must name a folder, and {args.out} is a file.")
    if source is not None and not source.exists():
        raise ValueError(f"{source} does not exist.")
    if source is not None and any(source.is_relative_to(path) or path.is_relative_to(source) for path in targets):
        raise ValueError(f"Writing to {args.out} would change the input. Choose another --out.")
    if not args.overwrite and (found := next(filter(Path.exists, targets), None)):
        raise ValueError(f"{found} exists. Choose another --out, or pass --overwrite.")
