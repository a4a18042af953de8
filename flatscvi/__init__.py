"""Flat latent spaces and optimal-transport flows for single-cell RNA-seq time courses."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flatscvi import baselines, datasets, metrics, pl, pp, tl
    from flatscvi.flow import LatentFlowModel
    from flatscvi.vae import FlatSCVI

__all__ = ["FlatSCVI", "LatentFlowModel", "baselines", "datasets", "metrics", "pl", "pp", "tl"]

_MODELS = {"FlatSCVI": "vae", "LatentFlowModel": "flow"}


def __getattr__(name: str) -> Any:
    # Importing scvi-tools takes seconds, and `flatscvi --help` must not wait for it.
    if name in _MODELS:
        return getattr(import_module(f"flatscvi.{_MODELS[name]}"), name)
    if name in __all__:
        return import_module(f"flatscvi.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("flatscvi")
    raise AttributeError(f"module 'flatscvi' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
