"""Flatness and likelihood on a held-out fifth of each real set, beside λ = 0 and stock scVI."""

import sys

import pandas as pd
from common import cached, load, quiet, split
from fitting import fit_vae
from stock import CASES, stock


def measure(name: str, batch_key: str | None, weight: float | None) -> dict:
    train, test = split(load(name))
    vae = fit_vae(train, {"flatness_weight": weight}, batch_key=batch_key)
    summary = vae.get_flatness_summary(test, test.n_obs, n_pairs=300 if weight is None else 100)
    return summary.to_dict() | {"elbo": float(vae.get_elbo(test))}


def row(name: str, batch_key: str | None) -> dict:
    flat, plain = (
        cached(f"geometry_{name}_{batch_key}_{w}", lambda w=w: measure(name, batch_key, w)) for w in (None, 0)
    )
    columns = {key: f"{flat[key]:.3f} ({plain[key]:.3f})" for key in flat if key.startswith(("vor", "cond", "geod"))}
    return columns | {"-ELBO": -flat["elbo"], "stock -ELBO": -stock(name, batch_key)["elbo"]}


if __name__ == "__main__":
    quiet()
    rows = {case: row(*case) for case in CASES if case[0] in sys.argv[1:] or not sys.argv[1:]}
    print("With defaults (and with λ = 0)", pd.DataFrame(rows).T.to_string(), sep="\n")
