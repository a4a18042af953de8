"""All that a GPU has to show, in one run: the tests, then training under each setting beside stock scVI.

With ``--no-tests`` it only times. scVI is stopped at 10 times our default's time.
"""

import subprocess
import sys

import pandas as pd
import torch
from speed import HERE, released, worker

REPLAY = {"plan_kwargs": {"cuda_graphs": True}}
SETTINGS = {"default": {}, "graph replay": REPLAY} | {name: {"precision": name} for name in ("bf16-mixed", "16-mixed")}
PATIENCE = 10


def row(run, kind: str, options: dict, **limit) -> dict:
    found = {"epoch, s": run("epoch", kind, 128, options)["seconds"]}
    for data in ("simulation", "lung"):
        result = run("train", kind, data, None, options, **limit)
        found |= {f"{data}, s": result["seconds"], f"{data}, -ELBO": -result.get("elbo", float("nan"))}
    return found


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("There is no GPU.")
    print(torch.cuda.get_device_name(), flush=True)
    failed = "--no-tests" not in sys.argv and subprocess.call([sys.executable, "-m", "pytest", "-q"], cwd=HERE.parent)
    rows = {name: row(worker, "flat", options) for name, options in SETTINGS.items()}
    rows["release 0.3.0"] = row(released, "flat", {})
    rows["stock scVI"] = row(worker, "stock", {}, timeout=PATIENCE * rows["default"]["lung, s"])
    print(pd.DataFrame(rows).T.round(2).to_string(), "A run without an ELBO was stopped.", sep="\n")
    sys.exit(failed)
