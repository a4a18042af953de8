"""Starting a flat VAE from the weights of a trained scVI model."""

from typing import Any

import torch
from torch import Tensor, nn

from flatscvi.training import StockDecoder
from flatscvi.vae._module import Covariates, FlatVAE

SHARPNESS = 2.0  # of the ELU that stands for a ReLU
RIDGE = 1e-3


def arguments_of(stock: StockDecoder) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arguments of ``setup_anndata`` and of ``FlatSCVI`` that match a model's, as far as flatness allows."""
    keys = ("layer", "batch_key", "labels_key", "categorical_covariate_keys", "continuous_covariate_keys")
    vae = stock.module.vae
    layers = vae.z_encoder.encoder
    kinds = {type(layer) for layer in layers.modules()}
    return {key: stock.get_setup_arg(key) for key in keys}, {
        "n_hidden": vae.z_encoder.mean_encoder.in_features,
        "n_latent": vae.n_latent,
        "n_layers": len(layers.fc_layers),
        "dispersion": "gene" if vae.dispersion == "gene-cell" else vae.dispersion,
        "gene_likelihood": "poisson" if vae.gene_likelihood == "poisson" else "nb",
        "encode_covariates": vae.encode_covariates,
        "deeply_inject_covariates": layers.inject_covariates,
        "use_batch_norm": "encoder" if nn.BatchNorm1d in kinds else "none",
        "use_layer_norm": "encoder" if nn.LayerNorm in kinds else "none",
    }


def _copy(ours: nn.Module, theirs: nn.Module, module: FlatVAE, n_inputs: int, has_covariates: bool) -> None:
    """Copy ``FCLayers``. Our continuous covariates are standardised, and their batches may be embedded."""
    for depth, (own, other) in enumerate(zip(ours.fc_layers, theirs.fc_layers, strict=False)):  # type: ignore[arg-type]
        linear, n = own[0], other[0].out_features if depth else n_inputs
        if linear.out_features != other[0].out_features:
            return
        is_whole = has_covariates and linear.weight.shape == other[0].weight.shape
        weight, bias = other[0].weight[:, : None if is_whole else n].clone(), other[0].bias.clone()
        if is_whole and not depth:
            continuous = weight[:, n : n + len(module.covariate_mean)]
            bias += continuous @ module.covariate_mean[: continuous.shape[1]]
            continuous *= module.covariate_spread[: continuous.shape[1]]
        if own[1] is not None:
            own[1].load_state_dict(other[1].state_dict())
        elif (norm := other[1]) is not None:  # the decoder has no batch norm, so it is folded in
            factor = SHARPNESS * norm.weight / (norm.running_var + norm.eps).sqrt()
            weight, bias = factor[:, None] * weight, factor * (bias - norm.running_mean) + SHARPNESS * norm.bias
        linear.weight[:, : weight.shape[1]], linear.bias[:] = weight, bias


@torch.no_grad()
def take_over(module: FlatVAE, stock: StockDecoder, z: Tensor, covariates: Covariates) -> None:
    """Copy the encoder and the dispersions, and fit our smooth decoder to theirs at some cells' points ``z``."""
    theirs = stock.module.vae
    _copy(module.z_encoder.encoder, theirs.z_encoder.encoder, module, module.px_r.shape[0], True)
    for head in ("mean_encoder", "var_encoder"):
        getattr(module.z_encoder, head).load_state_dict(getattr(theirs.z_encoder, head).state_dict())
    if theirs.dispersion == module.dispersion and module.px_r.requires_grad:
        module.px_r.copy_(theirs.px_r)
    if module.decoder.offsets:  # their batch effects may hold development
        covariates = module.reference_covariates(len(z))
    if hasattr(theirs.decoder, "px_decoder"):
        _copy(module.decoder.px_decoder, theirs.decoder.px_decoder, module, module.n_latent, not module.decoder.offsets)

    u = z + stock.module.posterior_variance.sqrt() * torch.randn_like(z)
    inputs, categories = module.with_covariates(u, covariates)
    logits = stock.module.proportions(u, covariates).clamp_min(1e-9).log() - module.decoder.offset(0.0, categories)
    _regress(module.decoder.output, module.decoder.px_decoder(inputs, *categories), logits)
    module.match_alpha(u, covariates)
    module.is_warm.fill_(True)


def _regress(layer: nn.Linear, inputs: Tensor, targets: Tensor) -> None:
    centred = inputs - inputs.mean(dim=0)
    gram = centred.T @ centred + RIDGE * len(inputs) * torch.eye(inputs.shape[1]).to(inputs)
    layer.weight.copy_(torch.linalg.solve(gram, centred.T @ targets).T)
    layer.bias.copy_(targets.mean(dim=0) - layer.weight @ inputs.mean(dim=0))
