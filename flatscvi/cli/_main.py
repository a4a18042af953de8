"""The command's entry point. It imports nothing heavy until the arguments are known to be good."""

import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module

from flatscvi.cli._output import check_paths
from flatscvi.cli._parser import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = build_parser()
    args = parser.parse_args(argv)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        check_paths(args)
        import_module("flatscvi.cli._commands").dispatch(args)
    except KeyboardInterrupt:
        print("\nflatscvi: interrupted. Run the same command again to go on from where it stopped.", file=sys.stderr)
        return 130
    except Exception as error:
        if args.debug:
            raise
        message = str(error.args[0] if isinstance(error, KeyError) and error.args else error) or type(error).__name__
        print(f"flatscvi: error: {_in_flags(' '.join(message.split()), args)}", file=sys.stderr)
        return 1
    return 0


def _in_flags(message: str, args: Namespace) -> str:
    """Name the command's options where a message names Python arguments."""
    message = re.sub(r"time_map=\{(.*)\}", lambda m: "--time-map " + re.sub(r"': \.\.\.,?", "=...'", m[1]), message)
    message = re.sub(r"plan_kwargs=\{'lr': ([^}]*)\}", r"--lr \1", message)
    message = message.replace("use `adata.raw.to_adata()`", "pass `--use-raw`").replace(
        "unbalanced=False", "--balanced"
    )

    message = re.sub(r"modalities=\{'rna_layer.*?\}", "--modalities rna=... atac=... protein=...", message)
    message = re.sub(r"`(rna|atac|protein)_layer", "`layer", message)

    def flag(match: re.Match) -> str:
        value = "" if match[2] in (None, "True") else " " + match[2].strip("'")
        return f"`--{match[1].replace('_', '-')}{value}`" if match[1] in vars(args) else match[0]

    return re.sub(r"`(\w+)(?:=([^`]*))?`", flag, message)
