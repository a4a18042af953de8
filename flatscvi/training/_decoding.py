"""Going between counts and latent points, for our own models and for scvi-tools'."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from scipy import sparse
from scvi import REGISTRY_KEYS
from torch import Tensor

from flatscvi._checks import as_list, fits_in_memory, one_of, points, positions
from flatscvi._counts import by_rows, chunks
from flatscvi._progress import if_slow
from flatscvi.experiment import Modality, read_modalities
from flatscvi.training._loader import read_covariates

BATCH = REGISTRY_KEYS.BATCH_KEY
CHUNK_VALUES = 2**19  # in the largest tensor of a chunk: small enough to stay in the CPU's cache

Covariates = dict[str, Tensor]


class Decoding:
    """Most of a :class:`~flatscvi.experiment.Decoder`, for a class that has the members of an scvi-tools model.

    Its module has the buffers ``library_size`` and ``posterior_variance``, and the methods ``reference_covariates``,
    ``encode``, ``proportions``, ``draw`` and, for velocities, ``mean_velocity``. The last three are of one modality.
    """

    module: Any
    device: Any
    registry_: Any
    summary_stats: Any
    get_anndata_manager: Any
    get_setup_arg: Any
    get_state_registry: Any
    get_var_names: Any
    _require_trained: Any
    _validate_anndata: Any

    def _covariates(self, adata: AnnData | None, indices: Any) -> dict[str, Tensor]:
        """Return cells' batches, labels and covariates, on the model's device."""
        adata = self._validate_anndata(adata)
        covariates = read_covariates(
            self.get_anndata_manager(adata, required=True), positions(indices, adata.obs_names)
        )
        return {key: values.to(self.device) for key, values in covariates.items()}

    @property
    def n_latent(self) -> int:
        """The dimension of the latent space."""
        return self.module.n_latent

    @property
    def is_corrected(self) -> bool:
        """Whether the model corrects for batches or covariates."""
        keys = ("categorical_covariate_keys", "continuous_covariate_keys")
        return len(self.batches) > 1 or any(map(self.get_setup_arg, keys))

    @property
    def batches(self) -> list:
        """The batches that the model knows."""
        return self.get_state_registry(BATCH).categorical_mapping.tolist()

    @property
    def encodes_covariates(self) -> bool:
        """Whether a cell's latent point depends on its batch and covariates as well as on its counts."""
        return self.module.encode_covariates

    @property
    def reference_library_size(self) -> float:
        """The median total count of the training cells, in the first modality."""
        return self.module.library_size.view(-1)[0].item()

    @property
    def reference_library_sizes(self) -> dict[str, float]:
        """The same for each of the :attr:`modalities`."""
        return dict(zip(self.modalities, self.module.library_size.view(-1).tolist(), strict=False))

    @property
    def modalities(self) -> dict[str, Modality]:
        """Those of the MuData that the model was set up with, by name. Without one it is empty."""
        state = self.registry_["field_registries"][REGISTRY_KEYS.X_KEY]["state_registry"]
        return read_modalities(state.get("modalities"))

    def _modality(self, name: str | None) -> tuple[int, Modality]:
        """Return a modality, by default the first, with its number."""
        known = self.modalities or {None: Modality("", "rna", None, 0, self.summary_stats.n_vars)}  # type: ignore[dict-item]
        if name is not None:
            one_of("modality", name, list(self.modalities), "They are those of `setup_mudata`.")
        number = 0 if name is None else list(known).index(name)
        return number, list(known.values())[number]

    @torch.no_grad()
    def encode(self, counts: Any, covariates_of: Any = None, modality: str | None = None) -> np.ndarray:
        """Encode a matrix of counts.

        Parameters
        ----------
        counts
            Cells × the model's genes, dense or sparse. Several modalities are side by side, in their order.
        covariates_of
            As in :meth:`decode`. It matters only if the encoder sees covariates.
        modality
            The counts are of this modality alone.

        Returns
        -------
        Latent points, cells × d.
        """
        n_vars = self.summary_stats.n_vars
        span = slice(0, n_vars) if modality is None else self._modality(modality)[1].span
        if counts.shape[1] != span.stop - span.start:
            raise ValueError(f"The model has {span.stop - span.start:,} genes, and the counts {counts.shape[1]:,}.")
        if counts.shape[1] < n_vars:
            own = sparse.csr_matrix(counts)
            counts = sparse.csr_matrix((own.data, own.indices + span.start, own.indptr), (own.shape[0], n_vars))
        covariates, codes = self._context(counts.shape[0], covariates_of=covariates_of), []
        for rows, block in chunks(by_rows(counts)):
            x = torch.from_numpy(block.toarray()).to(self.module.library_size)
            codes.append(self.module.encode(x, {key: values[rows] for key, values in covariates.items()}))
        return torch.cat(codes).cpu().numpy()

    def _context(self, n_cells: int, transform_batch: Any = None, covariates_of: Any = None) -> Covariates:
        self._require_trained()
        if covariates_of is None:
            covariates = self.module.reference_covariates(n_cells)
        else:
            covariates = self._covariates(None, covariates_of)
            if len(covariates[BATCH]) != n_cells:
                raise ValueError(f"`covariates_of` selects {len(covariates[BATCH])} cells for {n_cells} points.")
        if transform_batch is not None:
            batches, asked = self.batches, as_list(transform_batch)
            for batch in dict.fromkeys(asked) or [asked]:
                one_of("transform_batch", batch, batches)
            codes = np.resize(pd.Index(batches).get_indexer(asked), (n_cells, 1))
            covariates[BATCH] = torch.from_numpy(codes).to(covariates[BATCH])
        return covariates

    def batch_codes(self, n_cells: int, transform_batch: Any = None, covariates_of: Any = None) -> np.ndarray:
        """Return the place in :attr:`batches` of the batch that each of some points is decoded in."""
        return self._context(n_cells, transform_batch, covariates_of)[BATCH][:, 0].cpu().numpy()

    def _chunk_cells(self, values_per_gene: int) -> int:
        return max(1, CHUNK_VALUES // (values_per_gene * self.summary_stats.n_vars))

    def _in_chunks(
        self, z: np.ndarray, covariates: Covariates, dtype: torch.dtype, values_per_gene: int = 1
    ) -> Iterator[tuple[slice, Any, Tensor, Covariates]]:
        module = self.module if self.module.library_size.dtype == dtype else deepcopy(self.module).to(dtype)
        step = self._chunk_cells(values_per_gene)
        for start in if_slow(range(0, len(z), step), "Decoding"):
            rows = slice(start, start + step)
            chunk = torch.tensor(z[rows], dtype=dtype, device=self.device)
            yield rows, module, chunk, {key: values[rows] for key, values in covariates.items()}

    @torch.no_grad()
    def decode(
        self,
        z: np.ndarray,
        library_size: float | np.ndarray | None = None,
        transform_batch: Any = None,
        sample_counts: bool = False,
        seed: int | np.random.Generator | None = 0,
        covariates_of: Any = None,
        posterior_spread: bool = False,
        log_fold_change: np.ndarray | None = None,
        modality: str | None = None,
    ) -> np.ndarray:
        """Decode latent points into expression.

        Parameters
        ----------
        z
            Latent points, cells × d. Float64 points are decoded in float64.
        library_size
            Total count, one for all cells or one each. By default :attr:`reference_library_size`.
        transform_batch
            The batch to decode in, by default the largest. A list of batches is dealt out to the points in turn.
        sample_counts
            Draw counts from the likelihood instead of returning its means.
        seed
            Seed of the draws.
        covariates_of
            For each point, a cell of the model's data whose batch and covariates to use.
        posterior_spread
            Treat the points as posterior means, and draw each cell's state around its point with the training cells'
            mean posterior variance. Means alone vary less than the cells that they stand for.
        log_fold_change
            Change each gene's mean by this, such as one of :attr:`time_residuals`. Totals stay as they are.
        modality
            Which of the :attr:`modalities` to decode, by default the first.

        Returns
        -------
        Mean or sampled counts, cells × genes.

        Examples
        --------
        >>> means = vae.decode(adata.obsm["X_flatscvi"][:2], library_size=1000)
        >>> means.sum(axis=1).round().tolist()
        [1000.0, 1000.0]
        """
        precise = getattr(z, "dtype", None) in (np.float64, torch.float64)
        z = points(z, self.module.n_latent)
        covariates, rng = self._context(len(z), transform_batch, covariates_of), np.random.default_rng(seed)
        if posterior_spread:
            z = z + self.module.posterior_variance.sqrt().cpu().numpy() * rng.normal(size=z.shape)
        number, one = self._modality(modality)
        usual = self.module.library_size.view(-1)[number].item()
        sizes = np.asarray(usual if library_size is None else library_size, dtype=float).ravel()
        if len(sizes) not in (1, len(z)) or not (np.isfinite(sizes) & (sizes > 0)).all():
            raise ValueError("`library_size` must be one positive number, or one for each cell.")
        sizes, shape = np.broadcast_to(sizes, len(z)), (len(z), one.stop - one.start)
        fits_in_memory(shape, 8 if precise else 4, "Decode fewer cells at a time.")
        result = np.empty(shape, np.float64 if precise else np.float32)
        for rows, module, chunk, context in self._in_chunks(z, covariates, torch.float64 if precise else torch.float32):
            mean = module.proportions(chunk, context, number).cpu().numpy()
            if log_fold_change is not None:
                mean *= np.exp(log_fold_change)
                mean /= mean.sum(axis=1, keepdims=True)
            mean = mean * sizes[rows, None]
            result[rows] = module.draw(chunk, context, mean, rng, number) if sample_counts else mean
        return result

    @torch.no_grad()
    def decode_velocity(
        self,
        z: np.ndarray,
        velocity: np.ndarray,
        gene_list: Any = None,
        covariates_of: Any = None,
        modality: str | None = None,
    ) -> np.ndarray:
        """Turn latent velocities into rates of change of genes.

        Parameters
        ----------
        z, velocity
            Latent points and their velocities, each cells × d.
        gene_list
            By default all genes.
        covariates_of, modality
            As in :meth:`decode`.

        Returns
        -------
        Cells × genes: how fast each mean count changes, at the reference library size.
        """
        z, velocity = points(z, self.module.n_latent), points(velocity, self.module.n_latent, "velocity")
        number, one = self._modality(modality)
        genes = positions(gene_list, one.features(self.get_var_names()), "genes")
        fits_in_memory((len(z), len(genes)), 4, "Choose fewer cells with `indices`, or fewer genes with `gene_list`.")
        result = np.empty((len(z), len(genes)), np.float32)
        covariates = self._context(len(z), covariates_of=covariates_of)
        for rows, module, chunk, context in self._in_chunks(z, covariates, torch.float32):
            change = module.mean_velocity(chunk, context, torch.tensor(velocity[rows]).to(chunk), number)
            change.cpu().numpy().take(genes, axis=1, out=result[rows], mode="clip")  # other modes copy
        return result
