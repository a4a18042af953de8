"""Checkpoint files."""

import io
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from flatscvi._io import staged


class Checkpoints(TorchCheckpointIO):
    """Replaces a checkpoint only with a complete one. Lightning's own copies across disks, and hides some errors."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """Write beside the last checkpoint, and then rename."""
        torch.save(checkpoint, buffer := io.BytesIO())  # on a full disk, PyTorch's own error doesn't say so
        with staged(Path(path).parent) as stage:
            (stage / Path(path).name).write_bytes(buffer.getbuffer())

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        """Read a checkpoint. Like a saved model, it is a pickle."""
        try:
            return torch.load(path, map_location="cpu", weights_only=False)
        except Exception as error:  # zipfile, pickle and PyTorch each have their own errors for a cut-off file
            raise ValueError(
                f"{path} is not a whole checkpoint ({error}). Delete it to train from the start."
            ) from error
