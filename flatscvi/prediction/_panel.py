"""The genes that a question is about, whether the VAE has them or not."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from flatscvi._checks import as_list
from flatscvi._counts import row_sums
from flatscvi.experiment import Counts, Course, Experiment, Join, all_counts
from flatscvi.expression import Readout, read_features
from flatscvi.likelihoods import NegativeBinomial


def _named(gene_list: Any) -> list[str]:
    lists = gene_list.values() if isinstance(gene_list, Mapping) else [gene_list]
    return [gene for genes in lists for gene in as_list(genes) if isinstance(gene, str)]


class Observed:
    """The counts of some genes, or sets, of the flow's data.

    It works on *columns*: the genes whose total is a cell's size, any others that are asked for, and then the sets.
    Those that were asked for are :attr:`asked`, and have the :attr:`names`.
    """

    def __init__(self, counts: Counts, gene_list: Any) -> None:
        self._source, self.size = counts, counts.typical_total
        self._choose(gene_list, counts.genes, np.arange(len(counts.genes)))

    def _choose(self, gene_list: Any, genes: pd.Index, own: np.ndarray) -> None:
        features = read_features(gene_list, genes)
        self.names, self._n_own, self._further = features.names, len(own), np.setdiff1d(features.genes, own)
        members = features.members[np.concatenate([own, self._further])]
        self.has_sets = isinstance(gene_list, Mapping)
        self._sets = members
        self.asked = members.shape[0] + np.arange(len(self.names)) if self.has_sets else members.indices

    def _blocks(self, cells: np.ndarray) -> Iterator[tuple[slice, sparse.csr_matrix]]:
        return self._source.blocks(cells)

    def _with_sets(self, values: Any) -> Any:
        if not self.has_sets:
            return values
        return (sparse.hstack if sparse.issparse(values) else np.hstack)([values, values @ self._sets])

    def batch_factor(self, cells: np.ndarray, transform_batch: Any) -> np.ndarray | float:
        """Return what takes these cells' mean counts to the batch in which predictions are given."""
        return 1.0

    def moments(self, cells: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted mean of cells' columns, each cell scaled to :attr:`size`, and that mean's variance."""
        cells, weights, sums = cells[weights > 0], weights[weights > 0] / weights.sum(), []
        for part, block in self._blocks(cells):
            totals = row_sums(block[:, : self._n_own])
            weights[part] *= totals > 0  # a cell may lack this modality
            factor, squares = self.size / np.maximum(totals, 1), weights[part] ** 2
            block = sparse.csr_matrix(self._with_sets(block))
            first = [(weights[part] * factor) @ block, (squares * factor) @ block]
            sums.append([*first, (squares * factor**2) @ block.power(2), np.full(block.shape[1], squares @ factor)])
        total = weights.sum() or np.nan
        mean, cross, second, one_count = np.sum(sums, axis=0) / total ** np.array([[1], [2], [2], [2]])
        scatter = second - 2 * mean * cross + mean**2 * (weights @ weights) / total**2
        return mean, np.maximum(scatter, one_count * (mean + one_count))  # a few cells may agree by chance


class Panel(Observed):
    """Genes that are decoded too: the VAE's own, and others by its read-out or by one that is fitted when it is needed.

    ``gene_list=None`` stands for all that the VAE can decode or, with ``everything``, all of the flow's data.
    """

    def __init__(self, join: Join, gene_list: Any, everything: bool = False) -> None:
        self.join, self.vae, self.size = join, join.vae, join.vae.reference_library_size
        self._saved = saved = join.vae.readout
        genes = join.genes if saved is None else pd.Index(saved.genes)
        is_beyond = (everything and gene_list is None) or not set(_named(gene_list)) <= set(genes)
        held = genes if join.data is None else join.data.var_names
        if is_beyond and not held.isin(genes).all() and join.genes.isin(held).all():
            genes, self._saved = self._source.genes, None
        own = np.arange(len(genes)) if genes.equals(join.genes) else genes.get_indexer_for(join.genes)
        self._choose(gene_list, genes, own)
        self._genes = genes[np.concatenate([own, self._further])]

    @cached_property
    def _source(self) -> Counts:  # type: ignore[override]
        found = all_counts(self.join.experiment, self.join.data, self.vae)
        found.places_of(self.join.genes)
        return found

    @cached_property
    def _readout(self) -> Readout:
        if self._saved is None:
            return Readout.fit(self.vae, self._source, self.join.cells.z, self._further)
        return self._saved.of(np.searchsorted(self._saved.places, self._further))

    def _blocks(self, cells: np.ndarray) -> Iterator[tuple[slice, sparse.csr_matrix]]:
        if not len(self._further):
            return self.join.counts(cells)
        places = self._source.places_of(self._genes)
        return ((part, block[:, places]) for part, block in self._source.blocks(cells))

    def decode(self, z: np.ndarray, at: tuple[Course, float] | None = None, **options: Any) -> np.ndarray:
        """Return points × columns, with the residual of the arm and time ``at``. ``options`` are the VAE's."""
        z, experiment = z.astype(np.float32), self.join.experiment
        own = self.vae.decode(z, log_fold_change=_residual(self.vae.time_residuals, experiment, at), **options)
        if not len(self._further):
            return self._with_sets(own)
        readout, size = self._readout, options.get("library_size")
        batch = self.vae.batch_codes(len(z), options.get("transform_batch"), options.get("covariates_of"))
        further = readout.shares(self.vae, z, batch) * np.float32(self.size if size is None else size).reshape(-1, 1)
        if (residual := _residual(readout.residuals, experiment, at)) is not None:
            further *= np.exp(residual)
        if options.get("sample_counts"):
            further = NegativeBinomial.draw(further, readout.theta, np.random.default_rng(options["seed"]))
        return self._with_sets(np.hstack([own, further], dtype=np.float32))

    def velocity(self, z: np.ndarray, velocity: np.ndarray, like: np.ndarray | None) -> np.ndarray:
        """Return points × columns: how fast mean counts change, in the batches of the VAE's cells ``like``."""
        vae: Any = self.vae
        z, own = z.astype(np.float32), vae.decode_velocity(z, velocity, covariates_of=like)
        if not len(self._further):
            return self._with_sets(own)
        rates = self._readout.rates(vae.decode_velocity(z, velocity) / (vae.decode(z) + np.float32(1e-20)))
        means = self.size * self._readout.shares(vae, z, vae.batch_codes(len(z), covariates_of=like))
        return self._with_sets(np.hstack([own, means * rates], dtype=np.float32))

    def batch_factor(self, cells: np.ndarray, transform_batch: Any) -> np.ndarray | float:
        """Return what takes these cells' mean counts to the batch in which predictions are given."""
        if not self.vae.is_corrected or (like := self.join.covariates_of(cells)) is None:
            return 1.0
        z = self.join.cells.z[cells]
        there, here = self.decode(z, transform_batch=transform_batch), self.decode(z, covariates_of=like)
        return there.mean(axis=0) / np.maximum(here.mean(axis=0), 1e-30)


def _residual(known: dict, experiment: Experiment, at: tuple[Course, float] | None) -> np.ndarray | None:
    """Return what a model misses of the arm's time points on either side, weighted by nearness, if it knows."""
    if at is None or not known:
        return None
    (course, time), total = at, 0 * next(iter(known.values()))
    for point, weights in zip(course.times, np.eye(len(course.times)), strict=True):
        labels = [label for label, t in experiment.axis.points.items() if t == point and label in known]
        if labels and (nearness := np.interp(time, course.times, weights)):
            total += nearness * np.mean([known[label] for label in labels], axis=0)
    return total
