import doctest
import inspect
import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from fitting import fit_flow, fit_vae

import flatscvi
from flatscvi import FlatSCVI, LatentFlowModel
from flatscvi._scvi import quietly

MANUAL = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")


def listed(cls):
    return re.findall(r"\w+", re.search(rf"flatscvi\.{cls.__name__}\n +:members:(.*?)\n\n", MANUAL, re.S)[1])


PUBLIC = {cls.__name__: cls for cls in (FlatSCVI, LatentFlowModel)}
PUBLIC |= {f"{name}.{member}": getattr(cls, member) for name, cls in PUBLIC.items() for member in listed(cls)}
for name in ("tl", "pl", "pp", "metrics", "datasets"):
    PUBLIC |= {
        f"{name}.{member}": getattr(getattr(flatscvi, name), member) for member in getattr(flatscvi, name).__all__
    }


@pytest.mark.parametrize("name", [name for name, thing in PUBLIC.items() if inspect.isroutine(thing)])
def test_public_functions_list_their_parameters_and_result(name):
    text, signature = inspect.getdoc(PUBLIC[name]), inspect.signature(PUBLIC[name])
    section = re.search(r"^Parameters\n-+\n(.*?)(\n\n\w+\n---|\Z)", text, re.S | re.M)[1]
    described = {word for line in section.splitlines() if line[:1] != " " for word in re.findall(r"\w+", line)}
    assert described == set(signature.parameters) - {"self"}
    assert signature.return_annotation is None or "\nReturns\n" in text


def test_what_the_flow_does_not_keep_private_is_in_the_manual():
    own = {name for name in vars(LatentFlowModel) if "_" not in (name[0], name[-1])}
    assert own - {"get_var_names"} == set(listed(LatentFlowModel))


@pytest.fixture(scope="module")
def namespace():
    adata = flatscvi.datasets.simulate(600, 40, (0, 2, 5, 8), depth=400)
    vae = fit_vae(adata, max_epochs=30)
    names = {name: getattr(flatscvi, name) for name in flatscvi.__all__}
    return names | {"np": np, "adata": adata, "vae": vae, "flow": fit_flow(adata, "day", max_epochs=2)}


@pytest.mark.parametrize("name", [name for name, thing in PUBLIC.items() if ">>>" in inspect.getdoc(thing)])
def test_examples_run(name, namespace):
    names = namespace | {"adata": namespace["adata"].copy()}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), names, name, None, 0)
    with quietly():
        result = doctest.DocTestRunner().run(example)
    plt.close("all")
    assert result.attempted and not result.failed
