"""What the import contract in pyproject.toml cannot say."""

import ast
import importlib
import pkgutil
from pathlib import Path

import pytest

import benchmarks
import fedaim
from fedaim.settings import catalog

PACKAGE = Path(fedaim.__file__).parent
SEAM = {"abilities", "families", "folder", "pruning", "seam"}


def nodes_outside_models():
    for path in PACKAGE.rglob("*.py"):
        if path.parent.name != "tasks" and PACKAGE / "models" not in path.parents:
            yield from ((path, node) for node in ast.walk(ast.parse(path.read_text())))


def test_nothing_outside_models_names_a_decoder():
    constants = [(path, node.value) for path, node in nodes_outside_models() if isinstance(node, ast.Constant)]
    naming = {path.name for path, value in constants if isinstance(value, str) and value in catalog.DECODERS}
    assert naming == {"catalog.py", "upgrades.py"}  # the second records the first release's defaults


def test_nothing_outside_models_imports_more_than_the_seam():
    imports = [node for _, node in nodes_outside_models() if isinstance(node, ast.ImportFrom)]
    names = {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
    assert {name.split(".")[2] for name in names if name.startswith("fedaim.models.")} == SEAM


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(benchmarks.__path__)])
def test_every_benchmark_can_be_imported(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__
