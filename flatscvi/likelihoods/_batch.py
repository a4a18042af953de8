"""Counts in the form in which a likelihood scores them."""

from typing import NamedTuple

from torch import Tensor

LOG_FACTORIALS = "log_factorials"  # among the covariates: each cell's Σ log x!, which every likelihood leaves out


class SparseBatch(NamedTuple):
    """A mini-batch as a list of counts, which leaves out zeros on a CPU.

    On a GPU it lists every entry: they cost nothing there, and a CUDA graph needs shapes that don't change.
    """

    cells: Tensor  # the row of each count
    genes: Tensor  # its column
    counts: Tensor
    library_size: Tensor  # cells × 1
    covariates: dict[str, Tensor]  # by registry key, each cells × columns

    def places(self, n_genes: int) -> Tensor:
        """Return where each count is in a flattened cells × genes matrix."""
        return self.genes.add(self.cells, alpha=n_genes)

    def totals(self) -> Tensor:
        """Return cells × 1: the sums of the counts, which are under the library sizes once they have been thinned."""
        return self.counts.new_zeros(len(self.library_size)).scatter_add_(0, self.cells, self.counts)[:, None]

    def dense(self, values: Tensor, n_genes: int) -> Tensor:
        """Return cells × genes, with ``values`` in the places of the counts."""
        flat = values.new_zeros(len(self.library_size) * n_genes)
        return flat.scatter_(0, self.places(n_genes), values).view(-1, n_genes)


Batch = tuple[SparseBatch, ...]  # the same cells in each modality
