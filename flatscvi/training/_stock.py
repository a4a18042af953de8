"""A trained model of scvi-tools as a :class:`~flatscvi.experiment.Decoder`."""

from typing import Any

import numpy as np
import torch
from scvi import REGISTRY_KEYS
from scvi.model.base import BaseModelClass
from scvi.module import VAE
from torch import Tensor, nn

from flatscvi._scvi import infer, infer_cells
from flatscvi.experiment import Decoder
from flatscvi.likelihoods import NegativeBinomial
from flatscvi.training._decoding import Covariates, Decoding
from flatscvi.training._loader import read_covariates

TYPICAL_CELLS = 1024
NO_DECODER = "Fates, drivers, observed trends and latent velocities need none, and work on any embedding."


class _StockModule(nn.Module):
    """scVI's module, with the members that :class:`Decoding` asks for."""

    library_size: Tensor

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.vae = model.module.eval()
        self.n_latent, self.encode_covariates = self.vae.n_latent, self.vae.encode_covariates
        outputs = infer_cells(model, np.arange(0, model.adata.n_obs, 1 + model.adata.n_obs // TYPICAL_CELLS))
        self.register_buffer("library_size", outputs["library"].exp().median())
        self.register_buffer("posterior_variance", outputs["qz"].variance.mean(dim=0))
        self._usual = {
            key: values.mean(dim=0) if values.is_floating_point() else values.mode(dim=0).values
            for key, values in read_covariates(model.get_anndata_manager(model.adata)).items()
        }

    def reference_covariates(self, n_cells: int) -> Covariates:
        """Return the largest batch, the modal categories and the mean continuous covariates."""
        return {key: value.to(self.vae.device).expand(n_cells, -1) for key, value in self._usual.items()}

    def encode(self, counts: Tensor, covariates: Covariates) -> Tensor:
        """Return posterior means."""
        return infer(self.vae, covariates | {REGISTRY_KEYS.X_KEY: counts})["qz"].loc

    def _distribution(self, z: Tensor, covariates: Covariates) -> Any:
        size = self.library_size.log().expand(len(z), 1)
        names = {
            "batch_index": "BATCH_KEY",
            "y": "LABELS_KEY",
            "cat_covs": "CAT_COVS_KEY",
            "cont_covs": "CONT_COVS_KEY",
        }
        given = {name: covariates.get(getattr(REGISTRY_KEYS, key)) for name, key in names.items()}
        return self.vae.generative(z, size, size_factor=size, **given)["px"]

    def proportions(self, z: Tensor, covariates: Covariates, modality: int = 0) -> Tensor:
        """Return each gene's share of the mean counts, which allows for any zero inflation."""
        mean = self._distribution(z, covariates).mean
        return mean / mean.sum(dim=1, keepdim=True)

    def mean_velocity(self, z: Tensor, covariates: Covariates, velocity: Tensor, modality: int = 0) -> Tensor:
        """Return dμ/dt, at the reference library size."""
        return (
            self.library_size * torch.autograd.functional.jvp(lambda z: self.proportions(z, covariates), z, velocity)[1]
        )

    def draw(
        self, z: Tensor, covariates: Covariates, mean: np.ndarray, rng: np.random.Generator, modality: int = 0
    ) -> np.ndarray:
        """Draw counts around their means."""
        if self.vae.gene_likelihood == "poisson":
            return rng.poisson(mean)
        px = self._distribution(z, covariates)
        seen = (-px.zi_logits).sigmoid().clamp_min(1e-4).numpy(force=True) if self.vae.gene_likelihood == "zinb" else 1
        return NegativeBinomial.draw(mean / seen, px.theta.numpy(force=True), rng) * (rng.random(mean.shape) < seen)


def check_stock(model: Any) -> None:
    """Refuse a model whose latent space we cannot decode into counts of genes."""
    name, module = type(model).__name__, getattr(model, "module", None)
    if not isinstance(module, VAE) or not hasattr(module, "z_encoder"):
        raise ValueError(
            f"This needs a decoder of genes, such as FlatSCVI, SCVI or SCANVI, and not {name}. {NO_DECODER}"
        )
    if module.latent_distribution != "normal" or module.gene_likelihood == "normal":
        raise ValueError(
            f"This {name} has a logistic-normal latent space or a normal likelihood, so its embedding cannot be "
            f"decoded into counts. {NO_DECODER}"
        )
    if not model.is_trained or not model.adata:
        raise ValueError(f"This {name} must be trained, and loaded with its data, which may be minified.")


class StockDecoder(Decoding):
    """``SCVI``, ``SCANVI`` and their kin. They know nothing of time, and have no read-out until one is needed."""

    readout = None

    def __init__(self, model: Any) -> None:
        check_stock(model)
        self.adata = model._validate_anndata()
        self.model, self.module, self.time_residuals = model, _StockModule(model), dict[Any, np.ndarray]()
        self.device, self.summary_stats, self.get_var_names = model.device, model.summary_stats, model.get_var_names
        self.get_anndata_manager, self._validate_anndata = model.get_anndata_manager, model._validate_anndata
        self.get_state_registry, self.get_setup_arg = model.get_state_registry, model.registry_["setup_args"].get
        self.get_latent_representation, self.registry_ = model.get_latent_representation, model.registry_

    def _require_trained(self) -> None:
        pass


def as_decoder(model: Any) -> Decoder:
    """Return a model as questions see it, or say why it cannot answer them."""
    if isinstance(model, Decoder):
        return model
    if not isinstance(model, BaseModelClass):
        raise ValueError(f"This needs the model that gave the flow's embedding, to decode it into genes. {NO_DECODER}")
    return StockDecoder(model)
