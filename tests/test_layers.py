"""Imports point down the layers, and none of the optional packages is imported until it is used."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LEVELS = {"core": 0, "host": 1, "models": 2, "searches": 3, "studies": 3, "adapters": 4}
OPTIONAL = {"dask", "distributed", "matplotlib", "networkx", "sklearn", "statsmodels"}


MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text("utf-8")
    )
    for path in (ROOT / "mmljax").rglob("*.py")
}


def imported(module):
    """Every module that it imports, inside a function or for types alone too."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not [alias for alias in node.names if alias.name.startswith("_")], module
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def within(*layers):
    return [module for module in MODULES if module.split(".")[1:2] in ([layer] for layer in layers)]


def calls(module):
    return [node for node in ast.walk(MODULES[module]) if isinstance(node, ast.Call)]


@pytest.mark.parametrize("layer", LEVELS)
def test_imports_point_down(layer):
    for module in within(layer):
        others = {name.split(".")[1] for name in imported(module) if name.startswith("mmljax.")} - {layer}
        assert all(LEVELS[other] < LEVELS[layer] for other in others), module


def test_there_is_no_circle_of_imports():
    order = TopologicalSorter(
        {module: set(imported(module)) & MODULES.keys() for module in MODULES}
    ).static_order()
    assert set(order) == MODULES.keys()


def test_core_knows_no_frames():
    assert not [module for module in within("core") if {"pandas", "narwhals"} & set(imported(module))]


def test_the_host_asks_no_composite_model_its_class():
    for module in within("host", "studies"):
        asked = [
            ast.unparse(call.args[1]) for call in calls(module) if ast.unparse(call.func) == "isinstance"
        ]
        assert not re.search(r"\b(Mixture|GroupedModel|Product|\w*Likelihood)\b", " ".join(asked)), module


def test_one_place_compiles():
    """A `jit` in the core is only ever called inside a trace."""
    for module in within("host", "searches", "studies", "adapters"):
        names = {ast.unparse(call.func) for call in calls(module)}
        assert "jax.jit" not in names or module == "mmljax.host.runtime.disk", module


def test_importing_mmljax_imports_no_optional_package():
    code = "import sys, mmljax; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert "mmljax" in modules.stdout.split() and not OPTIONAL & set(modules.stdout.split())
