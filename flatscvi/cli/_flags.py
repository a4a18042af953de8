"""Flags as the data and the Python arguments that they stand for."""

from argparse import Namespace
from collections.abc import MutableMapping
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd

from flatscvi import _keys
from flatscvi._checks import as_list, modalities_of, obs_column, one_of, some, whole
from flatscvi._io import read_data
from flatscvi.experiment import Experiment, Modality, TimeAxis, clusters, part_of, recognise
from flatscvi.expression import read_features
from flatscvi.flow import check_diffusion
from flatscvi.report import Question

_COLUMNS = ("time_key", "batch_key", "condition_key", "sample_key", "growth_key", "clone_key", "cluster_key")
_PLACES = ("layer", "latent_key", "basis")
_ABOUT_FATES = ("fates", "end_time", "resamples", "versus", "uncommitted", "time_window", "genes", "knock_out")


def writable(name: Any) -> str:
    """Return a name that an ``.h5ad`` file can hold."""
    return {"": "unlabelled", ".": "(.)", "_index": "index"}.get(str(name), str(name).replace("/", "|"))


def _rename(names: MutableMapping | pd.DataFrame) -> None:
    for name in [name for name in names if name is not None and writable(name) != name]:
        new = writable(name)
        while new in names:
            new += "_"
        names[new] = names.pop(name)


def open_data(args: Namespace) -> ad.AnnData:
    """Open the data, or its ``.raw``."""
    adata = read_data(args.data)
    if args.use_raw:
        if modalities_of(adata) or adata.raw is None or args.layer:
            raise ValueError("--use-raw needs an AnnData that has a `.raw`, and no --layer.")
        counts = adata.raw.X.to_memory() if hasattr(adata.raw.X, "to_memory") else adata.raw.X[:]
        adata = ad.AnnData(counts, obs=adata.obs, var=adata.raw.var, obsm=dict(adata.obsm), uns=adata.uns)
    return adata


def read_input(args: Namespace) -> ad.AnnData:
    """Open the data, with names that can be written back, and with nothing that would pass for this run's result."""
    adata = open_data(args)
    if args.modalities and not modalities_of(adata):
        raise ValueError("--modalities is for an .h5mu file.")
    for part in list(modalities_of(adata).values()) or [adata]:
        frames = [part.obs, part.var, *(value for value in part.obsm.values() if isinstance(value, pd.DataFrame))]
        for names in [*frames, *([] if part.raw is None else [part.raw.var]), part.obsm, part.layers, part.uns]:
            _rename(names)
    for flag in (*_COLUMNS, *_PLACES):
        if getattr(args, flag, None) is not None:
            setattr(args, flag, writable(getattr(args, flag)))
    args.couple_within = args.couple_within and [writable(key) for key in args.couple_within]
    if modalities_of(adata):
        for key in filter(None, [*(getattr(args, flag, None) for flag in _COLUMNS), *as_list(args.couple_within)]):
            adata.obs[key] = obs_column(adata, key).array
    if args.time_unit:
        adata.uns[_keys.TIME_UNIT] = args.time_unit

    is_result = _keys.TIME in adata.obs
    if _keys.GROWTH_RATE in adata.obs:
        rates = adata.obs.pop(_keys.GROWTH_RATE)
        if not is_result or args.growth_key == _keys.GROWTH_RATE:  # it is the user's own
            adata.obs[kept := f"{_keys.GROWTH_RATE}_input"] = rates
            args.growth_key = kept if args.growth_key == _keys.GROWTH_RATE else args.growth_key
    for key in [_keys.SCVI_COVARIATES, _keys.VELOCITY, _keys.UMAP, *[_keys.FATES, _keys.FATES_SD] * is_result]:
        adata.obsm.pop(key, None)
    return adata


def modalities(adata: ad.AnnData, args: Namespace) -> list[Modality]:
    """Return the modalities to use. An AnnData has none."""
    return recognise(adata, dict(args.modalities or []), args.layer) if modalities_of(adata) else []


def first_part(adata: ad.AnnData, args: Namespace) -> ad.AnnData:
    """Return the modality whose features the flags name: RNA, if there is any."""
    return part_of(adata, next((one.name for one in modalities(adata, args)), None))


def time_keys(args: Namespace) -> dict[str, Any]:
    """Return the arguments that tell both models the times."""
    return {"time_key": args.time_key, "time_map": dict(args.time_map) if args.time_map else None}


def flow_keys(args: Namespace) -> dict[str, Any]:
    """Return the arguments of the flow's ``setup_anndata``."""
    keys = ("condition_key", "couple_within", "sample_key", "growth_key", "clone_key", "allow_confounded_batches")
    return time_keys(args) | {key: getattr(args, key) for key in keys}


def settings(args: Namespace) -> dict[str, dict]:
    """Return both models' arguments, as a method of :func:`flatscvi.tl.holdout` holds them."""
    plan = None if args.lr is None else {"lr": args.lr}
    training = {"max_epochs": args.max_epochs, "batch_size": args.batch_size}
    training |= {"precision": args.precision} if args.precision else {}
    return {
        "vae": {"n_latent": args.n_latent, "n_hidden": args.n_hidden, "flatness_weight": args.flatness_weight},
        "vae_train": training | {"plan_kwargs": plan},
        "flow": {
            "interpolation": args.interpolation,
            "unbalanced": not args.balanced,
            "growth_penalty": args.growth_penalty,
        },
    }


def named(text: str | None, options: Any, flag: str) -> Any:
    """Return the label that is typed as ``text``: arms and groups may be numbers."""
    labels = {str(label): label for label in options}
    if text is not None:
        one_of(flag, text, list(labels))
    return None if text is None else labels[text]


def population(experiment: Experiment, args: Namespace) -> dict[str, Any]:
    """Return the arm and the group that the flags name."""
    groups = {", ".join(map(str, as_list(group))): group for group in experiment.groups if group is not None}
    return {
        "condition": named(args.condition, experiment.conditions, "--condition"),
        "group": None if args.group is None else groups[named(", ".join(args.group), groups, "--group")],
    }


def time_of(text: str, axis: TimeAxis) -> float:
    """Return a typed time. Text can't show whether a number or a label is meant, so it must not be both."""
    if axis.is_relabelled(text) and not text.startswith("t="):
        raise ValueError(
            f"{text} is both a time and another time's label. Type the time as t={text}. {axis.describe()}"
        )
    return axis.resolve(text)


def question(experiment: Experiment, adata: ad.AnnData, reference: Any, args: Namespace) -> Question | None:
    """Return the fates that the flags ask for, checked."""
    if args.cluster_key is None:
        if given := [f"--{name.replace('_', '-')}" for name in _ABOUT_FATES if getattr(args, name, None)]:
            raise ValueError(f"{', '.join(given)} cannot be answered without --cluster-key.")
        return None
    end_time = None if args.end_time is None else time_of(args.end_time, experiment.axis)
    known = clusters(experiment, adata, args.cluster_key)[experiment.rows_until(end_time)].unique()
    experiment.reaching(end_time, reference)
    if getattr(args, "resamples", None) is not None:
        whole("--resamples", args.resamples, 2)
    fates = {}
    for text in args.fates or []:
        name, _, listed = text.partition("=")
        name, members = (text, [text]) if text in map(str, known) or not listed else (name, listed.split(","))
        fates[name] = [named(member, known, "--fates") for member in members]
    if (used := pd.Index([member for members in fates.values() for member in members])).has_duplicates:
        raise ValueError(
            f"--fates names {some(np.unique(used[used.duplicated()]))} twice. A cell can have only one fate."
        )
    diffusion = None if args.diffusion is None else check_diffusion(args.diffusion)
    return Question(args.cluster_key, fates=fates or None, end_time=end_time, diffusion=diffusion)


def genes(texts: list[str] | None, known: pd.Index) -> list[str] | dict[str, list[str]] | None:
    """Return typed genes as a list or, if any is a set, as a mapping of sets."""
    if texts is None or all(text in known or "=" not in text for text in texts):
        return texts
    pairs = ((text, text) if text in known or "=" not in text else text.split("=", 1) for text in texts)
    return {name: [listed] if listed in known else listed.split(",") for name, listed in pairs}


def driver_options(
    experiment: Experiment, adata: ad.AnnData, asked: Question | None, args: Namespace
) -> dict[str | None, dict]:
    """Return the further arguments of :func:`flatscvi.tl.driver_genes` for each modality, checked."""
    if asked is None:
        return {}
    window = args.time_window and sorted(time_of(text, experiment.axis) for text in args.time_window)
    times = experiment.cells.time[rows := experiment.rows_until(asked.end_time)]
    if window and not ((times >= window[0]) & (times <= window[1])).any():
        raise ValueError(f"--time-window holds no cells that have a fate. {experiment.axis.describe()}")
    known = asked.fates or clusters(experiment, adata, asked.cluster_key)[rows].unique()
    versus = args.versus and [named(text, known, "--versus") for text in args.versus]
    if versus and versus[0] == versus[1]:
        raise ValueError("--versus needs two different fates.")
    names = first_part(adata, args).var_names
    read_features(gene_list := genes(args.genes, names), names, lenient=True)
    options = {"versus": versus, "uncommitted": args.uncommitted, "time_window": window, "gene_list": gene_list}
    layers = {one.name: one.layer for one in modalities(adata, args)[: 1 if gene_list else None]}
    return {name: options | {"layer": layer} for name, layer in (layers or {None: args.layer}).items()}  # type: ignore[dict-item]
