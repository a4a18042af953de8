"""All that a GPU has to show, in one run: the tests, then training under each setting beside 0.3.0 and stock scVI.

With ``--no-tests`` it only times. Each row has a process of its own, so its first figure includes starting CUDA.
scVI is stopped at 10 times our default's time.
"""

import subprocess
import sys

import pandas as pd
import torch
from speed import HERE, released, worker

REPLAY = {"plan_kwargs": {"cuda_graphs": True}}
SETTINGS = {"default": {}, "graph replay": REPLAY} | {name: {"precision": name} for name in ("bf16-mixed", "16-mixed")}
PATIENCE = 10


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("There is no GPU.")
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__, flush=True)
    tests = [sys.executable, "-m", "pytest", "-q", "--numprocesses", "auto", "--maxprocesses", "8"]
    failed = "--no-tests" not in sys.argv and subprocess.call(tests, cwd=HERE.parent)
    rows = {name: worker("trainings", "flat", options) for name, options in SETTINGS.items()}
    rows["release 0.3.0"] = released("trainings", "flat", {})
    limits = {data: PATIENCE * rows["default"][f"{data}: seconds"] for data in ("lung", "simulation")}
    rows["stock scVI"] = worker("trainings", "stock", {}, limits)
    print(pd.DataFrame(rows).T.round(2).to_string(), flush=True)
    for name, run in (("default", worker), ("release 0.3.0", released)):
        print(f"holdout on lung, {name}:", run("holdout"), flush=True)
    sys.exit(failed)
