"""Trains both models in a process of its own: FOLDER, then "ddp" or the number of a signal to die by."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Callback

from flatscvi import FlatSCVI, LatentFlowModel, datasets


class Die(Callback):
    def __init__(self, signal):
        self.signal = signal

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.current_epoch == 5 and batch_idx == 0:
            os.kill(os.getpid(), self.signal)


if __name__ == "__main__":
    folder, mode = Path(sys.argv[1]), sys.argv[2]
    adata = datasets.simulate(240, 40, (0, 1, 3))
    options = {"enable_progress_bar": False, "checkpoint_dir": folder}
    if mode == "ddp":
        options |= {"accelerator": "cpu", "devices": 2}
    else:
        torch.manual_seed(0)
        options["callbacks"] = [Die(int(mode))]
    FlatSCVI.setup_anndata(adata)
    vae = FlatSCVI(adata)
    vae.train(10, **options)
    adata.obsm["X_flatscvi"] = vae.get_latent_representation()
    LatentFlowModel.setup_anndata(adata, "day")
    flow = LatentFlowModel(adata)
    flow.train(2, **options)
    rank = torch.distributed.get_rank()
    vae.save(folder / f"saved_by_{rank}")
    np.savez(folder / f"rank_{rank}", z=adata.obsm["X_flatscvi"], split=vae.validation_indices, v=flow.get_velocity())
    torch.distributed.barrier()
