"""An encoder's layers on a list of counts. Where nearly all are zero, as in ATAC, that is far faster."""

from typing import Any

import torch
from scipy import sparse
from scvi.nn import FCLayers
from torch import Tensor, nn

from flatscvi.likelihoods import SparseBatch

MAX_DENSITY = 0.25  # beyond it, a dense product is as fast


def is_sparse(batch: SparseBatch, n_genes: int) -> bool:
    """Return whether the list of counts is worth using as it is. A GPU's never is, since it holds the zeros too."""
    return len(batch.counts) < MAX_DENSITY * len(batch.library_size) * n_genes


def store_by_gene(layers: FCLayers) -> None:
    """Keep each gene's weights in the first layer together in memory, or every step would transpose them twice."""
    weight = layers.fc_layers[0][0].weight
    weight.data = weight.data.T.contiguous().T


@torch.compiler.disable  # it cannot follow SciPy
def through(layers: FCLayers, batch: SparseBatch, values: Tensor) -> Tensor:
    """Return ``layers(batch.dense(values))``, for layers that take no covariates."""
    first, *rest = (layer for block in layers.fc_layers for layer in block if layer is not None)
    hidden = _SparseProduct.apply(first.weight, batch, values) + first.bias
    for layer in rest:
        hidden = layer(hidden)
    return hidden


class _SparseProduct(torch.autograd.Function):
    """X Wᵀ. PyTorch's own sparse products, and the gradient of its ``embedding_bag``, are slower than dense ones."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, batch: SparseBatch, values: Tensor) -> Tensor:
        starts = torch.searchsorted(batch.cells, torch.arange(len(batch.library_size) + 1))
        parts = values.numpy(), batch.genes.int().numpy(), starts.int().numpy()
        ctx.matrix = sparse.csr_array(parts, (len(batch.library_size), weight.shape[1]))
        return _sums(ctx.matrix, weight.T)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _sums(ctx.matrix.tocsc(), upstream).T, None, None


def _sums(matrix: Any, table: Tensor) -> Tensor:
    """Return the table's rows, summed with the weights of each of a CSR matrix's rows, or a CSC matrix's columns."""
    places, starts, weights = map(torch.from_numpy, (matrix.indices, matrix.indptr, matrix.data))
    return nn.functional.embedding_bag(places, table.contiguous(), starts[:-1], mode="sum", per_sample_weights=weights)
