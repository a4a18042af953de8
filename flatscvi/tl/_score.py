"""Fates, tested against lineage barcodes."""

from typing import Any

import numpy as np

from flatscvi._checks import obs_column, whole
from flatscvi.evaluation import HoldoutSummary, score_clones
from flatscvi.experiment import locate, read_clones
from flatscvi.lineage import Flow
from flatscvi.tl._outcomes import Fates


def score_fates(
    flow: Flow,
    cluster_key: str | None = None,
    clone_key: str | None = None,
    *,
    fates: Any = None,
    end_time: Any = None,
    condition: Any = None,
    n_folds: int = 5,
    seed: int | None = 0,
    progress: bool = True,
) -> HoldoutSummary:
    """Hide whole clones, and compare their early cells' fates with what their later cells became.

    The coupling, growth and diffusion are fitted again from the other clones. The networks play no part in fates, so
    nothing is trained. A clone counts once, however large. Sisters can choose differently, so no method scores 0.

    Parameters
    ----------
    flow
        The trained flow.
    cluster_key, fates, end_time, condition
        As for :func:`fate_probabilities`. Each arm's cells are scored under that arm.
    clone_key
        ``obs`` column of lineage barcodes. By default the flow's own.
    n_folds
        The clones are hidden in this many turns.
    seed
        Seed of their assignment to those turns.
    progress
        Show a progress bar.

    Returns
    -------
    A ``verdict``, and a ``table`` with a row per ``time`` and ``method``, best first; the time ``"all"`` pools the
    others. ``brier`` is the squared error of a cell's fates, summed over them, and lower is better. ``se`` is its
    standard error over the ``n_clones``, and ``correlation`` is that of predicted with observed fates. The methods are

    - ``"flow"``, given the other clones, and ``"without_barcodes"``;
    - ``"nearest_clones"``: what the clones of the 30 nearest barcoded cells of that time became;
    - ``"nearest_final"``: the fates of the 30 nearest cells that have one;
    - ``"composition"``: the overall shares of the fates.

    One beats another if it is lower by 5%, and by twice the standard error of their difference.
    """
    experiment, found = flow.experiment, Fates.read(flow, cluster_key, fates, end_time)
    cells, courses = experiment.cells, experiment.reaching(found.end_time, condition)
    clones = cells.clone
    if clone_key is not None:
        adata, rows = locate(experiment, flow.adata)
        clones = read_clones(obs_column(adata, clone_key).iloc[rows], cells.time, cells.group)
    elif experiment.keys.clone_key is None:
        raise ValueError("This needs lineage barcodes. Give `clone_key` here, or to `LatentFlowModel.setup_anndata`.")

    def predict(known: np.ndarray) -> list[np.ndarray]:
        lineages = flow.get_lineages_given(known, [course.condition for course in courses])
        return [found.probabilities([lineage])[:, :-1] for lineage in lineages]

    in_time = cells.time <= (np.inf if found.end_time is None else found.end_time)
    fate = (found.codes[:, None] == np.arange(len(found.columns) - 1)) & in_time[:, None]
    options: dict[str, Any] = {"n_folds": whole("n_folds", n_folds, 2), "seed": seed, "progress": progress}
    return score_clones(experiment, courses, clones, fate, predict, **options)
