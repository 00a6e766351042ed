"""Installations other than this one, each imitated in a process of its own."""

import os
import platform
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from lazyad.compiler.cpu.runtime import _PYTHON_API

TESTS = Path(__file__).parent
C99_MATHS = """acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc exp exp2 expm1 fmod
hypot log log10 log1p log2 pow sin sinh tan tanh"""
#: All of these are in libSystem: C99's and POSIX's, and those that LLVM calls on Apple's systems.
ON_MACOS = {name + width for name in C99_MATHS.split() for width in ("", "f")}
ON_MACOS |= {"memcpy", "memmove", "memset", "bzero", "sched_yield", "memset_pattern16"}
ON_MACOS |= {"__sincos_stret", "__sincosf_stret", "__exp10", "__exp10f", "__chkstk_darwin"}


def run(*arguments, **settings):
    path = os.pathsep.join(map(str, [TESTS.parent, TESTS]))
    environment = {**os.environ, "PYTHONPATH": path, **settings}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(platform.system() != "Linux", reason="it runs the code as Linux would, too")
def test_all_code_compiles_for_macos_and_needs_only_what_that_has():
    symbols = set(run(TESTS / "for_macos.py", LAZYAD_NUM_THREADS="2").split())
    # lazyad hands LLVM the addresses of these.
    given = {name for name in symbols if re.match(r"lazyad[._]|scipy\.special\.", name)}
    assert {"hypotf", "sched_yield", "lazyad.signals", "scipy.special.jv"} <= symbols
    assert symbols - given - set(_PYTHON_API.split()) <= ON_MACOS


WITHOUT_COLUMNS = """
import contextlib
import numpy as np
import kernel_kinds
import lazyad as la

def store(x):
    buffer = np.zeros(2)
    buffer[0] = x[0]
    return buffer

def blocks(x):
    with la.trace():
        a = np.sum(store(x) ** 2)
    with contextlib.nullcontext(), la.trace(), np.errstate(all="ignore"):
        b = np.sum(store(x) ** 3)
    with (
        la.trace(
        ),
    ):
        c = np.sum(store(x) * 5)
    return a + b + c

x = la.Variable(np.array([2.0, 1.0]))
blocks(x).backward()
assert x.grad.tolist() == [4 + 12 + 5, 0]
f, g = lambda x: np.sum(store(x) * 2), lambda x: np.sum(store(x) * 3)
assert [la.grad(h)(x.value)[0] for h in (g, f)] == [3, 2]
assert la.grad(lambda x: (lambda: store(x)[0] * 2)() + (lambda: store(x)[0] * 5)())(x.value)[0] == 7
step = kernel_kinds.check_loops()
print(len(list(step._lazyad_jit)), next(iter(step._lazyad_jit)).plan.kernel_count)
"""


def test_code_without_columns_gives_the_same_gradients_and_plans(tmp_path):
    (script := tmp_path / "script.py").write_text(WITHOUT_COLUMNS)
    # Python would cache the bytecode without its columns.
    assert run("-B", script, PYTHONNODEBUGRANGES="1") == run(script)


HOMEBREW = """
import logging, re, sys, sysconfig
import numpy as np

get_path = sysconfig.get_path
sysconfig.get_path = lambda name, *a: sys.argv[1] if name == "stdlib" else get_path(name, *a)
import lazyad as la

def f(x):
    logging.getLogger("model").debug("called")
    return np.sum(x) * len(re.sub("a+", "b", "caat"))

step = la.jit(f)
assert [step(np.ones(2) * k) for k in (1, 2, 3)] == [6, 12, 18]
assert step._lazyad_jit.replays and not step._lazyad_jit.obstacle
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it makes a symbolic link")
def test_a_standard_library_that_is_reached_through_a_link_is_not_the_users(tmp_path):
    (link := tmp_path / "opt").symlink_to(sysconfig.get_path("stdlib"))
    (script := tmp_path / "script.py").write_text(HOMEBREW)
    run(script, link)


WITHOUT_PRIVATE_NAMES = """
import numpy as np
import pytest

del np._core.umath._extobj_contextvar, np._core._multiarray_umath._array_converter
import lazyad as la

step = la.jit(la.grad(lambda x: np.sum(np.log(x))))
assert [step(np.full(1, x))[0] for x in (2.0, 4.0)] == [0.5, 0.25] and step._lazyad_jit.replays
assert np.geterr()["divide"] == "warn"
with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
    step(np.zeros(1))
"""


def test_numpy_without_its_private_names(tmp_path):
    (script := tmp_path / "script.py").write_text(WITHOUT_PRIVATE_NAMES)
    run(script)
