"""The command's arguments."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path
from typing import NoReturn


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}. See `{self.prog} --help`.\n")


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _label_and_time(text: str) -> tuple[str, float]:
    label, _, time = text.rpartition("=")
    try:
        return label, float(time)
    except ValueError:
        raise ArgumentTypeError(f"expected LABEL=NUMBER, not {text!r}") from None


def _kind_and_name(text: str) -> tuple[str, str]:
    kind, _, name = text.partition("=")
    if kind not in ("rna", "atac", "protein") or not name:
        raise ArgumentTypeError(f"expected rna=NAME, atac=NAME or protein=NAME, not {text!r}")
    return f"{kind}_layer", name


def _shard(text: str) -> tuple[int, int]:
    try:
        index, count = map(int, text.split("/"))
    except ValueError:
        raise ArgumentTypeError(f"expected I/N, such as 0/8, not {text!r}") from None
    return index, count


def _devices(text: str) -> int | str:
    return int(text) if text.lstrip("-").isdigit() else text


def _add_data(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=_path, metavar="DATA", help="raw counts, as .h5ad, .h5mu or .zarr; never changed")
    parser.add_argument("--out", type=_path, required=True, metavar="DIR", help="folder to write to")
    add = parser.add_argument_group("the data").add_argument
    add("--time-key", required=True, metavar="KEY", help="obs column of collection times: 3, E14.5, 'Day 7', 6h, ...")
    add("--time-map", nargs="+", type=_label_and_time, metavar="LABEL=TIME", help="times of ambiguous labels")
    add("--time-unit", metavar="WORD", help="for the plots, if the labels don't name it: days, hours, ...")
    add("--layer", help="layer with the counts, if they are not in X")
    add("--use-raw", action="store_true", help="take the counts from .raw, where cellxgene and Seurat put them")
    add("--batch-key", metavar="KEY", help="obs column of batches to correct for")
    add("--allow-confounded-batches", action="store_true", help="accept batches that each belong to one time")
    add("--condition-key", metavar="KEY", help="obs column of treatment arms")
    add("--sample-key", metavar="KEY", help="obs column of replicates, over which arms are compared")
    add(
        "--couple-within",
        action="append",
        metavar="KEY",
        help="obs column of groups that cells can't leave, such as donors; repeat it for several",
    )
    add("--growth-key", metavar="KEY", help="obs column of prior log growth per unit of time")
    add("--clone-key", metavar="KEY", help="obs column of lineage barcodes, missing for cells that have none")
    add("--n-top-genes", type=int, default=2000, metavar="N", help="with more genes, train on the most variable (2000)")
    add("--n-top-peaks", type=int, default=20_000, metavar="N", help="the same for ATAC peaks (20000)")
    add(
        "--modalities",
        nargs="+",
        type=_kind_and_name,
        metavar="KIND=NAME",
        help="of an .h5mu, as in rna=gex atac=peaks",
    )


def _add_training(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("training").add_argument
    add("--n-latent", type=int, default=10, metavar="D", help="dimension of the latent space (10)")
    add("--n-hidden", type=int, default=128, metavar="N", help="width of the VAE's hidden layers (128)")
    add("--flatness-weight", type=float, metavar="λ", help="strength of flattening; 0 is the plain VAE (12 to 20)")
    paths = ["smooth", "linear", "spline"]
    add("--interpolation", choices=paths, default="smooth", help="paths between time points (smooth)")
    add("--balanced", action="store_true", help="explain all change by movement, and none by a change in share")
    add("--growth-penalty", type=float, default=0.3, metavar="X", help="the price of a change in share (0.3)")
    add("--max-epochs", type=int, metavar="N", help="length of the VAE's training (chosen from the number of cells)")
    add("--lr", type=float, metavar="X", help="the VAE's peak learning rate (0.003 to 0.008)")
    add("--batch-size", type=int, metavar="N", help="cells in each of the VAE's steps (128 to 256)")
    add("--precision", choices=["32-true", "bf16-mixed", "16-mixed"], help="of the VAE's training")
    add("--seed", type=int, default=0, help="seed of everything (0)")
    add("--n-jobs", type=int, metavar="N", help="processes that share the held-out test (one for each core)")
    add("--accelerator", default="auto", help="auto, cpu or gpu")
    add("--devices", type=_devices, default="auto", help="how many devices, or which: 0,1")


def _add_questions(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("questions").add_argument
    add("--cluster-key", metavar="KEY", help="obs column of clusters: adds fates and driver genes")
    add(
        "--fates",
        nargs="+",
        metavar="FATE",
        help="your own fates: CLUSTER, or NAME=CLUSTER,CLUSTER (each final cluster)",
    )
    add("--end-time", metavar="TIME", help="the time point at which fates are read (the last)")
    add("--diffusion", type=float, metavar="X", help="assumed noise along the paths, for fates (the clones', or 0.25)")
    add("--resamples", type=int, metavar="N", help="also give the fates' spread over this many resamples of the cells")
    add(
        "--reference",
        metavar="ARM",
        help="the arm that others are compared with (the first time point's, if it has one)",
    )
    add("--versus", nargs=2, metavar="FATE", help="find drivers of one of these two fates against the other")
    add("--uncommitted", action="store_true", help="find drivers among cells that have not yet taken a fate")
    add("--time-window", nargs=2, metavar="TIME", help="find drivers among the cells from this time to that")
    add("--genes", nargs="+", metavar="GENE", help="test and draw only these: GENE, or a set as NAME=GENE,GENE")
    add("--knock-out", nargs="+", metavar="GENE", help="compare each one's knock-out with random genes'; sets likewise")
    add("--basis", metavar="KEY", help="obsm key of the embedding to draw on (the data's UMAP, or one of the latent)")


def build_parser() -> ArgumentParser:
    """Return the parser of all subcommands."""
    parser = _Parser(prog="flatscvi", description="Learn how cells move through a single-cell RNA-seq time course.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        sub.add_argument("--overwrite", action="store_true", help="replace earlier results")
        sub.add_argument("--debug", action="store_true", help="show the traceback of an error")
        return sub

    demo = command("demo", "run the whole job on a simulated time course")
    demo.add_argument("--out", type=_path, default=Path("flatscvi_demo"), metavar="DIR", help="(flatscvi_demo)")
    _add_training(demo)

    run = command("run", "train both models, and write them, the results and a report")
    _add_data(run)
    add = run.add_argument_group("what you already have, instead of a new VAE").add_argument
    add("--latent-key", metavar="KEY", help="obsm key of any embedding; nothing that needs a decoder is then asked")
    add("--model", type=_path, metavar="DIR", help="a saved SCVI, SCANVI or FlatSCVI; a pickle, so only one you trust")
    add("--flatten", action="store_true", help="start a flat VAE from that SCVI or SCANVI, and train it")
    _add_questions(run)
    add = run.add_argument_group("further work").add_argument
    add("--keep-genes", nargs="+", default=[], metavar="GENE", help="train on these too, however little they vary")
    add("--holdout", action="store_true", help="also test predictions on up to 3 left-out time points (slow)")
    _add_training(run)

    report = command("report", "draw a run's report again, with other clusters, fates or genes, without training")
    add = report.add_argument
    add("run", type=_path, metavar="DIR", help="the --out folder of `flatscvi run`")
    add("--out", type=_path, metavar="FILE", help="an .html file (the run's own report, which is replaced)")
    add("--accelerator", default="auto", help="auto, cpu or gpu")
    _add_questions(report)

    predict = command("predict", "predict the cells, or the mean expression, of any time from a saved run")
    add = predict.add_argument
    add("run", type=_path, metavar="DIR", help="the --out folder of `flatscvi run`")
    add("--time", nargs="+", required=True, help="one or more times or labels")
    add(
        "--out",
        type=_path,
        required=True,
        metavar="FILE",
        help="an .h5ad or .h5mu of cells, or a .csv of means with intervals",
    )
    add("--n-cells", type=int, metavar="N", help="cells per time (about as many as were observed)")
    add("--genes", nargs="+", metavar="GENE", help="only these: GENE, or a sum as NAME=GENE,GENE (all)")
    add("--modality", help="only this one, if there are several (the first, for --genes and for an .h5ad)")
    add("--condition", help="the arm, if there are several")
    add("--group", action="append", help="one of the --couple-within groups; repeat it for each column")
    add("--cluster-key", metavar="KEY", help="obs column that labels the cells, or holds --fate or --cluster")
    add("--fate", nargs="+", metavar="CLUSTER", help="for a .csv: only the ancestors of these final clusters")
    add("--cluster", nargs="+", help="for a .csv: only the cells that are in these clusters at that time")
    add("--level", type=float, metavar="X", help="for a .csv: the level of the intervals (0.9)")
    add("--transform-batch", metavar="BATCH", help="the batch in which counts are given (the largest)")
    add("--extrapolate", action="store_true", help="allow a time up to one typical gap after the last time point")
    add("--seed", type=int, default=0, help="(0)")
    add("--accelerator", default="auto", help="auto, cpu or gpu")

    place = command("map", "give a new sample a time and fates, by a saved run")
    add = place.add_argument
    add("run", type=_path, metavar="DIR", help="the --out folder of `flatscvi run`")
    add("data", type=_path, metavar="QUERY", help="the new cells' raw counts, as .h5ad, .h5mu or .zarr; never changed")
    add("--out", type=_path, required=True, metavar="DIR", help="folder to write to")
    add("--layer", help="the query's layer with the counts, if they are not in X")
    add("--use-raw", action="store_true", help="take the query's counts from .raw")
    add("--sample-key", metavar="KEY", help="the query's obs column of samples, each of which gets a time")
    add("--cluster-key", metavar="KEY", help="the run's obs column of clusters: adds labels and fates")
    add("--fates", nargs="+", metavar="FATE", help="your own fates: CLUSTER, or NAME=CLUSTER,CLUSTER")
    add("--end-time", metavar="TIME", help="the time point at which fates are read (the last)")
    add("--diffusion", type=float, metavar="X", help="assumed noise along the paths, for fates")
    add("--condition", help="the arm to compare with, if there are several")
    add("--group", action="append", help="one of the --couple-within groups; repeat it for each column")
    add("--basis", metavar="KEY", help="obsm key of the run's embedding to draw on (that of its report)")
    add("--level", type=float, default=0.9, metavar="X", help="the level of the samples' intervals (0.9)")
    add("--seed", type=int, default=0, help="(0)")
    add("--accelerator", default="auto", help="auto, cpu or gpu")

    holdout = command("holdout", "test predictions on time points that the models never see")
    _add_data(holdout)
    add = holdout.add_argument_group("the test").add_argument
    add("--times", nargs="+", help="time points to leave out (every inner one)")
    add("--extrapolate", action="store_true", help="also leave out the last, and compare with no change")
    add("--methods", nargs="+", default=["flat", "nbvae", "pca_ot", "previous", "mixture"], help="also geodesic_ae")
    add("--flatness-weights", nargs="+", type=float, default=[], metavar="λ", help="more values of λ to compare")
    add("--seeds", type=int, default=1, metavar="N", help="number of repeats (1)")
    add("--protocol", choices=["strict", "paper"], default="strict", help="paper: the VAE sees the left-out cells")
    add("--shard", type=_shard, metavar="I/N", help="do the I-th of N parts, from 0; run again without it to merge")
    _add_training(holdout)
    return parser
