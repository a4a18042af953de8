"""Devices, and a scheduler's idea of them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import rank_zero_only

from flatscvi._scvi import choose_devices


@contextmanager
def alone() -> Iterator[None]:
    """Hide from Lightning that this process is one of a job's tasks: it works on one device, for itself."""
    n_tasks, rank = os.environ.pop("SLURM_NTASKS", None), rank_zero_only.rank  # type: ignore[attr-defined]
    rank_zero_only.rank = 0  # type: ignore[attr-defined]
    try:
        yield
    finally:
        rank_zero_only.rank = rank  # type: ignore[attr-defined]
        if n_tasks is not None:
            os.environ["SLURM_NTASKS"] = n_tasks


class Hardware(NamedTuple):
    """Lightning's accelerator and devices, and PyTorch's device."""

    accelerator: str
    devices: Any
    device: torch.device

    @classmethod
    def choose(cls, accelerator: str, devices: int | list[int] | str) -> Hardware:
        """Read the arguments of ``train``."""
        if accelerator != "mps":
            with alone():
                if (found := cls(*choose_devices(accelerator, devices))).accelerator != "mps":
                    return found
        raise ValueError("Apple's GPUs have no float64, which the metric needs. Pass `accelerator='cpu'`.")

    @property
    def is_several(self) -> bool:
        """Whether training is distributed."""
        if isinstance(self.devices, list) or "," in str(self.devices):
            return "," in str(self.devices).strip(",")
        count = 1 if self.devices == "auto" else int(self.devices)
        return (torch.cuda.device_count() if count == -1 else count) > 1

    @property
    def is_follower(self) -> bool:
        """Whether this process only helps to train, and leaves the output to the first."""
        return self.is_several and rank_zero_only.rank > 0  # type: ignore[attr-defined]
