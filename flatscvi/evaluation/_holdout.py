"""Leaving out each time point in turn."""

import os
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from tqdm.auto import tqdm

from flatscvi import _keys
from flatscvi._checks import modalities_of, obs_column, one_of, some, whole
from flatscvi._counts import check_counts, count_matrix
from flatscvi.evaluation._folds import MIN_CELLS, Study, targets
from flatscvi.evaluation._jobs import run_jobs
from flatscvi.evaluation._methods import read_methods
from flatscvi.evaluation._runner import NOISE_FLOOR, Job
from flatscvi.experiment import Experiment, Keys, named_batches, read_modalities, recognise, side_by_side
from flatscvi.pp._select import quotas

COLUMNS = ["time", "group", "method", "seed", "space", "metric", "value"]


def holdout(
    adata: AnnData | MuData,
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
    extrapolate: bool = False,
    protocol: Literal["strict", "paper"] = "strict",
    layer: str | None = None,
    batch_key: str | None = None,
    labels_key: str | None = None,
    categorical_covariate_keys: list[str] | None = None,
    continuous_covariate_keys: list[str] | None = None,
    time_map: Mapping[Any, float] | None = None,
    condition_key: str | None = None,
    couple_within: str | Sequence[str] | None = None,
    sample_key: str | None = None,
    growth_key: str | None = None,
    clone_key: str | None = None,
    allow_confounded_batches: bool = False,
    n_top_genes: int = 2000,
    n_top_peaks: int = 20_000,
    modalities: Mapping[str, str] | None = None,
    cache_dir: str | os.PathLike | None = None,
    shard: tuple[int, int] | None = None,
    train_kwargs: dict | None = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Hide each time point in turn, predict it from the others, and score the prediction.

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
    extrapolate
        Also leave out the last time point, as naming it in ``times`` does, and compare with ``"previous"``. If it is
        more than a typical gap away, it is scored against the furthest prediction that is allowed.
    protocol
        ``"strict"`` hides the time point from every fitted step. Under ``"paper"`` the choice of genes and the
        representation see it, cells are pushed from the previous time only, and latents are standardised by the
        left-out cells.
    layer, batch_key, labels_key, categorical_covariate_keys, continuous_covariate_keys
        As in :meth:`flatscvi.FlatSCVI.setup_anndata`.
    time_map, condition_key, couple_within, sample_key, growth_key, clone_key, allow_confounded_batches
        As in :meth:`flatscvi.LatentFlowModel.setup_anndata`. Each arm and group is scored alone.
    n_top_genes, n_top_peaks
        With more genes, or peaks, than this, the most variable are chosen within each fold.
    modalities
        For a MuData, as in :meth:`flatscvi.FlatSCVI.setup_mudata`. One model is trained on all, and each is scored as a
        group of its own. ``layer`` is used in those that have it.
    cache_dir
        Keep each finished result here. A repeated call, on the same data and settings, computes only what is missing.
    shard
        ``(i, n)``: do only the i-th of every n jobs, for a job array. With one ``cache_dir`` for all, a last call
        without ``shard`` gathers the table.
    train_kwargs
        Passed to every model's ``train``, such as ``accelerator``.
    n_jobs
        Processes that share the work. By default one for each of PyTorch's threads, or one if there is a GPU.
    progress
        Show a progress bar.

    Returns
    -------
    A tidy frame of ``time``, ``group``, ``method``, ``seed``, ``space``, ``metric`` and ``value``, for
    :func:`~flatscvi.tl.summarize_holdout`. The headline is ``"energy"`` in the space ``"genes"``; lower is better. The
    method ``"noise_floor"`` scores one half of the real cells against the other. ``"interval_coverage"`` is the share
    of genes, of mean count over 0.1, whose left-out mean is within the 90% interval of
    :func:`~flatscvi.tl.predict_expression`, and ``"interval_width"`` the median of (high − low) / mean. After Ctrl-C,
    the finished rows are in the exception's ``results``.

    Examples
    --------
    >>> results = tl.holdout(adata, "day", times=[5], methods=["previous", "mixture"], progress=False)
    >>> summary = tl.summarize_holdout(results)
    """
    one_of("protocol", protocol, ["strict", "paper"])
    settings = {NOISE_FLOOR: None} | read_methods(methods)
    seeds = [whole("seeds", seed, 0) for seed in (range(seeds) if isinstance(seeds, int | np.integer) else seeds)]
    vae_keys: dict[str, Any] = {
        "batch_key": batch_key,
        "labels_key": labels_key,
        "categorical_covariate_keys": categorical_covariate_keys,
        "continuous_covariate_keys": continuous_covariate_keys,
    }
    flow_keys: dict[str, Any] = {
        "condition_key": condition_key,
        "couple_within": couple_within,
        "sample_key": sample_key,
        "growth_key": growth_key,
        "clone_key": clone_key,
    }
    experiment = Experiment.read(adata, Keys(time_key, time_map=time_map, **flow_keys))
    batches = [batch_key, *(categorical_covariate_keys or [])]
    used = [*batches, labels_key, *(continuous_covariate_keys or []), *experiment.keys.columns]
    obs = pd.DataFrame({key: obs_column(adata, key).array for key in used if key} | {_keys.TIME: experiment.cells.time})
    left_out = _left_out(experiment, times, extrapolate, max_folds)
    if extrapolate := extrapolate or any(not targets(experiment, time, False) for time in left_out):
        settings.setdefault("previous", None)
    if not allow_confounded_batches:
        for time in left_out:
            experiment.check_batches(named_batches(adata, batches), without=time)
    if modalities_of(adata):
        adata, layer = side_by_side(adata, recognise(adata, modalities, layer), []), None
    check_counts(adata, layer)
    parts = list(read_modalities(adata.uns.get(_keys.MODALITIES)).values())

    study = Study(
        matrix=count_matrix(adata, layer),
        obs=obs,
        experiment=experiment,
        modalities=parts,
        quotas=quotas(parts, n_top_genes, n_top_peaks),
        strict=protocol == "strict",
        extrapolate=extrapolate,
        vae_keys=vae_keys,
        flow_keys=flow_keys,
        train_kwargs={"enable_progress_bar": False} | (train_kwargs or {}),
    )
    jobs = _jobs(left_out, seeds, settings, shard)
    finished: dict[int, list] = {}

    def table() -> pd.DataFrame:
        return pd.DataFrame([row for number in sorted(finished) for row in finished[number]], columns=COLUMNS)

    try:
        bar = tqdm(
            run_jobs(study, jobs, cache_dir, n_jobs), "Leaving out times", len(jobs), disable=not progress, unit="job"
        )
        finished.update(bar)
    except KeyboardInterrupt as interruption:
        interruption.results = table()  # type: ignore[attr-defined]
        raise
    return table()


def _left_out(
    experiment: Experiment, times: Sequence[Any] | None, extrapolate: bool, max_folds: int | None
) -> list[float]:
    axis, observed = experiment.axis, experiment.times.tolist()
    asked = observed if times is None else [axis.resolve(t) for t in np.atleast_1d(np.asarray(times, object))]
    usable = [t for t in dict.fromkeys(asked) if targets(experiment, t, times is not None)]
    refused = [] if times is None else [t for t in asked if t not in usable]
    if max_folds is not None and len(usable) > whole("max_folds", max_folds):
        usable = [part[len(part) // 2].item() for part in np.array_split(usable, max_folds)]
    ends = {float(course.times[-1]) for course in experiment.courses.values() if extrapolate}
    usable += [t for t in sorted(ends - set(usable)) if targets(experiment, t, True)]
    if refused or not usable:
        raise ValueError(
            f"Cannot leave out {some(refused) or 'any time'}: that needs an observed time with a time point on each "
            f"side, or the last with two before it, each with at least {MIN_CELLS} cells. {axis.describe()}"
        )
    return usable


def _jobs(times: list[float], seeds: Sequence[int], settings: dict, shard: tuple[int, int] | None) -> list[Job]:
    jobs = [Job(time, seed, name, settings[name]) for time, seed, name in product(times, seeds, settings)]
    if shard is None:
        return jobs
    if not 0 <= shard[0] < shard[1]:
        raise ValueError(f"`shard` is (i, n) with 0 ≤ i < n, not {shard}.")
    jobs.sort(key=lambda job: job.settings is None)  # deal out the costly jobs evenly
    return sorted(jobs[shard[0] :: shard[1]], key=lambda job: job[:2])
