"""The flat VAE on AnnData."""

import os
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import wraps
from math import ceil
from typing import Any, Literal, NoReturn, Self

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from scipy.stats import spearmanr
from scvi.model.base import ArchesMixin, BaseMinifiedModeModelClass, RNASeqMixin, VAEMixin
from torch import Tensor

from flatscvi import geometry
from flatscvi._checks import fits_in_memory, modalities_of, non_negative, one_of, points, positions, some, whole
from flatscvi._counts import count_matrix, read_rows
from flatscvi._io import in_memory
from flatscvi._scvi import check_genes, minified_type
from flatscvi._threads import in_threads
from flatscvi.experiment import note_embedding
from flatscvi.expression import strata
from flatscvi.likelihoods import LIKELIHOODS, Batch
from flatscvi.training import CellLoader, CountModel, StockDecoder, alone, check_format
from flatscvi.vae._contrasts import categories, start_from_pseudobulks, usual_inputs
from flatscvi.vae._module import BATCH, CATEGORICAL, FlatVAE
from flatscvi.vae._takeover import arguments_of, take_over
from flatscvi.vae._trainingplan import FlatTrainingPlan

REFERENCE_CELLS = 1024  # on which the mean metric and posterior variance are taken
INFERENCE_BATCH = 1024
MAX_WEIGHT = 20.0
TAKEOVER_CELLS = 4096  # on which a decoder is fitted to scVI's
TAKEOVER_SHARE = 0.4  # of the default schedule, which flattening it takes


def default_weight(flatness: str, n_cells: int) -> float:
    """Return λ. Few cells let the decoder bend around each, so they need more."""
    return round(float(np.clip(10 * (5000 / n_cells) ** 0.5, 12, MAX_WEIGHT)), 1) if flatness == "relative" else 1.0


def _one_modality_only(method: Callable) -> Any:
    """Make one of scVI's methods, which assume one library size, refuse a model of several modalities."""

    @wraps(method)
    def checked(self: FlatSCVI, *args: Any, **kwargs: Any) -> Any:
        if len(self.modalities) > 1:
            raise ValueError(
                f"scVI's `{method.__name__}` is for one modality, such as RNA alone, and this model has "
                f"{some(self.modalities)}. `decode(z, modality=...)` gives any one's means or counts."
            )
        return method(self, *args, **kwargs)

    return checked


class FlatSCVI(RNASeqMixin, VAEMixin, ArchesMixin, CountModel, BaseMinifiedModeModelClass):
    """scVI with a latent space in which straight lines are shortest paths under the count likelihood.

    Parameters
    ----------
    adata
        Data registered with :meth:`setup_anndata` or :meth:`setup_mudata`.
    n_hidden, n_latent, n_layers
        Width of the hidden layers, dimension of the latent space, and hidden layers in each network.
    dropout_rate
        Dropout in the encoder.
    dispersion
        One inverse dispersion per ``"gene"``, ``"gene-batch"`` or ``"gene-label"``.
    gene_likelihood
        ``"nb"`` or ``"poisson"``, for RNA. ATAC is Poisson, and protein negative binomial.
    flatness_weight
        λ; 0 gives the plain VAE. By default 12, rising to 20 for small data, or 1 for the absolute penalty.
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
    >>> vae.train(max_epochs=3, enable_progress_bar=False)  # leave `max_epochs` out for real data
    >>> adata.obsm["X_flatscvi"] = vae.get_latent_representation()
    """

    module: FlatVAE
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
        one_of("gene_likelihood", gene_likelihood, list(LIKELIHOODS), why)
        one_of("dispersion", dispersion, ["gene", "gene-batch", "gene-label"], why)
        one_of("latent_distribution", latent_distribution, ["normal"], why)
        one_of("use_batch_norm", use_batch_norm, ["encoder", "none"], why)
        one_of("use_layer_norm", use_layer_norm, ["encoder", "none"], why)
        one_of("flatness", flatness, ["relative", "absolute"])
        if flatness_weight is None:
            flatness_weight = default_weight(flatness, self.summary_stats.n_cells)
        parts = list(self.modalities.values()) or [self._modality(None)[1]]
        self.module = FlatVAE(
            [one.stop - one.start for one in parts],
            [{"rna": gene_likelihood, "atac": "poisson", "protein": "nb"}[one.kind] for one in parts],
            [one.kind == "atac" for one in parts],
            n_batch=self.summary_stats.n_batch,
            n_labels=self.summary_stats.n_labels,
            n_continuous_cov=self.summary_stats.get("n_extra_continuous_covs", 0),
            n_cats_per_cov=list(self.get_state_registry(CATEGORICAL).get("n_cats_per_key", [])),
            n_hidden=whole("n_hidden", n_hidden),
            n_latent=whole("n_latent", n_latent),
            n_layers=whole("n_layers", n_layers),
            dropout_rate=dropout_rate,
            dispersion=dispersion,
            flatness_weight=non_negative("flatness_weight", flatness_weight),
            flatness=flatness,
            knows_time=self._knows_time,
            encode_covariates=encode_covariates,
            deeply_inject_covariates=deeply_inject_covariates,
            use_batch_norm=use_batch_norm,
            use_layer_norm=use_layer_norm,
        )
        self.scales_counts_ = self.module.scales_counts
        self.module.minified_data_type = self.minified_data_type
        self._model_summary_string = (
            f"FlatSCVI model with n_hidden: {n_hidden}, n_latent: {n_latent}, n_layers: {n_layers}, "
            f"gene_likelihood: {gene_likelihood}, flatness: {flatness}, flatness_weight: {flatness_weight}."
        )
        self.init_params_ = self._get_init_params(locals())

    @classmethod
    def from_scvi_model(
        cls,
        scvi_model: Any,
        adata: AnnData | None = None,
        *,
        time_key: str | None = None,
        time_map: Mapping[Any, float] | None = None,
        **kwargs: Any,
    ) -> Self:
        """Start from a trained ``SCVI`` or ``SCANVI``, with its set-up and weights. ``train`` then flattens it.

        The likelihood loses any zero inflation, and the default schedule is shorter than for a new model.

        Parameters
        ----------
        scvi_model
            The trained model, which is not changed.
        adata
            The cells to flatten it on, with its genes and batches. By default its own.
        time_key, time_map
            As in :meth:`setup_anndata`.
        **kwargs
            Arguments of the model, such as ``flatness_weight``, which is 20 by default. The architecture is fixed.

        Returns
        -------
        An untrained model.
        """
        stock = StockDecoder(scvi_model)
        adata = stock.adata if adata is None else adata
        if minified_type(adata) is not None:
            raise ValueError(
                "The model's data is minified, and flattening needs counts. Pass the full data as `adata`."
            )
        check_genes(adata, np.asarray(stock.get_var_names()))
        keys, architecture = arguments_of(stock)
        if fixed := kwargs.keys() & architecture.keys() - {"gene_likelihood"}:
            raise ValueError(f"{some(sorted(fixed))} cannot be set: the architecture is that of the trained model.")
        cls.setup_anndata(adata, **keys, time_key=time_key, time_map=time_map, source_registry=scvi_model.registry_)
        is_relative = kwargs.get("flatness") != "absolute"
        weight: dict[str, Any] = {"flatness_weight": MAX_WEIGHT} if is_relative else {}  # it starts out curved
        model = cls(adata, **architecture | weight | kwargs)
        model.to_device(stock.device)
        model._prepare(CellLoader(model.adata_manager, np.arange(adata.n_obs), INFERENCE_BATCH))
        cells = np.random.default_rng(0).permutation(adata.n_obs)[:TAKEOVER_CELLS]
        counts, covariates = read_rows(count_matrix(adata, keys["layer"]), cells), model._covariates(None, cells)
        with torch.no_grad():
            z = stock.module.encode(torch.from_numpy(counts.toarray()).to(stock.device), covariates)
        take_over(model.module, stock, z, covariates)
        model._schedule_share = TAKEOVER_SHARE
        model._note_origin()
        return model

    def _prepare(self, cells: CellLoader) -> np.ndarray | None:
        """Set the starting values of a new module, and return the strata within which batches are compared."""
        module, covariates = self.module, self._covariates(None, None)
        stratum = strata(self._times()[1], categories(covariates)) if self.is_corrected and self._learns_times else None
        if not module.library_size.any():
            if stratum is not None:
                start_from_pseudobulks(module, stratum, covariates, cells)
            module.initialise(self._first_sample(cells), self._covariates(None, cells.cells))
        return stratum

    def _first_sample(self, cells: CellLoader) -> Batch:
        batch = cells.sample(self.device)
        if rare := [name for name, part in zip(self.modalities, batch, strict=False) if not len(part.counts)]:
            raise ValueError(f"Hardly any cell has counts of {some(rare)}. Leave it out of `modalities`.")
        return batch

    def _make_plan(self, cells: CellLoader, plan_kwargs: dict) -> FlatTrainingPlan:
        stratum, plan = self._prepare(cells), FlatTrainingPlan(self.module, cells, **plan_kwargs)
        if stratum is not None:
            plan.compare_within(stratum, usual_inputs(self.module, stratum, self._covariates(None, None), cells.cells))
        return plan

    def _after_loading(self) -> None:
        super()._after_loading()
        self.module.scales_counts = self.scales_counts_

    @property
    def _learns_times(self) -> bool:
        return self._knows_time and not self.module.is_frozen  # a query needs none, and keeps its reference's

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
        super()._after_training()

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
        """Encode cells, in flat coordinates.

        Parameters
        ----------
        adata, indices
            The cells. By default all of the model's data.
        give_mean
            Return posterior means, and not samples.
        return_dist
            Return the posteriors' means and variances.
        mc_samples, batch_size, **kwargs
            As in :meth:`scvi.model.SCVI.get_latent_representation`.

        Returns
        -------
        Cells × d, or two such arrays with ``return_dist``. The flow looks for the means in ``obsm["X_flatscvi"]``.

        Notes
        -----
        For the means of all the cells, it notes in ``uns["flatscvi_embeddings"]`` what they were corrected for.
        """
        self._require_trained()
        if kwargs.get("dataloader") is None:
            batch_size = batch_size or INFERENCE_BATCH
        u = super().get_latent_representation(adata, indices, give_mean, mc_samples, batch_size, return_dist, **kwargs)
        scale = self.module.scale.detach().cpu().numpy()
        if return_dist:
            return u[0] * scale, u[1] * scale**2
        if give_mean and indices is None and kwargs.get("dataloader") is None:
            keys = [self.get_setup_arg("batch_key"), *(self.get_setup_arg("categorical_covariate_keys") or [])]
            noted = self._mdata if adata is None else adata
            noted = noted if modalities_of(noted) else self._validate_anndata(adata)
            note_embedding(noted, u * scale, [key for key in keys if key], self._knows_time)
        return u * scale

    get_feature_correlation_matrix = _one_modality_only(RNASeqMixin.get_feature_correlation_matrix)
    get_importance_weights = _one_modality_only(RNASeqMixin.get_importance_weights)
    get_latent_library_size = _one_modality_only(RNASeqMixin.get_latent_library_size)
    posterior_predictive_sample = _one_modality_only(RNASeqMixin.posterior_predictive_sample)

    @_one_modality_only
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

    @_one_modality_only
    def get_likelihood_parameters(
        self,
        adata: AnnData | None = None,
        indices: Any = None,
        n_samples: int = 1,
        give_mean: bool = False,
        **kwargs: Any,
    ) -> dict[str, np.ndarray]:
        """Return each cell's ``mean`` and, for the negative binomial, ``dispersions``, as scVI does."""
        if self.module.likelihood_types[0].has_dispersion:
            return super().get_likelihood_parameters(adata, indices, n_samples, give_mean, **kwargs)
        # scvi-tools' method fails without dispersions.
        options = {"library_size": "latent", "n_samples": n_samples, "return_mean": give_mean, "return_numpy": True}
        return {"mean": self.get_normalized_expression(adata, indices, **options, **kwargs)}

    @_one_modality_only
    def differential_expression(self, adata: AnnData | None = None, *args: Any, **kwargs: Any) -> pd.DataFrame:
        """Compare groups of cells, as :meth:`scvi.model.SCVI.differential_expression` does. It reads in backed data."""
        return super().differential_expression(in_memory(self._require_data(adata)), *args, **kwargs)

    @_one_modality_only
    def minify_adata(self, *args: Any, **kwargs: Any) -> None:
        """Replace the data by its posteriors, as :meth:`scvi.model.SCVI.minify_adata` does. It reads in backed data."""
        self.adata = self._validate_anndata(in_memory(self._require_data()))
        super().minify_adata(*args, **kwargs)

    @staticmethod
    def prepare_query_mudata(*args: Any, **kwargs: Any) -> NoReturn:
        """Refuse to pad a MuData with zeros. :func:`flatscvi.tl.map_query` imputes what a query lacks."""
        raise ValueError("A MuData is not padded. `tl.map_query` takes it as it is, whatever features it lacks.")

    @classmethod
    def load_query_data(cls, adata: AnnData, reference_model: Any, **kwargs: Any) -> Self:
        """Extend a reference to new batches, as scArches does.

        Parameters
        ----------
        adata
            The query cells. A MuData may lack a modality, but none of the features of one that it has.
        reference_model
            A trained model, or its folder.
        **kwargs
            Arguments of :meth:`scvi.model.SCVI.load_query_data`.

        Returns
        -------
        A model of the query, with the reference's weights frozen. Train it briefly.
        """
        if isinstance(reference_model, str | os.PathLike):
            saved = check_format(reference_model := str(reference_model))
        else:
            saved = vars(reference_model)
        if modalities_of(adata):
            adata = cls._for_model(adata, saved)
        with alone():
            model = super().load_query_data(adata, reference_model, **kwargs)
        model.history_ = None
        model._after_loading()
        return model

    @property
    def alpha(self) -> float:
        """The scale of the metric, M ≈ αI. It is learned, or at λ = 0 the mean eigenvalue over training cells."""
        return self.module.log_alpha.exp().item()

    def _metrics[Result](
        self,
        summarise: Callable[[Tensor], Result],
        adata: AnnData | None,
        indices: Any,
        z: Any = None,
        transform_batch: Any = None,
        dtype: torch.dtype = torch.float32,
    ) -> tuple[int, Iterator[Result]]:
        """Return the number of points, and what ``summarise`` makes of each chunk's modalities × cells × d × d."""
        if z is None:
            adata = self._validate_anndata(adata)
            z, covariates = self.get_latent_representation(adata, indices), self._covariates(adata, indices)
            if transform_batch is not None:
                covariates[BATCH] = self._context(len(z), transform_batch)[BATCH]
        elif adata is not None or indices is not None:
            raise ValueError("Give either `z` or cells (`adata`, `indices`), not both.")
        else:
            z = points(z, self.module.n_latent)
            covariates = self._context(len(z), transform_batch)

        def of(chunk: tuple) -> Result:
            _, module, own, context = chunk
            return summarise(module.metrics(own, context).cpu())

        n_chunks = ceil(len(z) / self._chunk_cells(self.module.n_latent))
        return len(z), in_threads(of, self._in_chunks(z, covariates, dtype, self.module.n_latent), n_chunks)

    @torch.no_grad()
    def get_pullback_metric(
        self, adata: AnnData | None = None, indices: Any = None, *, z: Any = None, transform_batch: Any = None
    ) -> np.ndarray:
        """Return the pullback metric (Eq. 16) at the reference library size.

        Parameters
        ----------
        adata, indices
            The cells, each taken at its posterior mean with its own batch and covariates. By default all.
        z
            Latent points instead of cells.
        transform_batch
            Take the metric in this batch.

        Returns
        -------
        Cells × d × d, in float64.
        """
        n_cells, metrics = self._metrics(lambda m: m.sum(dim=0), adata, indices, z, transform_batch, torch.float64)
        d = self.module.n_latent
        fits_in_memory((n_cells, d, d), 16, "Choose cells with `indices`, or summarise them with `get_geometry`.")
        return torch.cat([torch.empty(0, d, d, dtype=torch.float64), *metrics]).numpy()

    @torch.no_grad()
    def get_geometry(self, adata: AnnData | None = None, indices: Any = None) -> pd.DataFrame:
        """Return how flat the space is at each cell.

        Parameters
        ----------
        adata, indices
            The cells. By default all of the model's data.

        Returns
        -------
        A row per cell, with

        - ``vor``: squared distance from the training cells' mean metric (Eq. 39); 0 if flat.
        - ``magnification_factor``: √det M (Eq. 38).
        - ``relative_magnification_factor``: √det (M/α); 1 if flat.
        - ``condition_number``: M's largest eigenvalue over its smallest; 1 if flat.
        """
        adata = self._validate_anndata(adata)
        mean, alpha = self.module.mean_metric.cpu(), self.alpha
        parts = list(self._metrics(lambda m: geometry.metric_statistics(m.sum(dim=0), mean, alpha), adata, indices)[1])
        columns = {name: torch.cat([part[name] for part in parts]).numpy() for name in parts[0]}
        return pd.DataFrame(columns, index=adata.obs_names[positions(indices, adata.obs_names)])

    @torch.no_grad()
    def get_modality_shares(self, adata: AnnData | None = None, indices: Any = None) -> pd.DataFrame:
        """Return how much each modality helps to tell a cell's state from the states around it.

        Parameters
        ----------
        adata, indices
            The cells. By default all of the model's data.

        Returns
        -------
        Cells × modalities: each one's share of the trace of the metric, at its typical depth. Rows sum to 1.
        """
        adata = self._validate_anndata(adata)
        traces = torch.cat(list(self._metrics(lambda m: torch.einsum("mcii->cm", m), adata, indices)[1]))
        cells = adata.obs_names[positions(indices, adata.obs_names)]
        return pd.DataFrame((traces / traces.sum(dim=1, keepdim=True)).numpy(), cells, list(self.modalities) or ["rna"])

    def _geodesics(
        self, z_start: Any, z_end: Any, n_points: int, transform_batch: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        d, n_points = self.module.n_latent, whole("n_points", n_points, 2)
        start, end = points(z_start, d, "z_start"), points(z_end, d, "z_end")
        if len(start) != len(end):
            raise ValueError(f"Geodesics join pairs, but `z_start` has {len(start)} points and `z_end` {len(end)}.")
        fits_in_memory((len(start), n_points, d), 8, "Ask for fewer pairs at a time.")
        curves, lengths = np.empty((len(start), n_points, d)), np.empty(len(start))
        with torch.inference_mode(False), torch.no_grad():
            module = deepcopy(self.module).float().requires_grad_(False)

            def embed(z: Tensor) -> Tensor:
                return module.isometry(z, self._context(len(z), transform_batch))

            def metric(z: Tensor) -> Tensor:
                return module.metric(z, self._context(len(z), transform_batch))

            for rows, _, ends, _ in self._in_chunks(np.stack([start, end], axis=1), {}, torch.float32, n_points):
                found = geometry.geodesic(embed, metric, ends[:, 0], ends[:, 1], n_points)
                curves[rows], lengths[rows] = found.cpu().numpy(), geometry.curve_length(embed, found).cpu().numpy()
        return curves, lengths

    def get_geodesic(self, z_start: Any, z_end: Any, n_points: int = 17, transform_batch: Any = None) -> np.ndarray:
        """Find the shortest curve under the metric between each pair of points.

        Parameters
        ----------
        z_start, z_end
            The pairs' ends, each pairs × d.
        n_points
            Points along a curve, with its ends.
        transform_batch
            The batch whose metric to use. By default the largest.

        Returns
        -------
        The curves, pairs × ``n_points`` × d.
        """
        return self._geodesics(z_start, z_end, n_points, transform_batch)[0]

    def get_geodesic_distance(
        self, z_start: Any, z_end: Any, n_points: int = 17, transform_batch: Any = None
    ) -> np.ndarray:
        """Measure the shortest curve under the metric between each pair of points (Eq. 13).

        Parameters
        ----------
        z_start, z_end, n_points, transform_batch
            As in :meth:`get_geodesic`.

        Returns
        -------
        A length for each pair. In a flat space it is √α times their Euclidean distance.
        """
        return self._geodesics(z_start, z_end, n_points, transform_batch)[1]

    def get_flatness_summary(
        self, adata: AnnData | None = None, n_cells: int = 2000, n_pairs: int = 200, seed: int | None = 0
    ) -> pd.Series:
        """Summarise how Euclidean the space is, on random cells and random pairs of them.

        Parameters
        ----------
        adata
            The cells. By default the model's data.
        n_cells, n_pairs
            How many cells to take the metric at, and how many pairs to join by geodesics.
        seed
            Seed of their choice.

        Returns
        -------
        The mean ``vor`` and the medians of :meth:`get_geometry`'s other columns; ``geodesic_spearman``, the rank
        correlation of geodesic with Euclidean distance; and ``geodesic_ratio``, the median of geodesic distance over
        √α × Euclidean distance. A flat space has a VoR of 0, and 1 for all but the plain magnification factor.
        """
        adata, rng = self._validate_anndata(adata), np.random.default_rng(seed)
        cells = np.sort(rng.permutation(adata.n_obs)[: whole("n_cells", n_cells, 2)])
        table, z = self.get_geometry(adata, cells), self.get_latent_representation(adata, cells)
        first = rng.integers(len(z), size=whole("n_pairs", n_pairs, 2))
        start, end = z[first], z[(first + rng.integers(1, len(z), size=n_pairs)) % len(z)]
        curved, straight = self.get_geodesic_distance(start, end), np.linalg.norm(end - start, axis=1)
        summary = table.median()
        summary["vor"] = table["vor"].mean()
        summary["geodesic_spearman"] = spearmanr(curved, straight).statistic
        summary["geodesic_ratio"] = np.median(curved[straight > 0] / straight[straight > 0]) / np.sqrt(self.alpha)
        return summary
