"""The formats of saved models, and the step from each to the next."""

import os
from typing import Any

from flatscvi._scvi import saved_attributes

FORMAT_VERSION = 2

# Format 1 did not save its settings. These are the values that its releases had; they must never change.
_FORMAT_1_SETTINGS = {
    "score_noise": 0.1,
    "min_steps": 12,
    "tolerance": 1e-5,
    "min_pool": 2000,
    "min_group_cells": 5,
    "diffusion": 1.0,
    "max_landmarks": 2000,
    "paths_per_interval": 16_000,
    "paths_per_arm": 192_000,
    "path_neighbours": 3,
    "cell_neighbours": 10,
    "balancing_rounds": 10,
}


def _add_settings(model: Any) -> None:
    if hasattr(model, "settings_"):  # the other models' answers depend only on their arguments and weights
        model.settings_ = dict(_FORMAT_1_SETTINGS)


_MIGRATIONS = {1: _add_settings}


def check_format(folder: str | os.PathLike, prefix: str | None = None, url: str | None = None) -> None:
    """Refuse a model that a newer release saved."""
    if (version := saved_attributes(folder, prefix, url).get("format_version_", 0)) > FORMAT_VERSION:
        raise ValueError(
            f"{folder} was saved in format {version} by a newer flatscvi, and this one reads up to format "
            f"{FORMAT_VERSION}. Upgrade flatscvi."
        )


def migrate(model: Any) -> None:
    """Bring a model that has just been read to the present format."""
    while model.format_version_ < FORMAT_VERSION:
        _MIGRATIONS[model.format_version_](model)
        model.format_version_ += 1
