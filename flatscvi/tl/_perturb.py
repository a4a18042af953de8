"""In-silico knock-out and over-expression."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from flatscvi._checks import as_list, some, whole
from flatscvi._counts import normalised, row_sums
from flatscvi._progress import if_slow
from flatscvi.experiment import Course, Decoder
from flatscvi.expression import Features, read_features
from flatscvi.lineage import Flow, Lineage, shares
from flatscvi.tl._models import cells_until, joined, selected
from flatscvi.tl._outcomes import Fates, without_unused

HIGH_PERCENTILE = 99
LEVEL_CELLS = 20_000  # from which that is taken
SCREENED_CELLS = 1000


class _Bench:
    """Some cells, whose counts can be changed and whose fates can then be read again."""

    def __init__(
        self, flow: Flow, vae: Decoder, found: Fates, indices: Any, condition: Any, modality: str | None, **chain: Any
    ) -> None:
        self.flow, self.join, self.found = flow, joined(flow, vae, modality), found
        self._condition, experiment = condition, flow.experiment
        times, rows = experiment.cells.time, cells_until(flow, found.end_time, condition)
        end = times[rows].max()
        self.rows = rows[times[rows] < end] if indices is None else selected(flow, indices)
        if (times[self.rows] > end).any():
            raise ValueError(f"Some of these cells are later than the end time, {end:g}, so they have no fate.")
        places = set(zip(experiment.cells.condition[self.rows], times[self.rows], strict=True))
        own = (course.condition for place in places for course in experiment.courses_of(*place))
        self._arms, self._chain = set(own) if condition is None else [condition], chain

    @cached_property
    def _outcomes(self) -> dict[Any, tuple[Lineage, Any]]:
        """Each arm's chain and its outcomes. They are slow, and so wait until the genes' names have been read."""
        lineages = [self.flow.get_lineage(arm, **self._chain) for arm in self._arms]
        return {lineage.course.condition: (lineage, self.found.outcomes(lineage)) for lineage in lineages}

    def read(self, genes: Any) -> Features:
        """Read genes or sets, which the encoder must see."""
        held, own = getattr(self.join.data, "var_names", []), self.join.genes
        if not isinstance(genes, Mapping) and (unseen := [g for g in as_list(genes) if g in held and g not in own]):
            raise ValueError(
                f"The VAE was not trained on {some(unseen)}, so changing their counts moves no cell. Choose its genes "
                "with `pp.select_genes(adata, keep=[...])`, and train again."
            )
        return read_features(genes, own)

    @cached_property
    def _levels(self) -> sparse.csc_matrix:
        spread = np.arange(0, n := len(self.join.cells.z), 1 + n // LEVEL_CELLS)
        return sparse.vstack([normalised(block, 1) for _, block in self.join.counts(spread)]).tocsc()

    def changed(self, counts: sparse.csr_matrix, off: Any = (), on: Any = ()) -> np.ndarray:
        """Return the counts with some genes off and some on."""
        changed = counts.toarray()
        changed[:, list(off)] = 0
        if len(on):
            high = np.percentile(self._levels[:, on].toarray(), HIGH_PERCENTILE, axis=0)
            changed[:, on] = np.maximum(changed[:, on], np.round(np.outer(row_sums(counts), high)).clip(1))
            changed[row_sums(counts) == 0] = 0  # these cells lack the modality
        return changed

    def chances(self, counts: Any, rows: np.ndarray) -> np.ndarray:
        """Return the fates that the cells ``rows`` would have with these counts."""
        z, outcomes = self.join.encode(counts, rows), self._outcomes  # solved here, and not by each thread below

        def read(places: np.ndarray, course: Course, time: float) -> np.ndarray:
            (lineage, totals), k = outcomes[course.condition], course.knot(time)
            return shares(lineage.near(z[places], rows[places], k) @ totals[k])

        return self.flow.experiment.evaluate_cells(read, rows, z=np.arange(len(rows)), condition=self._condition)


def perturb(
    flow: Flow,
    vae: Decoder,
    cluster_key: str | None = None,
    knock_out: Any = None,
    overexpress: Any = None,
    indices: Any = None,
    condition: Any = None,
    diffusion: float | None = None,
    seed: int | None = 0,
    *,
    end_time: Any = None,
    fates: Any = None,
    modality: str | None = None,
) -> pd.DataFrame:
    """Change genes' counts, encode the cells again, and return the shift in their fate probabilities.

    This generates hypotheses. The models know which cells resemble which, not what a gene does: a marker of a fate
    shifts it as a cause would, and the gene's targets do not respond. :func:`screen` says whether a shift is
    more than any such gene would give.

    Parameters
    ----------
    flow, vae, cluster_key
        The trained models, and the ``obs`` column of clusters.
    knock_out
        Genes, or a mapping of sets of them, whose counts all become 0.
    overexpress
        Genes raised to their 99th percentile over cells, at each cell's own depth, and to at least one count.
    indices
        Cells to change. By default all of the arm's before the end time.
    condition, diffusion, seed, end_time, fates
        As for :func:`fate_probabilities`.
    modality
        For a model of several: the one whose features are meant, by default the first.

    Returns
    -------
    Cells × fates: the probability after the change less that before. Average it over the cells of interest.
    """
    found = Fates.read(flow, cluster_key, fates, end_time)
    bench = _Bench(flow, vae, found, indices, condition, modality, diffusion=diffusion, seed=seed)
    off, on = (np.empty(0, int) if genes is None else bench.read(genes).genes for genes in (knock_out, overexpress))
    if not len(off) + len(on) or np.isin(off, on).any():
        raise ValueError("Name at least one gene, in either `knock_out` or `overexpress` but not both.")
    parts = ((bench.rows[part], block) for part, block in bench.join.counts(bench.rows))
    shifts = np.vstack([bench.chances(bench.changed(x, off, on), rows) - bench.chances(x, rows) for rows, x in parts])
    return without_unused(pd.DataFrame(shifts, flow.experiment.cells.index[bench.rows], found.columns))


def screen(
    flow: Flow,
    vae: Decoder,
    cluster_key: str | None = None,
    knock_out: Any = None,
    overexpress: Any = None,
    *,
    n_controls: int = 50,
    indices: Any = None,
    condition: Any = None,
    diffusion: float | None = None,
    end_time: Any = None,
    fates: Any = None,
    seed: int | None = 0,
    modality: str | None = None,
) -> pd.DataFrame:
    """Perturb genes one at a time, and compare each shift in fate with those from random genes of like expression.

    Any change of counts moves a cell a little. A shift that stands out says that the gene marks the fate in a way that
    its neighbours in abundance don't. As with :func:`perturb`, it does not show that the gene causes it.

    Parameters
    ----------
    flow, vae, cluster_key
        The trained models, and the ``obs`` column of clusters.
    knock_out, overexpress
        Genes, each of which is changed alone, as in :func:`perturb`. Or a mapping from names to sets of genes, each of
        which is changed together.
    n_controls
        Random genes, or sets, to compare each with. They are drawn from those nearest in mean count, and their shifts
        are scaled by how much more, or less, the gene's own change moves the log counts.
    indices
        Cells to change, of which at most 1,000 are used. By default all of the arm's before the end time.
    condition, diffusion, end_time, fates, seed
        As for :func:`fate_probabilities`.
    modality
        For a model of several: the one whose features are meant, by default the first.

    Returns
    -------
    A row per ``gene``, ``change`` and ``fate``, with the cells' mean ``shift`` in that fate's probability; the
    ``control_mean`` and ``control_sd`` of the controls' shifts; ``z``, the difference over that SD; and ``pvalue``, the
    share of controls that are as far from their mean, which is at least 1 / (1 + ``n_controls``).

    Examples
    --------
    >>> table = tl.screen(flow, vae, "cell_type", knock_out={"pair": ["gene_0", "gene_1"]}, n_controls=10)
    """
    found, rng = Fates.read(flow, cluster_key, fates, end_time), np.random.default_rng(seed)
    bench = _Bench(flow, vae, found, indices, condition, modality, diffusion=diffusion, seed=seed)
    asked = {
        name: bench.read(g) for name, g in {"knock_out": knock_out, "overexpress": overexpress}.items() if g is not None
    }
    if not asked:
        raise ValueError("Name at least one gene, in `knock_out` or `overexpress`.")
    rows = np.sort(rng.permutation(bench.rows)[:SCREENED_CELLS])
    counts = sparse.vstack([block for _, block in bench.join.counts(rows)], format="csr")
    level, before = np.log(normalised(counts, 1).mean(axis=0).A1 + 1e-9), bench.chances(counts, rows).mean(axis=0)

    def effect(genes: np.ndarray, change: str) -> tuple[np.ndarray, float]:
        changed = bench.changed(counts, **{"off" if change == "knock_out" else "on": genes})
        size = np.linalg.norm(np.log1p(changed[:, genes]) - np.log1p(counts[:, genes].toarray()), axis=1).mean()
        return bench.chances(changed, rows).mean(axis=0) - before, float(size)

    tables = {}
    for change, (names, members) in asked.items():
        for name, genes in zip(
            if_slow(names, "Screening"), np.split(members.indices, members.indptr[1:-1]), strict=True
        ):
            sets = [genes, *_controls(genes, level, whole("n_controls", n_controls, 2), rng)]
            shifts, sizes = map(np.array, zip(*(effect(own, change) for own in sets), strict=True))
            shift, controls = shifts[0], shifts[1:] * (sizes[0] / np.maximum(sizes[1:, None], 1e-9))
            mean, sd = np.mean(controls, axis=0), np.std(controls, axis=0, ddof=1)
            as_far = (np.abs(controls - mean) >= np.abs(shift - mean)).sum(axis=0)
            columns = {"shift": shift, "control_mean": mean, "control_sd": sd, "z": (shift - mean) / (sd + 1e-12)}
            table = pd.DataFrame(columns | {"pvalue": (1 + as_far) / len(sets)}, found.columns)
            tables[name, change] = table if before[-1] else table[:-1]
    return pd.concat(tables, names=["gene", "change", "fate"]).reset_index()


def _controls(genes: np.ndarray, level: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """Return ``n`` sets, which hold for each of ``genes`` one of the other genes that are nearest in ``level``."""
    if not len(others := np.setdiff1d(range(len(level)), genes)):
        raise ValueError("No gene is left to compare with.")
    near = others[np.argsort(np.abs(level[genes, None] - level[others]), axis=1)[:, :n]]
    return np.column_stack([np.resize(rng.permutation(pool), n) for pool in near])
