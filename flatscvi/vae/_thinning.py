"""Sequencing cells less deeply."""

import torch
from torch import Tensor

FIRST = 8  # molecules of each count, which are decided by a random byte each: one 64-bit draw


def thinned(counts: Tensor, kept: Tensor) -> Tensor:
    """Keep each molecule with its chance, to within 1/256. Most counts are small, and ``torch.binomial`` is slow."""
    draws = torch.empty_like(counts, dtype=torch.int64).random_(-(2**63), None).view(torch.uint8).view(FIRST, -1)
    first, bar = counts.clamp(max=FIRST).to(torch.uint8), (256 * kept - 0.5).clamp_(0, 255).to(torch.uint8)
    # Comparisons would give booleans, whose kernels are slow: this is 1 where the draw is at most the bar, and else 0.
    is_kept = 1 - (torch.maximum(draws, bar) - bar).clamp_(max=1)
    places = torch.arange(FIRST, dtype=torch.uint8, device=counts.device)[:, None]
    is_kept *= (torch.maximum(first, places) - places).clamp_(max=1)
    rest = counts - first
    whole = rest.floor()  # ambient-corrected counts are fractional
    return is_kept.sum(dim=0, dtype=torch.uint8) + torch.binomial(whole, kept) + (rest - whole) * kept
