"""A smooth decoder that also gives its Jacobian."""

import torch
from scvi.nn import FCLayers
from torch import Tensor, nn


class Decoder(nn.Module):
    """ρ(u): ELU layers and a linear output. Batch norm would make a cell's Jacobian depend on its mini-batch.

    scvi-tools' query mapping looks for ``FCLayers`` under the name ``px_decoder``.
    """

    def __init__(
        self, n_input: int, n_genes: int, n_cat_list: list[int], n_layers: int, n_hidden: int, inject_covariates: bool
    ) -> None:
        super().__init__()
        self.px_decoder = FCLayers(
            n_input,
            n_hidden,
            n_cat_list,
            n_layers=n_layers,
            n_hidden=n_hidden,
            dropout_rate=0,
            use_batch_norm=False,
            inject_covariates=inject_covariates,
            activation_fn=nn.ELU,
        )
        self.output = nn.Linear(n_hidden, n_genes)

    def forward(
        self, dispersion: str, inputs: Tensor, log_library: Tensor, *categories: Tensor
    ) -> tuple[Tensor, None, Tensor, None]:
        """Return proportions and means, in the places where scvi-tools' ``VAE`` expects them."""
        proportions = self.logits(inputs, categories).softmax(dim=-1)
        return proportions, None, log_library.exp() * proportions, None

    def logits(self, inputs: Tensor, categories: tuple[Tensor, ...]) -> Tensor:
        """Return ρ, cells × genes."""
        return self.output(self.px_decoder(inputs, *categories))

    def push(self, inputs: Tensor, categories: tuple[Tensor, ...], tangents: Tensor) -> tuple[Tensor, Tensor]:
        """Return ρ, and its derivatives (cells × k × genes) along ``tangents`` (cells × k × d, or k × d).

        The chain rule is written out: it is several times faster than ``torch.func``, and the same in inference mode.
        """
        layers = self.px_decoder
        one_hot = [nn.functional.one_hot(c[:, 0], n) for c, n in zip(categories, layers.n_cat_list, strict=True) if n]
        hidden = inputs
        for depth, block in enumerate(layers.fc_layers):
            linear = block[0]
            before = linear(torch.cat([hidden, *one_hot], dim=-1) if layers.inject_into_layer(depth) else hidden)
            hidden, slope = nn.functional.elu(before), before.clamp(max=0).exp()
            tangents = (tangents @ linear.weight[:, : tangents.shape[-1]].T) * slope.unsqueeze(1)
        together = torch.cat([hidden.unsqueeze(1), tangents], dim=1) @ self.output.weight.T  # one pass over the weights
        logits, derivatives = together.split([1, tangents.shape[1]], dim=1)
        return logits.squeeze(1) + self.output.bias, derivatives
