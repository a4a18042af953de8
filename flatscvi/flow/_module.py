"""The flow's networks, on tensors."""

import torch
from scvi.module.base import BaseModuleClass
from torch import Tensor, nn
from torch.nn.functional import silu

HALO = 1.0  # the noise on one point of each row, so that strays move as the nearest cells do instead of flying off
HALO_WEIGHT = 0.25  # low, or it would blur the flow where there are cells


class _Network(nn.Module):
    """An MLP of the state, whose biases depend on the interval and vary linearly along it.

    Each interval of each arm gets the same room whatever its length, and the output is free to jump between them.
    """

    def __init__(self, n_input: int, n_output: int, n_segments: int, n_hidden: int, n_layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Linear(n_hidden if i else n_input, n_hidden, bias=False) for i in range(n_layers)
        )
        self.output = nn.Linear(n_hidden, n_output)
        self.biases = nn.Parameter(0.3 * torch.randn(n_segments, 2, n_layers, n_hidden))
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, x: Tensor, segment: Tensor | int, s: Tensor) -> Tensor:
        """Return the output at ``x``, the fraction ``s`` along a segment. One of each serves a whole row of ``x``."""
        start, end = self.biases[segment].unbind(-3)
        biases = torch.lerp(start, end, s[..., None, None]).unsqueeze(-2)
        for layer, bias in zip(self.layers, biases.unbind(-3), strict=True):
            x = silu(layer(x) + bias)
        return self.output(x)


class FlowModule(BaseModuleClass):
    """The velocity, score and growth of a population, on standardised states x and fractions s of an interval."""

    def __init__(self, n_latent: int, n_segments: int, n_hidden: int, n_layers: int, sigma: float, grows: bool) -> None:
        super().__init__()
        self.sigma = sigma
        self.velocity = _Network(n_latent, n_latent, n_segments, n_hidden, n_layers)
        self.denoiser = _Network(n_latent, n_latent, n_segments, max(n_hidden // 2, 2 * n_latent), 2)
        self.growth = _Network(n_latent, 1, n_segments, 64, 2) if grows else None
        self.register_buffer("growth_level", torch.zeros(n_segments))  # log of each interval's mean growth

    def log_growth(self, x: Tensor, segment: Tensor | int) -> Tensor:
        """Return the log of the number of descendants, at an interval's end, of cells at its start."""
        if self.growth is None:
            return x.new_zeros(x.shape[:-1])
        return self.growth(x, segment, x.new_zeros(x.shape[:-2]))[..., 0] + self.growth_level[segment, None]

    def loss(self, segment: Tensor, s: Tensor, position: Tensor, velocity: Tensor, blur: float) -> dict[str, Tensor]:
        """Return the flow-matching loss (Eq. 11) and the denoising score loss, for rows of points on paths.

        The denoiser learns ``blur`` × ∇ log p of the population blurred by that much.
        """
        noise = torch.randn_like(position)
        offset = torch.cat([self.sigma * noise[:, :-1], HALO * noise[:, -1:]], dim=1)
        errors = (self.velocity(position + offset, segment, s) - velocity).square().mean(dim=(0, 2))
        flow = (errors[:-1].sum() + HALO_WEIGHT * errors[-1]) / len(errors)
        # Each point is blurred by +ε and by −ε, which cancels most of the gradient's noise.
        half = position.shape[1] // 2
        noise = torch.cat([noise[:, :half], -noise[:, :half]], dim=1)
        blurred = position[:, :half].repeat(1, 2, 1) + blur * noise
        return {"flow_loss": flow, "score_loss": (self.denoiser(blurred, segment, s) + noise).square().mean()}

    def growth_loss(self, segment: Tensor, x: Tensor, log_growth: Tensor) -> Tensor:
        """Return a Poisson deviance, whose optimum is the mean number of descendants and not the mean of its log."""
        level = self.growth_level[segment, None]
        fitted, observed = self.log_growth(x, segment) - level, log_growth - level
        return (fitted.clamp(max=10).exp() + observed.exp() * (observed - fitted - 1)).mean()
