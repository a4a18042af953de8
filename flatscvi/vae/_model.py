"""The flat VAE on AnnData."""

import os
from typing import Any, Literal, Self

import numpy as np
import torch
from anndata import AnnData
from scvi.model.base import ArchesMixin, BaseMinifiedModeModelClass, RNASeqMixin, VAEMixin

from flatscvi._checks import fits_in_memory, non_negative, one_of, positions, whole
from flatscvi._scvi import CellLoader
from flatscvi.vae._manifold import ManifoldMixin
from flatscvi.vae._module import CATEGORICAL, FlatVAE
from flatscvi.vae._trainingplan import FlatTrainingPlan

DEFAULT_WEIGHT = {"relative": 10.0, "absolute": 1.0}
REFERENCE_CELLS = 1024  # on which the mean metric and posterior variance are taken
INFERENCE_BATCH = 1024


class FlatSCVI(RNASeqMixin, VAEMixin, ArchesMixin, ManifoldMixin, BaseMinifiedModeModelClass):
    """scVI with a latent space in which straight lines are shortest paths under the count likelihood.

    Parameters
    ----------
    adata
        Data registered with :meth:`setup_anndata`.
    n_hidden, n_latent, n_layers
        Width of the hidden layers, dimension of the latent space, and hidden layers in each network.
    dropout_rate
        Dropout in the encoder.
    dispersion
        One inverse dispersion per ``"gene"``, ``"gene-batch"`` or ``"gene-label"``.
    gene_likelihood
        ``"nb"`` or ``"poisson"``.
    flatness_weight
        λ. By default 10 for the relative penalty and 1 for the absolute one; 0 gives the plain VAE.
    flatness
        ``"relative"`` penalises ‖M/α − I‖² between cells. ``"absolute"`` is the paper's ‖M − αI‖² at cells (Eq. 17).
    encode_covariates, deeply_inject_covariates
        As in scVI: whether the encoder sees batches and covariates, and whether every layer does.
    use_batch_norm, use_layer_norm
        ``"encoder"`` or ``"none"``. The decoder is never normalised.
    latent_distribution
        Only ``"normal"``.
    registry
        Passed by :meth:`load`.

    Examples
    --------
    >>> FlatSCVI.setup_anndata(adata, layer="counts")
    >>> vae = FlatSCVI(adata)
    >>> vae.train()
    >>> adata.obsm["X_flatscvi"] = vae.get_latent_representation()
    """

    _module_cls = FlatVAE
    _LATENT_QZM_KEY = "flatscvi_latent_qzm"
    _LATENT_QZV_KEY = "flatscvi_latent_qzv"

    def __init__(
        self,
        adata: AnnData | None = None,
        n_hidden: int = 128,
        n_latent: int = 10,
        n_layers: int = 1,
        dropout_rate: float = 0.0,
        dispersion: Literal["gene", "gene-batch", "gene-label"] = "gene",
        gene_likelihood: Literal["nb", "poisson"] = "nb",
        flatness_weight: float | None = None,
        flatness: Literal["relative", "absolute"] = "relative",
        encode_covariates: bool = False,
        deeply_inject_covariates: bool = True,
        use_batch_norm: Literal["encoder", "none"] = "encoder",
        use_layer_norm: Literal["encoder", "none"] = "none",
        latent_distribution: Literal["normal"] = "normal",
        registry: dict | None = None,
    ) -> None:
        super().__init__(adata, registry)
        why = "The pullback metric is derived for these only."
        one_of("gene_likelihood", gene_likelihood, ["nb", "poisson"], why)
        one_of("dispersion", dispersion, ["gene", "gene-batch", "gene-label"], why)
        one_of("latent_distribution", latent_distribution, ["normal"], why)
        one_of("use_batch_norm", use_batch_norm, ["encoder", "none"], why)
        one_of("use_layer_norm", use_layer_norm, ["encoder", "none"], why)
        one_of("flatness", flatness, list(DEFAULT_WEIGHT))
        flatness_weight = DEFAULT_WEIGHT[flatness] if flatness_weight is None else flatness_weight
        self.module = FlatVAE(
            self.summary_stats.n_vars,
            n_batch=self.summary_stats.n_batch,
            n_labels=self.summary_stats.n_labels,
            n_continuous_cov=self.summary_stats.get("n_extra_continuous_covs", 0),
            n_cats_per_cov=list(self.get_state_registry(CATEGORICAL).get("n_cats_per_key", [])),
            n_hidden=whole("n_hidden", n_hidden),
            n_latent=whole("n_latent", n_latent),
            n_layers=whole("n_layers", n_layers),
            dropout_rate=dropout_rate,
            dispersion=dispersion,
            gene_likelihood=gene_likelihood,
            flatness_weight=non_negative("flatness_weight", flatness_weight),
            flatness=flatness,
            encode_covariates=encode_covariates,
            deeply_inject_covariates=deeply_inject_covariates,
            use_batch_norm=use_batch_norm,
            use_layer_norm=use_layer_norm,
        )
        self.module.minified_data_type = self.minified_data_type
        self._model_summary_string = (
            f"FlatSCVI model with n_hidden: {n_hidden}, n_latent: {n_latent}, n_layers: {n_layers}, "
            f"gene_likelihood: {gene_likelihood}, flatness: {flatness}, flatness_weight: {flatness_weight}."
        )
        self.init_params_ = self._get_init_params(locals())

    def _make_plan(self, cells: CellLoader, plan_kwargs: dict) -> FlatTrainingPlan:
        if self.module.library_size == 0:
            self.module.initialise(cells.sample(self.device), self._covariates(None, cells.cells))
        return FlatTrainingPlan(self.module, cells, **plan_kwargs)

    def _after_training(self) -> None:
        if self.module.is_frozen:  # a query keeps its reference's geometry
            return
        cells = np.sort(self.train_indices_[:REFERENCE_CELLS])
        variance = self.get_latent_representation(indices=cells, return_dist=True)[1]
        self.module.posterior_variance.copy_(torch.from_numpy(variance.mean(axis=0)))
        mean = torch.from_numpy(self.get_pullback_metric(indices=cells).mean(axis=0))
        self.module.mean_metric.copy_(mean)
        if self.module.flatness_weight == 0:
            self.module.log_alpha.data.copy_(mean.diagonal().mean().log())

    def get_latent_representation(
        self,
        adata: AnnData | None = None,
        indices: Any = None,
        give_mean: bool = True,
        mc_samples: int = 5000,
        batch_size: int | None = None,
        return_dist: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Return cells in flat coordinates, cells × d: posterior means, samples, or means and variances.

        Takes the arguments of :meth:`scvi.model.SCVI.get_latent_representation`.
        """
        self._require_trained()
        if kwargs.get("dataloader") is None:
            batch_size = batch_size or INFERENCE_BATCH
        u = super().get_latent_representation(adata, indices, give_mean, mc_samples, batch_size, return_dist, **kwargs)
        scale = self.module.scale.detach().cpu().numpy()
        return (u[0] * scale, u[1] * scale**2) if return_dist else u * scale

    def get_normalized_expression(
        self,
        adata: AnnData | None = None,
        indices: Any = None,
        transform_batch: Any = None,
        gene_list: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Return decoded expression, as :meth:`scvi.model.SCVI.get_normalized_expression` does."""
        if kwargs.get("dataloader") is None:
            data = self._require_data(adata)
            indices = positions(indices, data.obs_names)
            shape = (kwargs.get("n_samples", 1), len(indices), len(positions(gene_list, data.var_names, "genes")))
            fits_in_memory(shape, 8, "Choose fewer cells with `indices`, or fewer genes with `gene_list`.")
        return super().get_normalized_expression(adata, indices, transform_batch, gene_list, *args, **kwargs)

    def get_likelihood_parameters(
        self,
        adata: AnnData | None = None,
        indices: Any = None,
        n_samples: int = 1,
        give_mean: bool = False,
        **kwargs: Any,
    ) -> dict[str, np.ndarray]:
        """Return each cell's ``mean`` and, for the negative binomial, ``dispersions``, as scVI does."""
        if self.module.gene_likelihood == "nb":
            return super().get_likelihood_parameters(adata, indices, n_samples, give_mean, **kwargs)
        # scvi-tools' method fails without dispersions.
        options = {"library_size": "latent", "n_samples": n_samples, "return_mean": give_mean, "return_numpy": True}
        return {"mean": self.get_normalized_expression(adata, indices, **options, **kwargs)}

    @classmethod
    def load_query_data(cls, adata: AnnData, reference_model: Any, **kwargs: Any) -> Self:
        """Extend a reference (a model or its folder) to new batches, as scArches does. Train the result briefly."""
        if isinstance(reference_model, str | os.PathLike):
            reference_model = str(reference_model)
            cls._check_format(reference_model)
        model = super().load_query_data(adata, reference_model, **kwargs)
        model.history_ = None
        return model
