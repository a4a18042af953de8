"""The formats of saved models, and the step from each to the next."""

import os
from pathlib import Path
from typing import Any

from flatscvi._scvi import saved_attributes

FORMAT_VERSION = 4

# Format 1 saved no settings. Those that its releases had keep their values, and the rest are format 2's first, since
# fates come from the saved cells. They must never change.
_FORMAT_1_SETTINGS = {
    "score_noise": 0.1,
    "min_steps": 12,
    "tolerance": 1e-5,
    "thin_cells": 100,
    "min_pool": 2000,
    "diffusion": 0.25,
    "least_blur": 0.25,
    "sinkhorn_rounds": 50,
    "negligible": 0.0001,
    "cell_neighbours": 10,
    "plan_entries": 8_000_000,
    "min_landmarks": 250,
    "max_landmarks": 1500,
    "pilots": 256,
    "pilot_rank": 4,
    "regions": 32,
    "min_group_cells": 5,
    "max_parts": 30,
    "part_cells": 6,
    "separation": 4.0,
    "bridge": 0.65,
    "bridge_cells": 20,
    "prior_cells": 10,
    "prior_spread": 2.0,
    "least_spread": 0.1,
    "price_of_growth": 0.03,
    "reach": 3,
    "far_moves": 4.0,
    "far_spacings": 2.0,
    "distinct": 0.75,
    "room": 1 / 3,
    "n_shifts": 3,
    "shift_gain": 2.0,
    "least_route": 0.3,
    "main_route": 0.3,
    "least_growth": 0.1,
    "least_prior": 0.001,
    "widest_prior": 0.7,
}


def _add_settings(model: Any) -> None:
    if hasattr(model, "settings_"):  # the other models' answers depend only on their arguments and weights
        model.settings_ = dict(_FORMAT_1_SETTINGS)


def _keep_counts_and_pace(model: Any) -> None:
    if hasattr(model, "scales_counts_"):  # these encoders were trained on counts at their own depth
        model.scales_counts_ = False
    if hasattr(model, "settings_"):  # all cells kept one pace, and these are format 3's first for going beyond the end
        model.settings_ |= {"widest_pace": 0.0, "damping": 0.5}


def _add_clone_settings(model: Any) -> None:
    if hasattr(model, "settings_"):  # format 4's first, for barcodes that `tl.score_fates` is given later
        model.settings_ |= {"clone_cells": 8, "kin_cells": 60_000, "particles": 24, "neighbourhoods": (4, 16, 64, 256)}
        model.settings_ |= {"tuning_clones": 1000, "least_evidence": 6.0, "least_clones": 2.0, "least_explained": 0.6}
        model.settings_ |= {"trace": 0.02, "velocity_tolerance": model.settings_["tolerance"]}


_MIGRATIONS = {1: _add_settings, 2: _keep_counts_and_pace, 3: _add_clone_settings}


def check_format(folder: str | os.PathLike, prefix: str | None = None, url: str | None = None) -> dict[str, Any]:
    """Return a saved model's attributes. Refuse a damaged one, or one that a newer release saved."""
    path = Path(folder, f"{prefix or ''}model.pt")
    if url is None and not path.exists():
        raise ValueError(f"{path} does not exist. Give the folder that `save` wrote.")
    try:
        saved = saved_attributes(folder, prefix, url)
    except Exception as error:  # zipfile, pickle and PyTorch each have their own errors for a cut-off file
        raise ValueError(f"{path} is damaged or cut off ({error}). Copy it again, or train the model again.") from error
    if (version := saved.get("format_version_", 0)) > FORMAT_VERSION:
        raise ValueError(
            f"{folder} was saved in format {version} by a newer flatscvi, and this one reads up to format "
            f"{FORMAT_VERSION}. Upgrade flatscvi."
        )
    return saved


def migrate(model: Any) -> None:
    """Bring a model that has just been read to the present format."""
    while model.format_version_ < FORMAT_VERSION:
        _MIGRATIONS[model.format_version_](model)
        model.format_version_ += 1
