"""What a run found."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from flatscvi import tl
from flatscvi.evaluation import TooFewClones
from flatscvi.report._models import TrainedFlow


@dataclass(frozen=True)
class Question:
    """Which fates were asked for: arguments of :func:`flatscvi.tl.fate_probabilities`."""

    cluster_key: str
    fates: dict | None = None
    end_time: float | None = None
    diffusion: float | None = None


@dataclass
class Findings:
    """Both models, and the answers that the command writes and the report shows."""

    flow: TrainedFlow
    vae: Any  # a FlatDecoder, another model with a decoder, or None
    velocity: np.ndarray
    growth_rate: np.ndarray | None = None
    question: Question | None = None
    reference: Any = None
    holdout: pd.DataFrame | None = None
    genes: Any = None  # whose trends were asked for
    flows: dict | None = None  # between clusters, in the reference arm
    fates: pd.DataFrame | None = None  # of every cell: NaN after the end time
    fates_sd: pd.DataFrame | None = None
    drivers: pd.DataFrame | None = None
    timing: pd.DataFrame | None = None
    knock_outs: pd.DataFrame | None = None
    comparison: pd.DataFrame | None = None
    fate_scores: tl.HoldoutSummary | None = None

    @property
    def asked(self) -> dict[str, Any]:
        """The arguments that ask for these fates, in the reference arm."""
        return vars(self.question) | {"condition": self.reference}

    @property
    def significant(self) -> pd.DataFrame:
        """The drivers that speak for a fate, best first."""
        if self.drivers is None:
            return pd.DataFrame(columns=["fate", "gene"])
        return self.drivers.query("qvalue < 0.05 and correlation > 0")

    @classmethod
    def collect(
        cls,
        flow: TrainedFlow,
        vae: Any,
        *,
        question: Question | None,
        driver_options: dict[str | None, dict],
        knock_out: Any,
        n_resamples: int | None,
        reference: Any,
        holdout: pd.DataFrame | None,
    ) -> Self:
        """Ask the trained models. Arms are compared with ``reference``."""
        cells, arms = flow.experiment.cells, flow.experiment.conditions
        found = cls(flow, vae, flow.get_velocity(), question=question, reference=reference, holdout=holdout)
        if flow.dynamics.grows:
            found.growth_rate = flow.get_growth_rate()
        if len(getattr(vae, "modalities", ())) > 1:
            found.timing = tl.feature_timing(flow, vae, condition=reference)
        if question is None:
            return found
        rows = flow.experiment.rows_until(question.end_time)
        found.flows = tl.cluster_flows(flow, question.cluster_key, reference, question.diffusion)

        def for_all(table: pd.DataFrame) -> pd.DataFrame:
            return table.set_axis(rows).reindex(range(len(cells.time))).set_axis(cells.index)

        fates = tl.fate_probabilities(flow, **vars(question), n_resamples=n_resamples)
        found.fates, found.fates_sd = (for_all(fates), None) if n_resamples is None else map(for_all, fates[:2])
        if driver_options:  # there are none without counts
            found.genes = next(iter(driver_options.values()))["gene_list"]
            tables = {
                name: tl.driver_genes(flow, vae, modality=name, **vars(question) | own)
                for name, own in driver_options.items()
            }
            found.drivers = tables[None] if None in tables else pd.concat(tables, names=["modality"]).reset_index(0)
        if flow.experiment.keys.clone_key is not None:
            with suppress(TooFewClones):
                found.fate_scores = tl.score_fates(
                    flow, question.cluster_key, fates=question.fates, end_time=question.end_time
                )
        if knock_out:
            found.knock_outs = tl.screen(flow, vae, knock_out=knock_out, **vars(question))
        own, times = cells.condition[rows] == reference, cells.time[rows]
        if len(arms) > 1 and np.isin(times[~own & (times > times.min())], times[own]).any():
            found.comparison = tl.compare_fates(flow, reference=reference, **vars(question))
        return found
