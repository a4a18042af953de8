"""A smooth decoder that also gives its Jacobian."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch
from scvi.nn import FCLayers
from torch import Tensor, nn


class Decoder(nn.Module):
    """ρ(u): ELU layers and a linear output. Batch norm would make a cell's Jacobian depend on its mini-batch.

    The output holds the modalities side by side, in their ``sizes``. A method gives all, or one ``modality``.

    scvi-tools' query mapping looks for ``FCLayers`` under the name ``px_decoder``.
    """

    def __init__(
        self,
        n_input: int,
        sizes: list[int],
        n_cat_list: list[int],
        *,
        n_layers: int,
        n_hidden: int,
        inject_covariates: bool,
        has_offsets: bool,
    ) -> None:
        super().__init__()
        self.sizes, n_genes = sizes, sum(sizes)
        self.spans = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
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
        # Each category's fixed effect on each gene, by its place among the categorical covariates.
        places = [place for place, n in enumerate(n_cat_list) if has_offsets and n > 1]
        self.offsets = nn.ModuleDict(
            {str(place): nn.Embedding.from_pretrained(torch.zeros(n_cat_list[place], n_genes)) for place in places}
        )

    def forward(
        self, dispersion: str, inputs: Tensor, log_library: Tensor, *categories: Tensor
    ) -> tuple[Tensor, None, Tensor, None]:
        """Return proportions and means, in the places where scvi-tools' ``VAE`` expects them."""
        logits = self.offset(self.output(self.px_decoder(inputs, *categories)), categories)
        parts = [part.softmax(dim=-1) for part in self.split(logits)]
        means = [
            size * part for size, part in zip(torch.atleast_1d(log_library).exp().split(1, dim=-1), parts, strict=True)
        ]
        return torch.cat(parts, dim=-1), None, torch.cat(means, dim=-1), None

    def split(self, values: Tensor) -> tuple[Tensor, ...]:
        """Return each modality's part of the last axis."""
        return (values,) if len(self.sizes) == 1 else values.split(self.sizes, dim=-1)  # a split's gradient is a copy

    def _rows(self, values: Tensor, modality: int | None) -> Tensor:
        return values if modality is None else values[self.spans[modality]]

    def offset(self, logits: Any, categories: tuple[Tensor, ...], modality: int | None = None) -> Tensor:
        """Add the categories' fixed effects."""
        for place, table in self.offsets.items():
            logits = (
                logits + self._rows(table.get_parameter("weight").T, modality).T[categories[int(place)][:, 0].long()]
            )
        return logits

    def one_hot(self, categories: tuple[Tensor, ...]) -> list[Tensor]:
        """Return the categories as the layers see them."""
        sizes = self.px_decoder.n_cat_list
        return [nn.functional.one_hot(c[:, 0], n) for c, n in zip(categories, sizes, strict=True) if n]

    def covariate_weights(self, n_latent: int) -> list[Tensor]:
        """Return each layer's weights on the covariates. The first has the continuous ones too."""
        first, *rest = (block[0] for block in self.px_decoder.fc_layers)
        return [first.weight[:, n_latent:], *(linear.weight[:, linear.out_features :] for linear in rest)]

    def _hidden(
        self, inputs: Tensor, categories: tuple[Tensor, ...], usual: Tensor | None
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield each layer's weights, and its output before and after the activation.

        ``usual`` holds the mean covariates at each cell's time. It changes no value, but the weights on the covariates
        get the gradient of how a cell's differ from it. So they learn only from contrasts within a time point.
        """
        layers, one_hot, hidden = self.px_decoder, self.one_hot(categories), inputs
        for depth, block in enumerate(layers.fc_layers):
            linear = block[0]
            given = torch.cat([hidden, *one_hot], dim=-1) if layers.inject_into_layer(depth) else hidden
            if usual is not None and layers.inject_into_layer(depth):
                n = given.shape[1] - hidden.shape[1] if depth else usual.shape[1]
                shared = nn.functional.pad(usual[:, usual.shape[1] - n :], (given.shape[1] - n, 0))
                before = linear(given - shared) + shared @ linear.weight.detach().T
            else:
                before = linear(given)
            hidden = nn.functional.elu(before)
            yield linear.weight, before, hidden

    def logits(
        self, inputs: Tensor, categories: tuple[Tensor, ...], usual: Tensor | None = None, modality: int | None = None
    ) -> Tensor:
        """Return ρ, cells × genes."""
        *_, (_, _, hidden) = self._hidden(inputs, categories, usual)
        weight, bias = (self._rows(values, modality) for values in (self.output.weight, self.output.bias))
        return self.offset(nn.functional.linear(hidden, weight, bias), categories, modality)

    def push(
        self,
        inputs: Tensor,
        categories: tuple[Tensor, ...],
        tangents: Tensor,
        usual: Tensor | None = None,
        modality: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return ρ, and its derivatives (cells × k × genes) along ``tangents`` (cells × k × d, or k × d).

        The chain rule is written out: it is several times faster than ``torch.func``, and the same in inference mode.
        """
        layers = list(self._hidden(inputs, categories, usual))
        for weight, before, _ in layers:
            tangents = (tangents @ weight[:, : tangents.shape[-1]].T) * before.clamp(max=0).exp().unsqueeze(1)
        weight, bias = (self._rows(values, modality) for values in (self.output.weight, self.output.bias))
        together = torch.cat([layers[-1][2].unsqueeze(1), tangents], dim=1) @ weight.T  # in one pass
        logits, derivatives = together.split([1, tangents.shape[1]], dim=1)
        return self.offset(logits.squeeze(1) + bias, categories, modality), derivatives
