"""One modality of a joint model, as a decoder of its own."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from flatscvi import _keys
from flatscvi._checks import one_of
from flatscvi.experiment._modalities import Modality, part_for
from flatscvi.experiment._protocols import Decoder


class OneModality:
    """A :class:`Decoder` whose genes are one modality's features. What all modalities share is the model's."""

    readout = None

    def __init__(self, vae: Any, modality: Modality) -> None:
        self._vae, self.modality = vae, modality
        self.reference_library_size = vae.reference_library_sizes[modality.name]
        self.time_residuals = {label: values[modality.span] for label, values in vae.time_residuals.items()}
        self.decode, self.decode_velocity, self.encode = (
            partial(method, modality=modality.name) for method in (vae.decode, vae.decode_velocity, vae.encode)
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._vae, name)

    def get_var_names(self) -> np.ndarray:
        """Return the modality's features, in order."""
        return self.modality.features(self._vae.get_var_names()).to_numpy()

    def get_setup_arg(self, setup_arg: str) -> Any:
        """Return an argument of the set-up, with this modality's layer."""
        return self.modality.layer if setup_arg == "layer" else self._vae.get_setup_arg(setup_arg)

    def part_of(self, data: AnnData | None) -> AnnData | None:
        """Return this modality of some data, if it has it."""
        return part_for(data, self.modality.name, self._vae.modalities.values(), self._vae.get_var_names())

    @cached_property
    def adata(self) -> AnnData | None:
        """The model's data, cut to this modality."""
        if (whole := self._vae.adata) is None:
            return None
        var, uns = pd.DataFrame(index=self.get_var_names()), {_keys.MODALITY: self.modality.name}
        return AnnData(whole.X[:, self.modality.span], whole.obs, var, uns)


def narrowed(vae: Decoder, name: str | None) -> Any:
    """Return a model as the decoder of one modality, by default its first."""
    if not vae.modalities and name is not None:
        raise ValueError("This model has no modalities. Set it up with `setup_mudata` to use `modality`.")
    if not vae.modalities:
        return vae
    one_of("modality", name := name or next(iter(vae.modalities)), list(vae.modalities))
    return OneModality(vae, vae.modalities[name])
