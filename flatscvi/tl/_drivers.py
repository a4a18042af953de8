"""Genes that foretell a fate."""

from collections.abc import Iterator, Mapping
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, stats

from flatscvi import _keys
from flatscvi._checks import as_list, fits_in_memory
from flatscvi._counts import normalised
from flatscvi._progress import if_slow
from flatscvi.experiment import Counts, Decoder, all_counts
from flatscvi.expression import read_features
from flatscvi.lineage import Flow
from flatscvi.tl._association import Sums, disagreement
from flatscvi.tl._chances import Chances
from flatscvi.tl._models import check_order, joined, selected
from flatscvi.tl._outcomes import Fates, beside

PARTED = 0.01  # the p-value at which lineages have parted, over all the time points


def driver_genes(
    flow: Flow,
    vae: Any = None,
    cluster_key: str | None = None,
    fates: Any = None,
    time_window: tuple[Any, Any] | None = None,
    condition: Any = None,
    diffusion: float | None = None,
    seed: int | None = 0,
    *,
    versus: Any = None,
    cells: Any = None,
    uncommitted: bool = False,
    gene_list: Any = None,
    end_time: Any = None,
    layer: str | None = None,
    modality: str | None = None,
) -> pd.DataFrame:
    """Rank every gene of the flow's data by how well its observed expression foretells each fate, and test it.

    The score is the correlation of log-normalised counts with the fate's probability, among cells of the same time,
    arm, group and sample. So a gene that only rises with time scores nothing. It shows association, not cause.

    The test allows for fates' being computed from these same genes: its null shuffles the final labels through the
    chain, as well as the gene among the cells. With a ``sample_key``, replicates that disagree count against a gene.

    Parameters
    ----------
    flow
        The trained flow.
    vae
        Not needed, unless only its data has the counts. Any scVI model will do.
    cluster_key, fates, end_time
        The fates to rank genes for, as for :func:`fate_probabilities`.
    time_window
        The first and last time of the cells to use. By default all; an early window finds genes that act early.
    condition, diffusion, seed
        As for :func:`fate_probabilities`.
    versus
        Contrast two fates, among the cells that could take either: a pair of names, or with one fate in ``fates``, the
        other's clusters or cells. What the two share, such as being epithelial, then scores nothing.
    cells
        Use only these cells: names, positions or a mask.
    uncommitted
        Use only cells whose likeliest fate has a chance under 0.99. That finds genes that lead a decision, and not
        those that mark cells which have made it.
    gene_list
        Test only these genes, such as transcription factors; those that the data lacks are left out, with a message. Or
        a mapping from names to sets of genes, each scored as one by the sum of its log counts.
    layer
        The layer with the counts, if they are not in the VAE's, in ``X`` or in ``layers["counts"]``.
    modality
        For a MuData: the one whose features are ranked, among the cells that have it. By default the first.

    Returns
    -------
    A row per ``fate`` and ``gene``, best first, with

    - ``correlation``, and its ``rank`` from 1. A negative one marks a gene that speaks against the fate.
    - ``pvalue``, two-sided, and ``qvalue``, the false discovery rate over the whole table.
    - ``parts_at``: the first time point whose cells, of those used, show the association on their own, or NaN.
    - ``n_cells``, which define the fate, and ``n_expressing``, the cells used that have the gene.

    Examples
    --------
    >>> drivers = tl.driver_genes(flow, vae, "cell_type").query("qvalue < 0.05 and correlation > 0")
    >>> leaders = tl.driver_genes(flow, None, "cell_type", versus=("A", "B"), uncommitted=True)
    """
    check_order(flow)
    if isinstance(vae, Decoder):
        joined(flow, vae)
    counts = all_counts(experiment := flow.experiment, flow.adata, vae, layer, modality)
    found, n_shown = _read_fates(flow, cluster_key, fates, versus, end_time)
    features, is_sets = read_features(gene_list, counts.genes, lenient=True), isinstance(gene_list, Mapping)
    fits_in_memory((len(found.asked), len(counts.genes)), 400, "Ask for fewer `fates`.")

    rows = experiment.rows_until(found.end_time, condition)
    low, high = (-np.inf, np.inf) if time_window is None else sorted(map(experiment.axis.resolve, time_window))
    rows = rows[(experiment.cells.time[rows] >= low) & (experiment.cells.time[rows] <= high)]
    if not len(rows):
        raise ValueError(f"No cells were observed from time {low:g} to {high:g}. {experiment.axis.describe()}")
    courses = experiment.reaching(found.end_time, condition)
    lineages = [flow.get_lineage(course.condition, diffusion=diffusion, seed=seed) for course in courses]
    chances = Chances.of(found, lineages, is_pair=versus is not None)
    rows = counts.among(rows)
    rows = rows[chances.in_play(uncommitted)[rows]]
    if not len(rows := rows if cells is None else np.intersect1d(rows, selected(flow, cells))):
        raise ValueError("No cell is left: widen `time_window` or `cells`, or do without `uncommitted` or `versus`.")

    sets = features.members if is_sets else features.members[:, :0]
    trained = counts.genes if vae is None else pd.Index(vae.get_var_names())
    seen = counts.genes.isin(trained.str.removeprefix(f"{counts.adata.uns.get(_keys.MODALITY)}:"))
    seen |= not seen.any()
    results = _test(flow, counts, sets, rows, chances, seen=np.pad(seen, (0, sets.shape[1])))
    asked = len(counts.genes) + np.arange(sets.shape[1]) if is_sets else features.members.indices
    tables = []
    for k, fate in enumerate(found.asked[:n_shown]):
        columns = {name: values[k, asked] for name, values in results.items()}
        table = pd.DataFrame({"fate": [fate] * len(asked), "gene": features.names} | columns)
        table = table.sort_values("correlation", ascending=False, kind="stable")
        tables.append(table.assign(rank=np.arange(1, len(asked) + 1), n_cells=chances.sizes[k]))
    table = pd.concat(tables, ignore_index=True)
    table["qvalue"] = stats.false_discovery_control(table["pvalue"])
    return table[["fate", "gene", "correlation", "rank", "pvalue", "qvalue", "parts_at", "n_cells", "n_expressing"]]


def _read_fates(flow: Flow, cluster_key: str | None, fates: Any, versus: Any, end_time: Any) -> tuple[Fates, int]:
    """Return the fates, the first two of which are any contrast's, and how many of them get rows."""
    if versus is None:
        found = Fates.read(flow, cluster_key, fates, end_time)
        return found, len(found.asked)
    named = dict(fates) if isinstance(fates, Mapping) else {name: [name] for name in as_list(fates)}
    if len(named) == 1:
        return Fates.read(flow, cluster_key, named | {beside(named, "versus"): versus}, end_time), 1
    if len(pair := as_list(versus)) != 2 or pair[0] == pair[1]:
        raise ValueError("`versus` must be two fates, or else `fates` one fate to contrast it with.")
    first = {name: named.pop(name, [name]) for name in pair}
    return Fates.read(flow, cluster_key, first | named, end_time), 2


def _test(
    flow: Flow, counts: Counts, sets: sparse.csc_array, rows: np.ndarray, chances: Chances, *, seen: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the table's columns, each fates × (genes, then sets)."""
    cells, size = flow.experiment.cells, counts.typical_total

    def logged(own: np.ndarray) -> Iterator[tuple[slice, sparse.csr_matrix]]:
        for part, block in counts.blocks(own):
            block = normalised(block, size)
            np.log1p(block.data, out=block.data)
            yield part, sparse.hstack([block, block @ sets], format="csr") if sets.shape[1] else block

    def sums(sample: pd.DataFrame) -> Sums:
        owns = (group.to_numpy() for _, group in sample.groupby("group")["row"])
        return reduce(add, (Sums.of(logged(r), chances.fates[r], chances.regions[r], chances.weight[r]) for r in owns))

    null = chances.region_sizes, chances.sizes / chances.region_sizes.sum()
    codes = {name: pd.factorize(getattr(cells, name)[rows])[0] for name in ("condition", "sample")}
    design = pd.DataFrame(codes | {"time": cells.time[rows], "group": flow.experiment.group_codes[rows], "row": rows})
    apart: dict[Any, np.ndarray] = {}  # each replicate's departure from the others
    total, parted, threshold = None, {}, PARTED / design["time"].nunique()
    for time, now in if_slow(design.groupby("time"), "Testing genes"):
        arms = []
        for _, arm in now.groupby("condition"):
            samples = {name: sums(own) for name, own in arm.groupby("sample")}
            for name, difference in zip(samples, disagreement(list(samples.values())), strict=True):
                apart[name] = apart.get(name, 0) + difference.astype(np.float32)
            arms.append(reduce(add, samples.values()))
        here = reduce(add, arms)
        parted[time] = np.sign(here.products).astype(np.int8) * (here.p_values(*null) < threshold)
        total = here if total is None else total + here

    assert total is not None
    between_samples = np.maximum(sum(np.square(difference) for difference in apart.values()) - total.variance, 0)
    agrees = np.array([sign * total.products > 0 for sign in parted.values()])
    return {
        "correlation": total.products / total.scale,
        "pvalue": total.p_values(*null, extra=between_samples + total.circularity(seen)),
        "parts_at": np.where(agrees.any(axis=0), np.array(list(parted))[agrees.argmax(axis=0)], np.nan),
        "n_expressing": np.broadcast_to(total.n_expressing.astype(int), total.products.shape),
    }
