"""Leaving out each time point in turn."""

import os
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from tqdm.auto import tqdm

from flatscvi import _keys
from flatscvi._checks import obs_column, one_of, some, unconfounded, whole
from flatscvi._counts import check_counts, count_matrix
from flatscvi._scvi import quietly
from flatscvi._time import TimeAxis
from flatscvi.evaluation._folds import MIN_CELLS, targets
from flatscvi.evaluation._methods import read_methods
from flatscvi.evaluation._runner import NOISE_FLOOR, Run, Runner, with_cache
from flatscvi.flow import Cells

COLUMNS = ["time", "group", "method", "seed", "space", "metric", "value"]


def holdout(
    adata: AnnData,
    time_key: str,
    times: Sequence[Any] | None = None,
    methods: Sequence[str | Mapping[str, Mapping]] | Mapping[str, Mapping] = (
        "flat",
        "nbvae",
        "pca_ot",
        "previous",
        "mixture",
    ),
    seeds: Sequence[int] | int = (0,),
    *,
    max_folds: int | None = None,
    protocol: Literal["strict", "paper"] = "strict",
    layer: str | None = None,
    batch_key: str | None = None,
    labels_key: str | None = None,
    categorical_covariate_keys: list[str] | None = None,
    continuous_covariate_keys: list[str] | None = None,
    time_map: Mapping[Any, float] | None = None,
    condition_key: str | None = None,
    couple_within: str | None = None,
    sample_key: str | None = None,
    growth_key: str | None = None,
    allow_confounded_batches: bool = False,
    n_top_genes: int = 2000,
    cache_dir: str | os.PathLike | None = None,
    shard: tuple[int, int] | None = None,
    train_kwargs: dict | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Hide each inner time point in turn, predict it from the others, and score the prediction.

    Parameters
    ----------
    adata, time_key
        Raw counts, which are not changed, and the ``obs`` column of times.
    times
        The time points to leave out. By default every inner one.
    methods
        Any of ``"flat"``, ``"nbvae"`` (λ = 0), ``"geodesic_ae"``, ``"pca_ot"``, ``"previous"``, ``"mixture"`` and
        ``"even_mixture"``, and your own settings by name, as in ``{"spline": {"flow": {"interpolation": "spline"}}}``.
        ``vae`` and ``flow`` hold the models' arguments, and ``vae_train`` and ``flow_train`` those of their ``train``.
    seeds
        Seeds of the repeats, or how many.
    max_folds
        Leave out at most this many of the times, evenly spread.
    protocol
        ``"strict"`` hides the time point from every fitted step. Under ``"paper"`` the choice of genes and the
        representation see it, cells are pushed from the previous time only, and latents are standardised by the
        left-out cells.
    layer, batch_key, labels_key, categorical_covariate_keys, continuous_covariate_keys
        As in :meth:`flatscvi.FlatSCVI.setup_anndata`.
    time_map, condition_key, couple_within, sample_key, growth_key, allow_confounded_batches
        As in :meth:`flatscvi.LatentFlowModel.setup_anndata`. Each arm and group is scored alone.
    n_top_genes
        With more genes than this, the most variable are chosen within each fold.
    cache_dir
        Keep each finished result here. A repeated call, on the same data and settings, computes only what is missing.
    shard
        ``(i, n)``: do only the i-th of every n jobs, for a job array. With one ``cache_dir`` for all, a last call
        without ``shard`` gathers the table.
    train_kwargs
        Passed to every model's ``train``, such as ``accelerator``.
    progress
        Show a progress bar.

    Returns
    -------
    A tidy frame of ``time``, ``group``, ``method``, ``seed``, ``space``, ``metric`` and ``value``, for
    :func:`~flatscvi.tl.summarize_holdout`. The headline is ``"energy"`` in the space ``"genes"``; lower is better. The
    method ``"noise_floor"`` scores one half of the real cells against the other. After Ctrl-C, the finished rows are
    in the exception's ``results``.
    """
    one_of("protocol", protocol, ["strict", "paper"])
    settings = {NOISE_FLOOR: None} | read_methods(methods)
    seeds = [whole("seeds", seed, 0) for seed in (range(seeds) if isinstance(seeds, int) else seeds)]
    vae_keys = {"batch_key": batch_key, "labels_key": labels_key}
    covariates = {
        "categorical_covariate_keys": categorical_covariate_keys,
        "continuous_covariate_keys": continuous_covariate_keys,
    }
    flow_keys = {
        "condition_key": condition_key,
        "couple_within": couple_within,
        "sample_key": sample_key,
        "growth_key": growth_key,
    }

    axis = TimeAxis.from_column(obs_column(adata, time_key), time_map)
    cells = Cells.read(adata, {"time_key": time_key} | flow_keys, axis, np.empty((adata.n_obs, 0)))
    used = [*vae_keys.values(), *flow_keys.values(), *(key for keys in covariates.values() for key in keys or [])]
    obs = pd.DataFrame({key: obs_column(adata, key).array for key in used if key} | {_keys.TIME: cells.time})
    left_out = _left_out(cells, axis, times)
    if max_folds is not None and len(left_out) > whole("max_folds", max_folds):
        left_out = [part[len(part) // 2].item() for part in np.array_split(left_out, max_folds)]
    for key in [] if allow_confounded_batches else filter(None, [batch_key, *(categorical_covariate_keys or [])]):
        for kept in (cells.time != time for time in left_out):
            unconfounded(obs[key][kept], cells.time[kept], f"obs[{key!r}]")
    check_counts(adata, layer)
    matrix = count_matrix(adata, layer)

    jobs = _jobs(left_out, seeds, settings, shard)
    train_kwargs = {"enable_progress_bar": False} | (train_kwargs or {})
    keys = (vae_keys | covariates, flow_keys, train_kwargs)
    run: Run = Runner(matrix, obs, cells, n_top_genes, protocol == "strict", keys).run
    if cache_dir is not None:
        training = {key: value for key, value in train_kwargs.items() if key not in ("accelerator", "devices")}
        run = with_cache(run, cache_dir, matrix, obs, [protocol, n_top_genes, *keys[:2], training])
    rows: list[list] = []
    try:
        for time, seed, name in (bar := tqdm(jobs, disable=not progress, unit="job")):
            bar.set_description(f"Time {time:g}, seed {seed}, {name}")
            with quietly():
                rows += run(time, seed, name, settings[name])
    except KeyboardInterrupt as interruption:
        interruption.results = pd.DataFrame(rows, columns=COLUMNS)  # type: ignore[attr-defined]
        raise
    return pd.DataFrame(rows, columns=COLUMNS)


def _left_out(cells: Cells, axis: TimeAxis, times: Sequence[Any] | None) -> list[float]:
    observed = np.unique(cells.time).tolist()
    asked = observed[1:-1] if times is None else [axis.resolve(t) for t in np.atleast_1d(np.asarray(times, object))]
    usable = [t for t in dict.fromkeys(asked) if t in observed[1:-1] and targets(cells, t)]
    if not usable or (times is not None and len(usable) < len(set(asked))):
        raise ValueError(
            f"Cannot leave out {some([t for t in asked if t not in usable]) or 'any time'}: that needs an observed "
            f"time with a time point on each side, each with at least {MIN_CELLS} cells. {axis.describe()}"
        )
    return usable


def _jobs(times: list[float], seeds: Sequence[int], settings: dict, shard: tuple[int, int] | None) -> list[tuple]:
    jobs = list(product(times, seeds, settings))
    if shard is None:
        return jobs
    if not 0 <= shard[0] < shard[1]:
        raise ValueError(f"`shard` is (i, n) with 0 ≤ i < n, not {shard}.")
    jobs.sort(key=lambda job: settings[job[2]] is None)  # deal out the costly jobs evenly
    return sorted(jobs[shard[0] :: shard[1]], key=lambda job: job[:2])
