"""The front end finds a function's true source or does without, and tools still see that text."""

import ast
import importlib.util
import inspect
import io
import linecache
import math
import pdb
import subprocess
import sys
import textwrap
import traceback

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lazyad as la
from lazyad.frontend.sources import definition_of

X = np.array([0.5, 1.0, 2.0])


def imported(path, text):
    path.write_text(textwrap.dedent(text))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    "edited",
    [
        "def f(x):\n    return 3 * x * x\n",
        "def f(x):\n    return 2 * x + x\n",
        "\n\ndef f(x):\n    return x\n",
        "def f(x:\n",
        "",
    ],
)
def test_an_edited_file_is_not_trusted(edited, tmp_path):
    module = imported(path := tmp_path / "model.py", "def f(x):\n    return 2 * x * x\n")
    path.write_text(edited)
    assert la.grad(module.f)(1.0) == la.jit(la.grad(module.f))(1.0) == 4


def test_a_reloaded_file_is_read_again(tmp_path):
    for factor in 2, 30:
        module = imported(tmp_path / "model.py", f"def f(x):\n    return {factor} * float(x)\n")
        assert la.grad(module.f)(np.float64(1)) == factor


def without_source(body):
    names = {}
    exec(f"import math, numpy as np\nK = 2.0\ndef f(x):\n{textwrap.indent(body, ' ')}", names)
    return names


def test_numpy_and_math_work_without_source():
    names = without_source(
        "y = np.zeros(2)\ny[0] = math.sin(x[0])\nreturn K * y @ np.array([x[1], 1])"
    )
    step = la.jit(la.grad(names["f"]))
    for names["K"] in 2.0, 2.0, 5.0:
        assert_allclose(step(X), names["K"] * np.array([np.cos(0.5), np.sin(0.5), 0]))


@pytest.mark.parametrize(
    "body", ["return float(x[0])", "try:\n return float(x[0])\nexcept TypeError:\n return 0.0"]
)
def test_what_needs_source_says_so(body):
    with pytest.raises(la.ConversionError) as caught:
        la.grad(without_source(body)["f"])(X)
    assert "source of f cannot be found" in caught.value.__notes__[0]


def test_a_command_line_is_source():
    code = "import lazyad as la\ndef f(x): return float(x) ** 2\nprint(la.grad(f)(3.0))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "6.0\n", done.stderr


def test_a_function_with_pytests_asserts_is_rewritten():
    def f(x):
        assert x[0] > 0, "negative"
        for value in x:
            assert type(value) is np.float64 and value < 10
        return float(x[0]) ** 2

    assert la.grad(f)(X).tolist() == [1, 0, 0]
    with pytest.raises(AssertionError, match="negative"):
        la.grad(f)(-X)


def test_lambdas_on_one_line_are_told_apart():
    pair = (lambda x: float(x[0]) * 2, lambda x: float(x[0]) * 3)
    assert [la.grad(f)(X)[0] for f in pair] == [2, 3]


@pytest.mark.parametrize(
    "name", ["argparse", "dataclasses", "statistics", "numpy.lib._function_base_impl"]
)
def test_every_function_of_a_module_is_found(name):
    module = importlib.import_module(name)
    owners = [module, *(x for x in vars(module).values() if inspect.isclass(x))]
    functions = [f for owner in owners for f in vars(owner).values() if inspect.isfunction(f)]
    own = [f for f in functions if f.__code__.co_filename == module.__file__]
    own = [f for f in own if f.__name__ != "__annotate__"]  # Python 3.14 makes these
    assert own and not [f for f in own if definition_of(f.__code__, f.__globals__) is None]


def test_a_traceback_shows_the_users_lines():
    def inner(x):
        return math.log(x[0] - 1)

    with pytest.raises(ValueError) as caught:
        la.grad(lambda x: 2 * inner(x))(X)
    entries = traceback.extract_tb(caught.tb)
    ours = [k for k, entry in enumerate(entries) if entry.filename == __file__]
    assert [entries[k].name for k in ours[1:]] == ["<lambda>", "inner"] and ours[2] == ours[1] + 1
    assert entries[ours[-1]].line == "return math.log(x[0] - 1)"


def test_a_debugger_steps_through_the_users_lines():
    commands, shown = io.StringIO("next\nnext\np doubled.shape\ncontinue\n"), io.StringIO()
    debugger = pdb.Pdb(stdin=commands, stdout=shown, nosigint=True, readrc=False)

    def f(x):
        debugger.set_trace()
        doubled = 2 * x
        total = float(np.sum(doubled))
        return total

    before = sys.gettrace()
    try:
        assert la.grad(f)(X).tolist() == [2, 2, 2]
    finally:
        sys.settrace(before)
    assert "-> total = float(np.sum(doubled))" in shown.getvalue() and "(3,)" in shown.getvalue()


def test_a_block_in_a_function():
    x, runs, earlier = la.Variable(X), [], 3.0
    for scale in 1.0, 2.0:
        with la.trace(), np.errstate(all="ignore"):
            runs.append(scale)
            y = np.zeros(2)
            y[0] = float(x[0]) * scale * earlier
            total = sum(math.sin(v) for v in y)
            earlier = 3.0
        x.cleargrad()
        total.backward()
        assert_allclose(x.grad, [3 * scale * np.cos(1.5 * scale), 0, 0])
    assert runs == [1, 2] and type(np.zeros(2)) is np.ndarray


def test_a_block_that_raises_keeps_its_variables():
    tracer, steps = sys.gettrace(), 0
    with pytest.raises(KeyError), la.trace():
        steps += 1
        raise KeyError
    assert steps == 1 and sys.gettrace() is tracer


def test_a_block_that_returns():
    def f(x):
        with la.trace():
            return np.sum(np.array([x[0], math.sin(x[1])]))

    f(x := la.Variable(X)).backward()
    assert_allclose(x.grad, [1, np.cos(1), 0])


SCRIPT = """
import numpy as np, lazyad as la
x, runs = la.Variable(np.ones(2)), 0
def loss(x):
    return float(x[1]) ** 3
with la.trace():
    runs += 1
    y = np.zeros(2)
    y[0] = float(x[0]) ** 2
    total = y.sum() + loss(x)
total.backward()
"""


def test_a_block_in_a_module(tmp_path):
    module = imported(tmp_path / "script.py", SCRIPT)
    assert module.x.grad.tolist() == [2, 3] and module.runs == 1


def test_a_notebook_cell(monkeypatch):
    """IPython keeps a cell's text in linecache, and runs its statements one by one."""
    file, names = "<cell 1>", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, file, (0, None, SCRIPT.splitlines(keepends=True), file))
    for statement in ast.parse(SCRIPT).body:
        exec(compile(ast.Module([statement], []), file, "exec"), names)
    assert names["x"].grad.tolist() == [2, 3] and names["runs"] == 1


def test_an_inner_function_without_source_finds_its_globals():
    names = without_source("return la.grad(lambda t: K * math.sin(t))(x)")
    names["la"] = la
    assert la.grad(names["f"])(1.0) == pytest.approx(-2 * math.sin(1))
