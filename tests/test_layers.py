"""Imports point down the layers, and none of the optional packages is imported until it is used."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LEVELS = {"core": 0, "host": 1, "models": 2, "searches": 3, "studies": 3, "adapters": 4}
OPTIONAL = {"dask", "distributed", "matplotlib", "sklearn", "statsmodels"}


@pytest.mark.parametrize("layer", LEVELS)
def test_imports_point_down(layer):
    for path in (ROOT / "mmljax" / layer).rglob("*.py"):
        imports = [
            node for node in ast.parse(path.read_text("utf-8")).body if isinstance(node, ast.ImportFrom)
        ]
        for node in (node for node in imports if node.module.startswith("mmljax.")):
            other = node.module.split(".")[1]
            assert other == layer or LEVELS[other] < LEVELS[layer], path
            assert not [alias.name for alias in node.names if alias.name.startswith("_")], path


def test_importing_mmljax_imports_no_optional_package():
    code = "import sys, mmljax; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert "mmljax" in modules.stdout.split() and not OPTIONAL & set(modules.stdout.split())
