"""The geodesic autoencoder on AnnData."""

from typing import Any

import numpy as np
import torch
from anndata import AnnData
from scvi import REGISTRY_KEYS

from flatscvi._checks import whole
from flatscvi.baselines._module import GeodesicAEModule
from flatscvi.baselines._trainingplan import GeodesicTrainingPlan
from flatscvi.training import CellLoader, CountModel


class GeodesicAE(CountModel):
    """The geodesic autoencoder of Huguet et al. (2022): latent distances match diffusion distances.

    It is set up, trained, decoded and saved like :class:`~flatscvi.FlatSCVI`. It models log-normalised counts without
    noise, so :meth:`decode` turns its output into proportions and samples Poisson counts. It has no batch correction.

    Parameters
    ----------
    adata
        Raw counts, registered with :meth:`setup_anndata`.
    n_hidden, n_latent
        Width of the hidden layers, and dimension of the latent space.
    registry
        Passed by :meth:`load`.
    """

    _default_batch_size = staticmethod(lambda n_cells: 256)

    def __init__(
        self, adata: AnnData | None = None, n_hidden: int = 256, n_latent: int = 10, registry: dict | None = None
    ) -> None:
        super().__init__(adata, registry)
        if self.modalities:
            raise ValueError("GeodesicAE is for RNA only. Set up that modality alone, with `setup_anndata`.")
        for key in ("batch_key", "categorical_covariate_keys", "continuous_covariate_keys"):
            if self.get_setup_arg(key):
                raise ValueError(f"GeodesicAE has no batch correction. Set the data up without `{key}`.")
        self.module = GeodesicAEModule(
            self.summary_stats.n_vars, whole("n_hidden", n_hidden), whole("n_latent", n_latent)
        )
        self._model_summary_string = f"GeodesicAE model with n_hidden: {n_hidden}, n_latent: {n_latent}."
        self.init_params_ = self._get_init_params(locals())

    def _make_plan(self, cells: CellLoader, plan_kwargs: dict) -> GeodesicTrainingPlan:
        if self.module.library_size == 0:
            self.module.library_size.copy_(cells.sample(self.device)[0].library_size.quantile(0.5))
        return GeodesicTrainingPlan(self.module, cells, **plan_kwargs)

    @torch.no_grad()
    def get_latent_representation(
        self, adata: AnnData | None = None, indices: Any = None, batch_size: int = 1024
    ) -> np.ndarray:
        """Encode cells.

        Parameters
        ----------
        adata, indices
            The cells. By default all of the model's data.
        batch_size
            Cells encoded at a time.

        Returns
        -------
        The codes, cells × d.
        """
        self._require_trained()
        loader = self._make_data_loader(self._validate_anndata(adata), indices, batch_size)
        codes = [self.module.encode(batch[REGISTRY_KEYS.X_KEY].to(self.device), {}) for batch in loader]
        return torch.cat(codes).cpu().numpy()
