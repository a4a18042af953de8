"""Sequencing cells less deeply."""

import torch
from torch import Tensor

from flatscvi.likelihoods import SparseBatch

FIRST = 8  # molecules of each count, which are decided by a random byte each: one 64-bit draw


def thinned(counts: Tensor, kept: Tensor) -> Tensor:
    """Keep each molecule with its chance, to within 1/256. Most counts are small, and ``torch.binomial`` is slow."""
    draws = torch.randint_like(counts, -(2**63), 2**63 - 1, dtype=torch.int64).view(torch.uint8).view(FIRST, -1)
    first, bar = counts.clamp(max=FIRST).to(torch.uint8), (256 * kept - 0.5).clamp_(0, 255).to(torch.uint8)
    # Comparisons would give booleans, whose kernels are slow: this is 1 where the draw is at most the bar, and else 0.
    is_kept = 1 - (torch.maximum(draws, bar) - bar).clamp_(max=1)
    places = torch.arange(FIRST, dtype=torch.uint8, device=counts.device)[:, None]
    is_kept *= (torch.maximum(first, places) - places).clamp_(max=1)
    # A CPU saves time by leaving out the small counts, but a GPU would have to wait to learn which they are.
    large = slice(None) if counts.is_cuda else (counts > FIRST).nonzero()[:, 0]
    found = counts.frac().mul_(kept).add_(is_kept.sum(dim=0, dtype=torch.uint8))  # corrected counts are fractional
    found[large] += torch.binomial(counts[large].floor() - first[large], kept[large])
    return found


def split(batch: SparseBatch, share: float) -> tuple[SparseBatch, SparseBatch]:
    """Return a random ``share`` of the counts, and the rest scaled up to stand for all of them.

    With far more features than counts, an encoder and a decoder can agree on axes of pure noise. The two parts of
    Poisson counts are independent, so one tells of the other only what is true of the cell.
    """
    first = thinned(batch.counts, torch.full_like(batch.counts, share))
    return batch._replace(counts=first), batch._replace(counts=(batch.counts - first) / (1 - share))
