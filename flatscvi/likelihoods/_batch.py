"""Counts in the form in which a likelihood scores them."""

from typing import NamedTuple

from torch import Tensor


class SparseBatch(NamedTuple):
    """A mini-batch as a list of counts, which leaves out zeros on a CPU.

    On a GPU it lists every entry: they cost nothing there, and a CUDA graph needs shapes that don't change.
    """

    cells: Tensor  # the row of each count
    genes: Tensor  # its column
    counts: Tensor
    library_size: Tensor  # cells × 1
    covariates: dict[str, Tensor]  # by registry key, each cells × columns

    def dense(self, values: Tensor, n_genes: int) -> Tensor:
        """Return cells × genes, with ``values`` in the places of the counts."""
        flat = values.new_zeros(len(self.library_size) * n_genes)
        return flat.scatter_(0, self.cells * n_genes + self.genes, values).view(-1, n_genes)


Batch = tuple[SparseBatch, ...]  # the same cells in each modality
