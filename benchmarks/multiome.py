"""Several modalities. Arguments, if any, are the tasks: `geometry`, `left_out`, `leading` and `large`."""

import sys
import time
from functools import partial
from unittest.mock import patch

import anndata as ad
import numpy as np
import pandas as pd
import scvi
import torch
from common import CACHE, data_path, load, measured, quiet, split
from fitting import as_cells, fit_flow, fit_vae
from modalities import early_auroc, variants
from scipy import sparse

from flatscvi import datasets, tl
from flatscvi._io import as_mudata, read_data, write_data
from flatscvi.evaluation._methods import Trainer
from flatscvi.evaluation._scorer import N_CELLS, Prediction
from flatscvi.experiment import read_modalities
from flatscvi.likelihoods import NegativeBinomial

TOTALVI_EPOCHS = 60  # of its default 400
TIMED_CELLS = 5000  # on which an epoch of MULTIVI is timed


def joint(name: str):
    """Return a real set as a MuData, and the name of its second modality."""
    rna = load(name)
    if name == "a549":
        return as_mudata({"rna": rna, "atac": ad.read_h5ad(data_path("a549_cao2018_atac.h5ad"))}, rna.obs), "atac"
    counts = pd.DataFrame(rna.obsm.pop("protein_counts"))
    protein = ad.AnnData(sparse.csr_matrix(counts.to_numpy(np.float32)), rna.obs[[]], counts.T[[]].rename(index=str))
    return as_mudata({"rna": rna, "protein": protein}, rna.obs), "protein"


def geometry() -> None:
    for name in ("a549", "bcell"):
        mdata, second = joint(name)
        train, test = split(mdata)
        for label, named in {"jointly": None, "alone": {f"{second}_layer": second}}.items():
            for weight in (None, 0):
                vae = fit_vae(train, {"flatness_weight": weight}, modalities=named, time_key="time")
                condition, share = vae.get_geometry(test)["condition_number"], vae.get_modality_shares(test)[second]
                figures = f"condition number {condition.median():.2f}, -ELBO {-vae.get_elbo(test):.1f}"
                print(f"{name}, {second} {label}, λ = {weight}: {figures}, share {share.mean():.2f}", flush=True)


def peer_model(rna: ad.AnnData, other: ad.AnnData, second: str):
    """Return MULTIVI or TOTALVI, with their defaults."""
    mdata = as_mudata({"rna": rna, second: other}, rna.obs[[]])
    cls = scvi.model.MULTIVI if second == "atac" else scvi.model.TOTALVI
    cls.setup_mudata(mdata, modalities={"rna_layer": "rna", f"{second}_layer": second})
    return cls(mdata)


@torch.no_grad()
def peer_counts(module, z: np.ndarray, spread: np.ndarray, modality: str, depth: float, rng) -> np.ndarray:
    """Draw counts as `tl.predict` does, through the peer's own decoder and likelihood."""
    z, zeros = torch.tensor(z + spread * rng.normal(size=z.shape)).float(), torch.zeros(len(z), 1)
    if isinstance(module, scvi.module.MULTIVAE):
        found = module.generative(z, z, zeros.long(), libsize_expr=zeros)
        is_open = found["p"] * module.region_factors.sigmoid()
        mean, theta = (is_open, None) if modality == "atac" else (found["px_scale"], found["px_r"])
    else:
        found = module.generative(z, zeros + 1, zeros.long(), zeros.long())
        py, mean, theta = found["py_"], found["px_"]["scale"], found["px_"]["r"]
        if modality == "protein":
            is_background = torch.bernoulli(py["mixing"].sigmoid()) > 0
            mean, theta = torch.where(is_background, py["rate_back"], py["rate_fore"]), py["r"]
    mean = (depth * mean / mean.sum(dim=1, keepdim=True)).numpy()
    return rng.poisson(mean) if theta is None else NegativeBinomial.draw(mean, theta.numpy(force=True), rng)


def peer_prediction(trainer: Trainer, settings: dict) -> dict:
    """Stand in for the held-out test's own model: the same flow, on the peer's latent."""
    fold, scvi.settings.seed = trainer.fold, trainer.seed
    seen = fold.as_anndata(fold.training)
    (_, first), (second, other) = read_modalities(seen.uns.pop("flatscvi_modalities")).items()
    parts = [seen[:, one.span].copy() for one in (first, other)]
    parts[1].X = parts[1].X.toarray() if second == "protein" else parts[1].X
    model = peer_model(*parts, second)
    model.train(**{} if second == "atac" else {"max_epochs": TOTALVI_EPOCHS}, enable_progress_bar=False)
    z, variance = model.get_latent_representation(return_dist=True)
    key = fold.study.flow_keys["condition_key"]
    cells = as_cells(z, seen.obs["time_flatscvi"].to_numpy(), **{key: seen.obs[key].to_numpy()} if key else {})
    flow, draw = fit_flow(cells, condition_key=key), partial(peer_counts, model.module.eval())
    return {
        target.name: Prediction(
            partial(draw, flow.sample(fold.time, N_CELLS, target.condition), variance.mean(0) ** 0.5, target.modality)
        )
        for target in fold.targets
    }


def left_out() -> None:
    for name, times, peer in (("a549", [1], "MULTIVI"), ("bcell", [2, 6, 60], "TOTALVI")):
        options = {"condition_key": "arm" if name == "bcell" else None, "progress": False}
        test = partial(tl.holdout, joint(name)[0], "time", times, cache_dir=CACHE / "multiome", **options)
        with patch.object(Trainer, "predict", peer_prediction):
            theirs = test({peer: {}}, n_jobs=1)
        if "--peers" not in sys.argv:
            ours = test(["flat", "previous", "mixture"]).query("method != 'noise_floor'")
            print(name, tl.summarize_holdout(pd.concat([ours, theirs])), sep="\n", flush=True)


def leading() -> None:
    scores = [{name: early_auroc(data, seed) for name, data in variants(seed).items()} for seed in range(3)]
    print("AUROC of early fates, by seed", pd.DataFrame(scores).round(3), sep="\n", flush=True)


def large() -> None:
    if not (path := CACHE / "multiome.h5mu").exists():
        mdata = datasets.simulate(50_000, 2000, depth=800, n_peaks=20_000)
        del mdata["rna"].layers["counts"]
        CACHE.mkdir(parents=True, exist_ok=True)
        write_data(mdata, path)
    for job in ("--train", "--multivi"):
        _, memory, output = measured(sys.executable, __file__, job, path)
        print(f"{output.splitlines()[-1]}, {memory:.2f} GB", flush=True)


def train_large(path: str, is_ours: bool) -> None:
    mdata, start = read_data(path), time.perf_counter()
    if is_ours:
        vae = fit_vae(mdata, time_key="day")
        return print(f"flatscvi: {time.perf_counter() - start:.0f} s for {len(vae.history['train_loss'])} epochs")
    model = peer_model(*(part[:TIMED_CELLS].copy() for part in mdata.mod.values()), "atac")
    start = time.perf_counter()
    model.train(2, early_stopping=False, enable_progress_bar=False)
    print(f"MULTIVI: {(time.perf_counter() - start) / 2 * mdata.n_obs / TIMED_CELLS:.0f} s for one epoch")


if __name__ == "__main__":
    quiet()
    if sys.argv[1:2] in (["--train"], ["--multivi"]):
        sys.exit(train_large(sys.argv[2], sys.argv[1] == "--train"))
    for task in (geometry, left_out, leading, large):
        if task.__name__ in sys.argv[1:] or not sys.argv[1:]:
            task()
