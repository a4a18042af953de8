"""What a treatment changed. Cells of one sample are not independent, so intervals are over samples."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from flatscvi._checks import as_level, one_of
from flatscvi.experiment import Decoder
from flatscvi.lineage import Flow, Lineage, shares
from flatscvi.tl._models import observed_of, time_label, timed
from flatscvi.tl._outcomes import Fates

MIN_SAMPLES = 3


def difference_of_means(treated: pd.DataFrame, reference: pd.DataFrame, level: float = 0.95) -> pd.DataFrame:
    """Compare two frames of samples × features: by a paired t interval if they have the same samples, else Welch's."""
    n, m = len(treated), len(reference)
    low, high, note = np.nan, np.nan, ""
    if min(n, m) < MIN_SAMPLES:
        note = f"too few samples for an interval: {n} and {m}, and each arm needs {MIN_SAMPLES}"
    else:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of features that never vary
            if set(treated.index) == set(reference.index):
                test, note = stats.ttest_rel(treated, reference.loc[treated.index]), "paired by sample"
            else:
                test = stats.ttest_ind(treated, reference, equal_var=False)
            low, high = test.confidence_interval(level)
    difference = treated.mean() - reference.mean()
    columns = {"mean": treated.mean(), "reference_mean": reference.mean(), "difference": difference}
    interval = {"low": low, "high": high}
    return pd.DataFrame(columns | interval | {"n_samples": n, "n_reference_samples": m, "note": note})


def _compare(
    flow: Flow,
    reference: Any,
    summarise: Callable[[np.ndarray, int], Any],
    *,
    features: pd.Index,
    level: float,
    end_time: float | None,
) -> pd.DataFrame:
    """Compare ``summarise(a sample's cells, the reference's time point)`` between each arm and the reference."""
    cells, courses = flow.experiment.cells, flow.experiment.courses
    level = as_level(level)

    def per_sample(rows: np.ndarray, k: int) -> pd.DataFrame:
        samples = {name: summarise(rows[cells.sample[rows] == name], k) for name in dict.fromkeys(cells.sample[rows])}
        found = {str(name): values for name, values in samples.items() if values is not None}
        return pd.DataFrame(list(found.values()), list(found), features, dtype=float)

    tables: dict[tuple, pd.DataFrame] = {}
    base = courses[reference]
    for k, time in enumerate(base.times[: base.end(end_time) + 1]):
        others = {arm: c.populations[c.knot(time)] for arm, c in courses.items() if time in c.times}
        others = {arm: rows for arm, rows in others.items() if not np.array_equal(rows, base.populations[k])}
        control = per_sample(base.populations[k], k) if others else None
        tables |= {
            (arm, time): difference_of_means(per_sample(rows, k), control, level) for arm, rows in others.items()
        }
    if not tables:
        raise ValueError(f"No other arm was sampled at any of the times of {reference!r}, so none can be compared.")
    table = pd.concat(tables, names=["condition", "time"]).reset_index().assign(reference=reference)
    return timed(table, time_label(flow))


def _check_arms(flow: Flow, reference: Any) -> None:
    if len(flow.experiment.conditions) < 2:
        raise ValueError("Comparing arms needs at least two. Give `condition_key` to `LatentFlowModel.setup_anndata`.")
    one_of("reference", reference, flow.experiment.conditions)


def _under_reference(flow: Flow, fates: Fates, lineage: Lineage) -> Callable[[np.ndarray, int], np.ndarray]:
    """Return a function that gives any arm's cells, at one of the reference's time points, their fates under it."""
    outcomes, z = fates.outcomes(lineage), flow.experiment.cells.z

    def chances(rows: np.ndarray, k: int) -> np.ndarray:
        own = fates.codes[rows]
        found = shares(lineage.near(z[rows], rows, k) @ outcomes[k])
        return np.where((own >= 0)[:, None] & (k == max(outcomes)), own[:, None] == np.arange(found.shape[1]), found)

    return chances


def compare_fates(
    flow: Flow,
    cluster_key: str | None,
    reference: Any,
    level: float = 0.95,
    diffusion: float | None = None,
    seed: int | None = 0,
    *,
    end_time: Any = None,
    fates: Any = None,
) -> pd.DataFrame:
    """Compare each arm's fates with those of the ``reference`` arm, at every time that both were sampled.

    At the end time a sample's summary is its composition. Before, it is its cells' mean fate under
    the reference arm's flow, which shows when the arms' states begin to lean differently. Each arm's own fates would
    only repeat its final composition in every sample, and give intervals that are far too narrow.

    Parameters
    ----------
    flow, cluster_key
        The trained flow, and the ``obs`` column of clusters.
    reference
        The arm that the others are compared with.
    level
        Confidence level of the intervals.
    diffusion, seed, end_time, fates
        As for :func:`fate_probabilities`.

    Returns
    -------
    A row per ``condition``, ``time`` and ``fate``, which names its ``reference``: the ``mean`` and ``reference_mean``
    over samples (``sample_key``), their ``difference``, and its interval from ``low`` to ``high``. The interval is
    paired if both arms have the same samples. With under 3 samples in an arm it is NaN, and ``note`` says so.
    """
    _check_arms(flow, reference)
    found = Fates.read(flow, cluster_key, fates, end_time, reference)
    chances = _under_reference(flow, found, flow.get_lineage(reference, diffusion=diffusion, seed=seed))
    table = _compare(
        flow,
        reference,
        lambda rows, k: chances(rows, k).mean(axis=0),
        features=found.columns.rename("fate"),
        level=level,
        end_time=found.end_time,
    )
    is_lost = table["fate"] == found.columns[-1]
    is_needed = table.loc[is_lost, ["mean", "reference_mean"]].any(axis=None)
    return table if is_needed else table[~is_lost].reset_index(drop=True)


def compare_trends(
    flow: Flow,
    vae: Decoder | None,
    reference: Any,
    gene_list: Any = None,
    cluster_key: str | None = None,
    fate: Any = None,
    level: float = 0.95,
    diffusion: float | None = None,
    seed: int | None = 0,
    *,
    end_time: Any = None,
    fates: Any = None,
    modality: str | None = None,
) -> pd.DataFrame:
    """Compare each arm's expression with that of the ``reference`` arm, at every time that both were sampled.

    A sample's summary is its mean observed count at the reference library size. With ``cluster_key`` and ``fate``,
    cells are weighted by that fate's probability under the reference arm's flow.

    Parameters
    ----------
    flow, vae, gene_list, cluster_key, fate, end_time, fates, modality
        As for :func:`observed_trends`.
    reference, level, diffusion, seed
        As for :func:`compare_fates`.

    Returns
    -------
    A frame like that of :func:`compare_fates`, with a row per ``gene``. Intervals are not corrected for the number of
    genes.
    """
    _check_arms(flow, reference)
    panel = observed_of(flow, vae, gene_list, modality)
    end_time = None if end_time is None else flow.experiment.axis.resolve(end_time)
    if is_lineage := not (cluster_key is None and fate is None and fates is None):
        found, column = Fates.read_one(flow, cluster_key, fate, fates, end_time, reference)
        chances = _under_reference(flow, found, flow.get_lineage(reference, diffusion=diffusion, seed=seed))

    def summarise(rows: np.ndarray, k: int) -> np.ndarray | None:
        weights = chances(rows, k)[:, column] if is_lineage else np.ones(len(rows))
        means = panel.moments(rows, weights)[0][panel.asked] if weights.any() else np.nan
        return None if np.isnan(means).all() else np.asarray(means)

    features = panel.names.rename("gene")
    return _compare(flow, reference, summarise, features=features, level=level, end_time=end_time)
