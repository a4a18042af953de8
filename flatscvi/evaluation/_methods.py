"""Predictions of a representation and a flow, trained on one fold."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import scvi
from anndata import AnnData

from flatscvi import _keys
from flatscvi._checks import one_of
from flatscvi._scvi import release
from flatscvi.baselines import GeodesicAE
from flatscvi.evaluation._baselines import BASELINES
from flatscvi.evaluation._folds import Fold, Target
from flatscvi.evaluation._scorer import LEVEL, N_CELLS, Prediction
from flatscvi.experiment import Decoder, Join
from flatscvi.flow import LatentFlowModel
from flatscvi.lineage import Flow
from flatscvi.prediction import Members, Panel, PredictedCells, Trend
from flatscvi.vae import FlatSCVI

_MODELS: dict[str, dict] = {
    "flat": {},
    "nbvae": {"vae": {"flatness_weight": 0}},
    "geodesic_ae": {"model": "geodesic_ae"},
}
METHODS = (*_MODELS, *BASELINES)
SETTINGS = ("model", "vae", "vae_train", "flow", "flow_train")


def read_methods(methods: Sequence[str | Mapping[str, Mapping]] | Mapping[str, Mapping]) -> dict[str, dict | None]:
    """Return each method's settings by name: None for one that needs no model."""
    found: dict[str, dict | None] = {}
    for entry in [methods] if isinstance(methods, str | Mapping) else methods:
        if isinstance(entry, str):
            one_of("methods", entry, METHODS, "Give your own settings as {'name': {'vae': {...}, 'flow': {...}}}.")
            found[entry] = _MODELS.get(entry)
            continue
        for name, settings in entry.items():
            for key in settings:
                one_of(f"methods[{name!r}]", key, SETTINGS)
            one_of("model", settings.get("model", "flat"), ["flat", "geodesic_ae"])
            found[name] = _MODELS.get(name, {}) | dict(settings)
    if not found:
        raise ValueError("`methods` is empty.")
    return found


def representation_key(seed: int, settings: dict) -> str:
    """Return what two methods have in common if they can share a representation."""
    return repr([seed] + [settings.get(name) for name in ("model", "vae", "vae_train")])


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    before, scvi.settings.seed = scvi.settings.seed, seed
    try:
        yield
    finally:
        scvi.settings.seed = before


class Trainer:
    """Trains the models of one fold and seed. Methods that differ only in their flow share a representation.

    ``trained`` keeps the representations. Under the paper's protocol they see every cell, so folds can share it too.
    """

    def __init__(self, fold: Fold, seed: int, trained: dict[str, tuple[Decoder, np.ndarray]]) -> None:
        self.fold, self.seed, self._representations = fold, seed, trained

    def representation(self, settings: dict) -> tuple[Decoder, np.ndarray]:
        """Return the trained model, and its embedding of all the fold's cells."""
        key = representation_key(self.seed, settings)
        if key not in self._representations:
            fold, is_flat = self.fold, settings.get("model", "flat") == "flat"
            cls, adata = FlatSCVI if is_flat else GeodesicAE, fold.as_anndata(fold.seen)
            with _seeded(self.seed):
                cls.setup_anndata(adata, time_key=_keys.TIME, **fold.study.vae_keys if is_flat else {})
                model = cls(adata, **settings.get("vae", {}))
                model.train(**fold.study.train_kwargs | settings.get("vae_train", {}))
            release(model)
            embedding = model.encode(fold.counts)  # left-out cells may be of batches that the model doesn't know
            embedding[fold.seen] = model.get_latent_representation()
            self._representations[key] = model, embedding
        return self._representations[key]

    def predict(self, settings: dict) -> dict[str, Prediction]:
        """Train both models, and return their prediction for each target."""
        fold, (model, embedding) = self.fold, self.representation(settings)
        adata = AnnData(obs=fold.obs.iloc[fold.training].copy(), obsm={_keys.LATENT: embedding[fold.training]})
        with _seeded(self.seed):
            LatentFlowModel.setup_anndata(adata, _keys.TIME, **fold.study.flow_keys, allow_confounded_batches=True)
            flow = LatentFlowModel(adata, **settings.get("flow", {}))
            flow.train(**fold.study.train_kwargs | settings.get("flow_train", {}))
        release(flow)
        return {target.name: self._predict(model, embedding, flow, target) for target in fold.targets}

    def _predict(self, model: Decoder, embedding: np.ndarray, flow: Flow, target: Target) -> Prediction:
        """Ask as a user would who wants the left-out sample: in its batches, as far as the model knows them."""
        fold, experiment = self.fold, flow.experiment
        panel, course = Panel(Join(experiment, None, model, target.modality), None), experiment.course(target.condition)
        time, key = min(fold.time, course.horizon), fold.study.vae_keys["batch_key"]
        labels: Any = [] if key is None else np.random.default_rng(0).permutation(fold.obs[key].to_numpy()[target.held])
        known = set(model.batches)
        batches = [label for label in labels[:N_CELLS] if label in known] or None

        options = {"group": target.group, "start_time": None if fold.strict else target.start, "extrapolate": True}
        cells = PredictedCells(flow, time, target.condition, n_cells=N_CELLS, seed=self.seed, **options)
        members = Members(course, experiment.in_group(target.group).astype(float))
        trend = Trend(flow.dynamics, panel, members, n_cells=N_CELLS, transform_batch=batches, seed=self.seed)
        band = None
        if trend.has_intervals and time == fold.time:
            band = np.concatenate(trend.band(np.array([time]), LEVEL))
        return Prediction(
            partial(cells.counts, panel, transform_batch=batches), latent=cells.z, embedding=embedding, band=band
        )
