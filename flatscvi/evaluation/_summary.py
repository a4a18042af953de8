"""What held-out scores amount to."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from flatscvi.evaluation._folds import LAST
from flatscvi.evaluation._runner import NOISE_FLOOR
from flatscvi.evaluation._scorer import LEVEL

MARGIN = 0.05  # a smaller relative difference is called level, however steady it is over seeds
_REFERENCES = ("mixture", "even_mixture", "previous", "pca_ot", NOISE_FLOOR)
_BANDS = {"interval_coverage": "coverage", "interval_width": "width"}


@dataclass(frozen=True)
class HoldoutSummary:
    """Scores on what the models never saw, and what they mean.

    Attributes
    ----------
    table
        That of :func:`score_fates` or, for time points, a row per group and method, best first: the ``mean`` energy
        distance in gene space over left-out times and seeds, its ``sd`` over seeds, and
        ``vs_mixture``, its ratio to the mixture's. A model also has the mean ``coverage`` and ``width`` of its 90%
        intervals. A left-out last time point is a group of its own.
    verdict
        A few plain sentences.
    """

    table: pd.DataFrame
    verdict: str

    def __str__(self) -> str:
        return f"{self.table.round(3).to_string()}\n\n{self.verdict}"


def summarize_holdout(results: pd.DataFrame) -> HoldoutSummary:
    """Summarise the frame of :func:`~flatscvi.tl.holdout`, or several concatenated, and give a verdict.

    Only folds that every method finished are used. One method beats another if its mean is lower by 5% and by twice
    the standard error of the difference over seeds.

    Parameters
    ----------
    results
        The scores.

    Returns
    -------
    The table and the verdict. Printing it shows both.
    """
    energy = results[(results["space"] == "genes") & (results["metric"] == "energy")]
    tables, sentences = {}, []
    for group, rows in energy.groupby("group", sort=False):
        folds = rows.pivot_table("value", ["seed", "time"], "method").dropna()
        if folds.empty:
            continue
        by_seed = folds.groupby("seed").mean()  # sums over folds, not ratios: a fold's score can be near zero
        table = pd.DataFrame({"mean": by_seed.mean(), "sd": by_seed.std()}).sort_values("mean")
        mixture = table["mean"].get("mixture", np.nan)
        tables[group] = table.assign(vs_mixture=table["mean"] / mixture if mixture > 0 else np.nan)
        bands = results[results["group"] == group].pivot_table("value", "method", "metric")
        tables[group] = tables[group].join(bands.reindex(columns=list(_BANDS)).rename(columns=_BANDS))
        floor = float(folds[NOISE_FLOOR].abs().mean()) if NOISE_FLOOR in folds else 0.0
        verdict = _verdict(by_seed, floor, tables[group]["coverage"], is_last=str(group).endswith(LAST))
        sentences.append(("" if group == "all" else f"{group}: ") + verdict)
    if not tables:
        raise ValueError("No fold was finished by every method, so there is nothing to summarise.")
    if energy["seed"].nunique() == 1:
        sentences.append("This rests on one seed: repeat with `seeds=3` before trusting small differences.")
    return HoldoutSummary(pd.concat(tables, names=["group", "method"]), "\n".join(sentences))


def beats(scores: pd.DataFrame, a: str, b: str, least: float = 0.0) -> bool:
    """Return whether column ``a`` is lower than ``b`` by the margin, by twice the standard error, and by ``least``."""
    gain = scores[b] - scores[a]
    return bool(gain.mean() > max(MARGIN * abs(scores[b].mean()), 2 * np.nan_to_num(gain.sem()), least))


def _verdict(by_seed: pd.DataFrame, floor: float, coverage: pd.Series, is_last: bool) -> str:
    means = by_seed.mean().drop(NOISE_FLOOR, errors="ignore")
    models = means.drop(list(_REFERENCES), errors="ignore")
    if models.empty:
        return "No model was run."
    main, said = "flat" if "flat" in models else models.idxmin(), []
    base, words = ("mixture", "the mixture of the neighbouring time points")
    if is_last:
        base, words = "previous", "assuming that nothing changes"
    if base not in means:
        said.append(f"Add the method {base!r} to learn whether the model predicts anything.")
    elif beats(by_seed, main, base) and means[base] > floor:
        said.append(f"{main!r} beats {words}, at {max(means[main], 0) / means[base]:.2f} of its energy distance.")
    else:
        said.append(f"{main!r} is no better than {words}.")
        if means[base] <= floor:
            which = "That" if is_last else "The mixture"
            said.append(f"{which} is within sampling noise of the real cells, so this data can't rank methods.")
    if np.isfinite(coverage[main]):
        said.append(f"Its {LEVEL:.0%} intervals held {coverage[main]:.0%} of the genes' left-out means.")
    if {"flat", "nbvae"} <= set(means.index):
        helped = beats(by_seed, "flat", "nbvae")
        said.append(f"Against the plain NB-VAE, flattening {'helped' if helped else 'did not help'} here.")
    if beats(by_seed, best := means.idxmin(), main):
        said.append(f"The best method was {best!r}.")
    return " ".join(said)
