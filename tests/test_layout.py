import ast
from pathlib import Path

import flatscvi

LAYERS = [
    ["_keys", "_checks", "_counts", "_io", "_labels", "_neighbours", "_progress", "_settings", "_threads"],
    ["experiment", "likelihoods", "geometry", "transport", "pp", "datasets"],
    ["coupling", "_scvi", "metrics", "expression"],
    ["lineage", "training"],
    ["vae", "flow", "baselines", "prediction", "query"],
    ["evaluation"],
    ["tl", "pl"],
    ["report"],
    ["cli"],
    ["__init__", "__main__"],
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
ROOT = Path(flatscvi.__file__).parent


def imports():
    for path in ROOT.rglob("*.py"):
        owner = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = [node.module] if isinstance(node, ast.ImportFrom) else []
                yield from ((owner, ".".join([*prefix, alias.name]).split(".")) for alias in node.names)


def test_modules_import_only_from_lower_layers():
    edges = {(owner, name[1]) for owner, name in imports() if name[0] == "flatscvi" and name[1] != owner}
    assert len(edges) > 30
    assert [(a, b) for a, b in edges if LEVEL[b] >= LEVEL[a]] == []


def test_solvers_and_private_names_each_have_one_importer():
    assert {owner for owner, name in imports() if name[0] in ("ot", "torchdyn")} == {"transport"}
    assert {o for o, name in imports() if name[0] == "scvi" and any(part[0] == "_" for part in name)} == {"_scvi"}


def test_questions_see_the_models_only_through_protocols():
    models = ("vae", "flow", "baselines")
    users = {owner for owner, name in imports() if name[0] == "flatscvi" and name[1] in models and owner not in models}
    assert users == {"evaluation", "cli", "__init__"}
    for folder in ("tl", "pl", "report", "evaluation", "prediction", "query"):
        for path in (ROOT / folder).glob("*.py"):
            tree = ast.parse(path.read_text(encoding="utf-8"))
            assert "module" not in {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}, path
