import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from flatscvi import FlatSCVI, datasets, tl
from flatscvi.evaluation import _methods

BRIEF = {"vae_train": {"max_epochs": 2}, "flow_train": {"max_epochs": 1}}


def energies(results):
    return results.query("space == 'genes' and metric == 'energy'").groupby("method")["value"].mean()


def test_the_model_beats_the_mixture_where_cells_really_move():
    rng, day = np.random.default_rng(0), np.repeat([0, 4, 8], 300)
    first, last = rng.dirichlet(np.full(100, 2), 2)
    share = np.clip(0.2 + 0.075 * day + 0.05 * rng.normal(size=900), 0, 1)[:, None]  # each cell changes steadily
    adata = ad.AnnData(rng.poisson(1000 * ((1 - share) * first + share * last)), obs={"day": day})
    results = tl.holdout(
        adata, "day", [4], [{"flat": {"vae_train": {"max_epochs": 80}}}, "pca_ot", "previous", "mixture"]
    )
    found = energies(results)
    assert abs(found["noise_floor"]) < found["mixture"] / 3
    assert max(found["flat"], found["pca_ot"]) < 0.8 * found["mixture"] < found["previous"]
    assert "'flat' beats the mixture" in tl.summarize_holdout(results).verdict
    assert "_scvi_uuid" not in adata.uns


@pytest.mark.parametrize(("protocol", "leaks"), [("strict", False), ("paper", True)])
def test_left_out_cells_reach_no_prediction(small, monkeypatch, protocol, leaks):
    seen, predict = [], _methods.Trainer._predict

    def spy(self, model, *args):
        prediction = predict(self, model, *args)
        seen.append(np.hstack([prediction.latent, model.decode(prediction.latent, 1.0)]))
        return prediction

    monkeypatch.setattr(_methods.Trainer, "_predict", spy)
    other, held = small.copy(), (small.obs["day"] == 1).to_numpy()
    x = other.X.toarray()
    x[held] = 7 * x[held][:, ::-1]
    other.X, other.obs["sample"] = sparse.csr_matrix(x), np.where(held, "another", small.obs["sample"])
    for adata in (small, other[np.arange(240) != held.argmax()].copy()):
        methods = {"flat": BRIEF, "geodesic_ae": BRIEF}
        tl.holdout(
            adata,
            "day",
            methods=methods,
            protocol=protocol,
            batch_key="sample",
            n_top_genes=25,
            allow_confounded_batches=True,
        )
    assert [not np.array_equal(a, b) for a, b in zip(seen[:2], seen[2:], strict=True)] == [leaks, leaks]


def test_the_test_scores_the_cells_that_predict_gives(small, monkeypatch):
    small.obs["lab"], checked, predict = (
        np.where(small.obs["day"] == 1, "b", np.tile([*"aab"], 80)),
        [],
        _methods.Trainer._predict,
    )

    def spy(self, model, embedding, flow, target):
        prediction, users = (
            predict(self, model, embedding, flow, target),
            tl.predict(flow, model, 1, 2000, None, "b", 300),
        )
        assert np.array_equal(prediction.latent, users.obsm["X_flatscvi"])
        checked.append(
            np.abs(prediction.counts(300, np.random.default_rng(0)).mean(axis=0) - users.X.mean(axis=0)).max()
        )
        return prediction

    monkeypatch.setattr(_methods.Trainer, "_predict", spy)
    small.X = sparse.csr_matrix(small.X.toarray() + 40 * np.outer(small.obs["lab"] == "b", np.arange(40) == 0))
    tl.holdout(small, "day", methods={"flat": BRIEF}, batch_key="lab")
    assert checked[0] < 4  # the batches differ by 40


def test_depth_does_not_count_as_a_difference(small):
    copies = small[np.tile(np.arange(80), 3)].copy()
    copies.obs_names_make_unique()
    copies.obs["day"] = np.repeat([0, 1, 2], 80)
    copies.X = sparse.csr_matrix(
        np.random.default_rng(0).poisson(copies.X.toarray() * np.repeat([20, 2, 20], 80)[:, None])
    )
    assert energies(tl.holdout(copies, "day", methods=["previous"]))["previous"] < 0.05


def test_each_arm_and_group_is_scored_alone():
    adata = datasets.simulate(700, 30, (0, 4, 8), arms={"a": 0, "b": 1}, growth=0.1)
    adata.obs["gate"] = np.tile(["x", "y"], 350)
    keys = {"condition_key": "condition", "couple_within": "gate", "growth_key": "true_growth_rate"}
    results = tl.holdout(adata, "day", methods=[{"mine": BRIEF}, "mixture"], **keys)
    assert set(results["group"]) == {"a / x", "a / y", "b / x", "b / y"} and np.isfinite(results["value"]).all()

    odd = adata.obs.eval("day == 4 and condition == 'b' and gate == 'x'").to_numpy()
    x = adata.X.toarray()
    x[odd] = x[odd][:, ::-1]
    adata.X = sparse.csr_matrix(x)
    changed = tl.holdout(adata, "day", methods=[{"mine": BRIEF}, "mixture"], **keys)
    for group in ("a / x", "a / y", "b / y"):
        pd.testing.assert_frame_equal(*(table[table["group"] == group] for table in (changed, results)))
    before, after = (energies(table[table["group"] == "b / x"]) for table in (results, changed))
    assert after["mixture"] > 5 * before["mixture"] and after["mine"] > before["mine"]


def test_shards_and_interrupted_runs_merge_into_the_same_table(small, tmp_path, monkeypatch):
    def run(**kwargs):
        return tl.holdout(small, "day", methods=[{"flat": BRIEF}, "mixture"], seeds=2, **kwargs)

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    whole = run()
    run(cache_dir=tmp_path, shard=(0, 2))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as stopped:
        patch.setattr(FlatSCVI, "train", interrupt)
        run(cache_dir=tmp_path)
    assert set(stopped.value.results.query("seed == 0")["method"]) == {"noise_floor", "flat", "mixture"}
    run(cache_dir=tmp_path, shard=(1, 2))
    monkeypatch.setattr(FlatSCVI, "train", interrupt)
    pd.testing.assert_frame_equal(run(cache_dir=tmp_path), whole)
    small.X.data[0] += 1
    with pytest.raises(KeyboardInterrupt):  # other data must not be served from the cache
        run(cache_dir=tmp_path)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [({"times": [0]}, "Cannot leave out 0"), ({"batch_key": "day"}, "one time point"), ({"methods": ["x"]}, "methods")],
)
def test_mistakes_are_refused_before_training(small, monkeypatch, kwargs, message):
    monkeypatch.delattr(_methods.Trainer, "predict")
    with pytest.raises(ValueError, match=message):
        tl.holdout(small, "day", **kwargs)


@pytest.mark.parametrize(
    ("flat", "phrases"),
    [
        ([0.5, 0.5], ["at 0.50", "flattening helped"]),
        ([0.8, 0.8], ["at 0.80", "flattening did not help here"]),
        ([1.0, 0.98], ["no better than the mixture", "best method was 'nbvae'"]),
        ([0.4, 1.3], ["no better than the mixture"]),
    ],
)
def test_the_verdict_can_be_unwelcome(flat, phrases):
    scores = {"flat": flat, "nbvae": [0.8, 0.8], "mixture": [1, 1]}
    rows = [(1, "all", m, seed, "genes", "energy", v) for m, values in scores.items() for seed, v in enumerate(values)]
    summary = tl.summarize_holdout(
        pd.DataFrame(rows, columns=["time", "group", "method", "seed", "space", "metric", "value"])
    )
    assert all(phrase in summary.verdict for phrase in phrases)


@pytest.mark.slow
def test_processes_give_the_table_that_one_does_from_backed_data(small, tmp_path):
    small.write_h5ad(tmp_path / "data.h5ad")
    options = {"methods": ["flat", "nbvae", "mixture"], "train_kwargs": {"max_epochs": 2}, "progress": False}
    shared = tl.holdout(ad.read_h5ad(tmp_path / "data.h5ad", backed="r"), "day", n_jobs=2, **options)
    pd.testing.assert_frame_equal(shared, tl.holdout(small, "day", n_jobs=1, **options), atol=1e-3)
