import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scvi
import torch
from fitting import fit_flow, fit_vae
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback
from torch.fx.experimental.proxy_tensor import make_fx

from flatscvi import FlatSCVI, LatentFlowModel, datasets
from flatscvi.training._loader import _in_full
from flatscvi.training._replay import _Bound
from flatscvi.training._schedule import default_epochs

QUIET = {"enable_progress_bar": False}


def new_vae(adata, **kwargs):
    FlatSCVI.setup_anndata(adata)
    return FlatSCVI(adata, **kwargs)


def new_flow(adata):
    LatentFlowModel.setup_anndata(adata, "day", latent_key="true_state")
    return LatentFlowModel(adata)


class At(Callback):
    def __init__(self, epoch, action):
        self.epoch, self.action = epoch, action

    def on_train_batch_start(self, trainer, plan, batch, batch_idx):
        if trainer.current_epoch == self.epoch:
            self.action(plan.module)


def test_the_same_seed_gives_the_same_models(small):
    def velocities(seed):
        fit_vae(small, seed=seed, max_epochs=2)
        return fit_flow(small, "day", seed=seed, max_epochs=1).get_velocity()

    assert np.array_equal(velocities(1), velocities(1)) and not np.allclose(velocities(1), velocities(2))


@pytest.mark.parametrize("n_cells", [450, 20_000, 10**6, 10**7])
def test_the_default_schedule_has_enough_steps_and_epochs(n_cells):
    epochs = default_epochs(n_cells, 128)
    assert epochs >= 3 and 1000 < epochs * n_cells / 128 < max(20_000, 3.1 * n_cells / 128)


def test_training_stops_by_itself_after_the_warm_up_with_the_best_weights(small):
    vae = new_vae(small[:20].copy())
    vae.train(400, early_stopping_patience=10, plan_kwargs={"n_epochs_kl_warmup": 30}, **QUIET)
    losses = vae.history["validation_loss"]["validation_loss"]
    best = losses[29:].idxmin()
    assert len(losses) == best + 11 < 400
    assert vae.alpha == pytest.approx(vae.history["alpha"]["alpha"][best])


def test_a_second_run_is_in_training_mode_without_another_warm_up(small, tmp_path):
    fit_vae(small, max_epochs=6).save(tmp_path / "vae")
    vae, modes = FlatSCVI.load(tmp_path / "vae", small), []
    watch = LambdaCallback(on_train_batch_start=lambda _, plan, *__: modes.append(plan.module.z_encoder.training))
    vae.train(6, callbacks=[watch], early_stopping=False, **QUIET)
    assert modes and all(modes) and not vae.module.training
    assert vae.history["kl_weight"]["kl_weight"][6:].tolist() == [1] * 6


@pytest.mark.parametrize("new", [new_vae, new_flow])
def test_a_nan_loss_stops_with_the_last_good_weights(small, new):
    model = new(small)

    def poison(module):
        for parameter in module.parameters():
            parameter.data.fill_(torch.nan)

    with pytest.raises(RuntimeError, match="NaN.*learning rate"):
        model.train(6, callbacks=[At(2, poison)], **QUIET)
    assert len(model.history["train_loss"]) == 2
    assert np.isfinite(model.get_velocity() if new is new_flow else model.get_latent_representation()).all()


@pytest.mark.parametrize("new", [new_vae, new_flow])
def test_ctrl_c_keeps_what_was_trained(small, new):
    model, handler = new(small), signal.default_int_handler
    signal.signal(signal.SIGINT, handler)  # a shell's background jobs start with it ignored
    with pytest.raises(KeyboardInterrupt):
        model.train(6, callbacks=[At(2, lambda _: signal.raise_signal(signal.SIGINT))], **QUIET)
    assert model.is_trained and len(model.history["train_loss"]) == 2 and not model.module.training
    assert signal.getsignal(signal.SIGINT) is handler


def test_ctrl_c_in_the_first_epoch_keeps_its_steps(small):
    vae = new_vae(small)
    before = vae.module.decoder.output.weight.clone()

    def interrupt(trainer, *_):
        if trainer.global_step == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        vae.train(2, batch_size=16, callbacks=[LambdaCallback(on_train_batch_end=interrupt)], **QUIET)
    assert vae.is_trained and not vae.module.decoder.output.weight.cpu().equal(before)


def test_mixed_precision_trains_about_as_well(small):
    scores = []
    for precision in ("32-true", "bf16-mixed"):
        scvi.settings.seed = 0
        (vae := new_vae(small)).train(10, precision=precision, **QUIET)
        (flow := new_flow(small)).train(1, precision=precision, **QUIET)
        scores.append([vae.history["validation_loss"].iloc[-1, 0], flow.history["train_loss"].iloc[-1, 0]])
    assert np.allclose(*scores, rtol=0.02)


@pytest.mark.parametrize("new", [new_vae, new_flow])
def test_a_step_reads_no_value_on_the_host_so_one_recording_serves_every_batch(small, new, monkeypatch):
    model, steps = new(small), []
    watch = LambdaCallback(on_train_batch_start=lambda _, plan, batch, __: steps.append((plan, batch)))
    model.train(2, "cpu", batch_size=24, callbacks=[watch], **QUIET)
    (plan, first), (_, second) = steps[:2]
    if new is new_vae:  # in the form that a GPU gets
        first, second = (_in_full([part.dense(part.counts, 40)], part.covariates) for (part,) in (first, second))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)  # so that the step takes a GPU's branches
    bound = _Bound(model.module.train(), plan.terms)
    weights = {name: weight.detach().requires_grad_() for name, weight in bound.named_parameters()}

    def step(weights, batch):
        loss = sum(torch.func.functional_call(bound, weights, (batch,)).values())
        return loss, *torch.autograd.grad(loss, list(weights.values()))

    recorded = make_fx(step)(weights, first)  # like a CUDA graph, it refuses to turn a tensor into a number
    torch.manual_seed(0)
    expected = step(weights, second)
    torch.manual_seed(0)
    with torch.no_grad():
        replayed = recorded(weights, second)
    assert all(torch.allclose(a, b, atol=1e-5) for a, b in zip(replayed, expected, strict=True))


def run_script(folder, mode):
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PL_")} | loopback
    environment["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # sums are rounded differently with other threads
    script = Path(__file__).with_name("train_script.py")
    return subprocess.run(
        [sys.executable, script, folder, str(mode)], env=environment, cwd=folder, timeout=300
    ).returncode


@pytest.mark.slow
@pytest.mark.parametrize(("death", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143)])
def test_a_killed_run_resumes_to_the_same_weights(tmp_path, death, status):
    assert run_script(tmp_path, int(death)) == status
    if death == signal.SIGKILL:  # with the moments laid out as earlier releases saved them
        checkpoint = torch.load(path := tmp_path / "FlatSCVI.ckpt", weights_only=False)
        for state in checkpoint["optimizer_states"][0]["state"].values():
            state |= {key: value.contiguous() for key, value in state.items()}
        torch.save(checkpoint, path)
    adata, epochs = datasets.simulate(240, 40, (0, 1, 3)), []
    torch.manual_seed(0)
    (whole := new_vae(adata)).train(10, **QUIET)
    watch = LambdaCallback(on_train_epoch_start=lambda trainer, _: epochs.append(trainer.current_epoch))
    (resumed := new_vae(adata)).train(10, checkpoint_dir=tmp_path, callbacks=[watch], **QUIET)
    assert epochs[0] == 5
    assert np.allclose(resumed.history["train_loss"], whole.history["train_loss"])
    assert np.allclose(resumed.get_latent_representation(), whole.get_latent_representation(), atol=1e-5)
    with pytest.raises(ValueError, match="other data or settings"):
        new_vae(adata, flatness_weight=1).train(10, checkpoint_dir=tmp_path, **QUIET)


@pytest.mark.slow
def test_two_unseeded_processes_end_with_one_model(tmp_path):
    assert run_script(tmp_path, "ddp") == 0
    first, second = (np.load(tmp_path / f"rank_{rank}.npz") for rank in (0, 1))
    assert all(np.array_equal(first[key], second[key]) for key in ("z", "split", "v"))
    assert [path.name for path in tmp_path.glob("saved_by_*")] == ["saved_by_0"]
