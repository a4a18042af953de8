"""Placing a new sample on a saved run."""

from argparse import Namespace

import matplotlib.pyplot as plt
import numpy as np

from flatscvi import pl, tl
from flatscvi._checks import obs_column
from flatscvi._io import staged, write_csv
from flatscvi.cli import _flags
from flatscvi.cli._output import MAP_FILES, say
from flatscvi.cli._saved import load_run, saved_flags
from flatscvi.report import basis_or_umap, find_basis


def place(args: Namespace) -> None:
    """Write each query cell's time and fates, each sample's time, and a plot."""
    query, (flow, vae) = _flags.open_data(args), load_run(args)
    basis = find_basis(flow.adata, args.basis or saved_flags(flow).get("basis"))
    chosen = _flags.population(flow.experiment, args)
    question = _flags.question(flow.experiment, flow.adata, chosen["condition"], args)
    options = {name: getattr(args, name) for name in ("sample_key", "layer", "level", "seed")}
    cells = tl.map_query(flow, vae, query, **options | chosen | ({} if question is None else vars(question)))

    by_sample = cells.groupby(
        np.full(len(cells), "all") if args.sample_key is None else obs_column(query, args.sample_key).to_numpy()
    )
    times = {name: (f"sample_{name}", "first") for name in ("time", "low", "high")}
    samples = by_sample.agg(**times, n_cells=("novel", "size"), novel=("novel", "mean")).rename_axis("sample")
    basis = basis_or_umap(flow.adata, basis, str(flow.experiment.keys.latent_key))
    figure = pl.query(flow.adata, query, cells, args.sample_key, basis)[0].figure
    with staged(args.out) as stage:
        write_csv(cells.reset_index(names="cell", allow_duplicates=True), stage / "cells.csv")
        write_csv(samples.reset_index(), stage / "samples.csv")
        figure.savefig(stage / "query.png", dpi=130)
    plt.close(figure)
    say(args, f"{samples.round(2).to_string(max_rows=30)}\n\nWrote {', '.join(MAP_FILES)} in {args.out}.")
