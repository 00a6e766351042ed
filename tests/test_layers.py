"""Imports point one way, and importing lazyad loads and patches nothing that it need not."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "lazyad"
LAYERS = """errors graph ops devices dispatch compiler extending replay frontend transforms
placeholders library models numpy batched nn random inspecting dask optimize implicit scipy labelled
__init__"""


@pytest.mark.parametrize(
    "path", sorted(PACKAGE.rglob("*.py")), ids=lambda p: str(p.relative_to(PACKAGE))
)
def test_imports_point_down(path):
    rank = LAYERS.split().index
    own = rank(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "lazyad":
            for alias in node.names:
                assert rank(f"{node.module}.{alias.name}".split(".")[1]) <= own


def test_importing_is_light():
    code = """
import sys, types, numpy
before = dict(vars(numpy))
import lazyad
assert lazyad.grad(numpy.sin)(0.0) == 1
assert not {"cupy", "dask", "graphviz", "llvmlite", "scipy"} & set(sys.modules)
assert type(numpy) is types.ModuleType and all(vars(numpy)[k] is v for k, v in before.items())
"""
    subprocess.run([sys.executable, "-c", code], check=True)
