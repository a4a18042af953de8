import subprocess
import sys

import pandas as pd

from flatscvi._io import write_csv


def test_a_kill_while_writing_leaves_the_old_files(tmp_path):
    (tmp_path / "a").write_text("old")
    script = (
        "import os, sys; from flatscvi._io import staged\n"
        "with staged(sys.argv[1]) as stage: (stage / 'a').write_text('half'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -9
    assert (tmp_path / "a").read_text() == "old"


def test_labels_are_not_formulas(tmp_path):
    write_csv(pd.DataFrame({"gene": pd.Categorical(["=1+1", "Sox2"]), "value": [-1.5, 2]}), tmp_path / "t.csv")
    assert pd.read_csv(tmp_path / "t.csv").to_dict("list") == {"gene": ["'=1+1", "Sox2"], "value": [-1.5, 2]}
