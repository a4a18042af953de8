"""The standard embryoid body benchmark: W1 at each left-out time, beside torchcfm's OT-CFM."""

from itertools import islice

import numpy as np
import torch
from common import cached, data_path, quiet
from fitting import as_cells, fit_flow
from peers import torchcfm_training

from flatscvi import metrics

SETTINGS = {
    "default": {},
    "linear": {"interpolation": "linear"},
    "spline": {"interpolation": "spline"},
    "balanced spline": {"interpolation": "spline", "unbalanced": False},
    "torchcfm": None,
}
TORCHCFM_STEPS = 1000


def load() -> tuple[np.ndarray, np.ndarray]:
    data = np.load(data_path("eb_pca5_full.npz"))
    return data["pcs"], np.unique(data["sample_labels"], return_inverse=True)[1]


def scores(settings: dict | None, seed: int) -> list[float]:
    (z, time), found = load(), []
    for held in (1, 2, 3):
        kept = time != held
        if settings is None:
            np.random.seed(torch.manual_seed(seed).initial_seed())
            push = next(islice(torchcfm_training(z[kept], time[kept]), TORCHCFM_STEPS, None))
        else:
            push = fit_flow(as_cells(z[kept], time[kept]), model=settings, seed=seed).transport
        found.append(metrics.wasserstein(push(z[time == held - 1], held - 1, held), z[time == held], p=1))
    return found


if __name__ == "__main__":
    quiet()
    for name, settings in SETTINGS.items():
        table = np.array(
            [cached(f"eb_{name}_{seed}", lambda s=settings, seed=seed: scores(s, seed)) for seed in range(3)]
        )
        print(
            f"{name}: W1 {table.mean():.3f} ± {table.mean(axis=1).std(ddof=1):.3f}, folds {table.mean(axis=0).round(3)}"
        )
