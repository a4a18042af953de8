"""The model of a run's embedding, and the genes that it sees."""

from argparse import Namespace
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd

from flatscvi import _keys, pp
from flatscvi._checks import modalities_of
from flatscvi._io import read_data, staged, write_h5ad
from flatscvi.cli import _flags
from flatscvi.cli._output import UNFINISHED, say
from flatscvi.cli._saved import load_vae
from flatscvi.experiment import as_text, read_modalities, side_by_side
from flatscvi.expression import read_features
from flatscvi.pp._select import cut_to_variable, quotas, with_counts
from flatscvi.vae import FlatSCVI

ROW = "_flatscvi_row"
_OF_A_NEW_VAE = ["holdout", "batch_key", "keep_genes"]


def check_sources(args: Namespace) -> None:
    """Refuse flags that a given embedding or model would make idle."""
    if args.flatten and not args.model:
        raise ValueError("--flatten needs the --model to start from.")
    idle = {"latent_key": ["model", "knock_out", *_OF_A_NEW_VAE], "model": _OF_A_NEW_VAE}
    for source, flags in idle.items():
        if getattr(args, source) and (given := next((flag for flag in flags if getattr(args, flag)), None)):
            raise ValueError(f"`{given}` cannot be used with `{source}`: it needs a VAE that this run sets up itself.")


def representation(source: ad.AnnData, knock_out: Any, args: Namespace) -> tuple[ad.AnnData, Any]:
    """Return the cells to use, and the model of their embedding: none, a given one, or one to train."""
    if args.latent_key:
        return source, None
    if args.model:
        model = load_vae(args.model, source, args.layer, args.accelerator)
        if knock_out:
            read_features(knock_out, pd.Index(model.get_var_names()))
        if args.flatten:
            weight = {} if args.flatness_weight is None else {"flatness_weight": args.flatness_weight}
            return source, FlatSCVI.from_scvi_model(model, **_flags.time_keys(args), **weight)
        return source, model
    adata, chosen, layer = source, source, args.layer
    if modalities_of(source):
        (adata, chosen), layer = _choose_features(source, knock_out, args), None
    elif source.n_vars > args.n_top_genes:
        (adata, chosen), layer = _choose_genes(source, knock_out, args), None
    FlatSCVI.setup_anndata(chosen, layer=layer, batch_key=args.batch_key, **_flags.time_keys(args))
    return adata, FlatSCVI(chosen, **_flags.settings(args)["vae"])


def _choose_genes(source: ad.AnnData, knock_out: Any, args: Namespace) -> tuple[ad.AnnData, ad.AnnData]:
    """Return the cells that have counts in the most variable genes: with every gene, and with those alone."""
    if not source.var_names.is_unique:
        source.var_names_make_unique()
        say(args, "Genes that shared a name were numbered.")
    keep = _kept(source.var_names, knock_out, args)
    source.obs[ROW] = range(source.n_obs)  # names may repeat
    chosen = pp.select_genes(source, args.n_top_genes, layer=args.layer, seed=args.seed, keep=keep or None)
    is_left = np.isin(source.obs.pop(ROW), chosen.obs.pop(ROW))
    say(args, f"The VAE learns from {chosen.n_vars:,} of the {source.n_vars:,} genes, and the rest are read out.")
    if is_left.all():
        return source, chosen
    if not source.isbacked or args.is_follower:
        return (chosen if args.is_follower else source[is_left].copy()), chosen
    with staged(args.out / UNFINISHED) as stage:
        write_h5ad(source, stage / "cells.h5ad", is_left)
    return read_data(args.out / UNFINISHED / "cells.h5ad"), chosen


def _kept(genes: pd.Index, knock_out: Any, args: Namespace) -> list[str]:
    return [*args.keep_genes, *genes[read_features(knock_out, genes).genes if knock_out else []]]


def _choose_features(source: Any, knock_out: Any, args: Namespace) -> tuple[Any, ad.AnnData]:
    """Do the same for a MuData, whose chosen features are put side by side."""
    for part in source.mod.values():
        part.var_names_make_unique()
    joined, genes = side_by_side(source, _flags.modalities(source, args), []), _flags.first_part(source, args).var_names
    parts, also = (
        read_modalities(joined.uns[_keys.MODALITIES]).values(),
        genes.get_indexer(_kept(genes, knock_out, args)),
    )
    wanted = quotas(parts, args.n_top_genes, args.n_top_peaks)
    counts, columns = cut_to_variable(joined.X, wanted, np.arange(joined.n_obs), args.seed, also)
    for one, own in zip(parts, columns, strict=True):
        say(args, f"The VAE learns from {len(own):,} of the {one.stop - one.start:,} features of {one.name!r}.")
    keep, uns = with_counts(counts, source.obs_names), {_keys.MODALITIES: as_text(parts, map(len, columns))}
    chosen = ad.AnnData(counts[keep], joined.obs[keep], joined.var.iloc[np.concatenate(columns)], uns)
    return source if keep.all() else source[keep].copy(), chosen
