"""Compiled code on this platform: its symbols, its threads, and the private things it relies on."""

import os
import signal
import sys
import threading

import kernel_kinds
import numpy as np
import pytest
from helpers import is_native, versions
from numpy.testing import assert_allclose
from plans import compiled

import lazyad as la
from lazyad.compiler.cpu import cores, machine, runtime
from lazyad.graph import internals


@pytest.mark.parametrize("name", kernel_kinds.KINDS)
def test_every_kind_of_kernel(name, monkeypatch):
    monkeypatch.setenv("LAZYAD_NUM_THREADS", "3")
    kernel_kinds.check(name)


def test_tiles():
    kernel_kinds.check_tiles()


def test_pythons_loops_and_branches():
    step = kernel_kinds.check_loops()
    (version,) = versions(step)
    assert is_native(step)
    kernels = " ".join(version.plan.summary.kernels)
    assert "300 steps" in kernels and "as many steps as the data ask for" in kernels


def test_a_missing_symbol_never_reaches_a_call():
    text = "declare void @absent()\ndefine void @f() {\ncall void @absent()\nret void\n}"
    with pytest.raises(la.UnsupportedError, match="C function absent"):
        machine.Code(text)


V1 = "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"sys/fs/cgroup/cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"sys/fs/cgroup/cpu.max": "max 100000\n"}, 64),
        ("0::/a/b", {"sys/fs/cgroup/a/cpu.max": "2 1", "sys/fs/cgroup/a/b/cpu.max": "4 1"}, 2),
        ("3:memory:/\n2:cpu,cpuacct:/docker/x", {V1 + "quota_us": "5", V1 + "period_us": "10"}, 1),
        ("2:cpu,cpuacct:/", {V1 + "quota_us": "-1", V1 + "period_us": "10"}, 64),
        ("nonsense", {}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(groups, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.usable_cores(tmp_path) == expected


def test_thread_settings(monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 8)
    monkeypatch.delenv("LAZYAD_NUM_THREADS", raising=False)
    for setting, expected in ("1", 1), ("4,2", 4), ("99", 8), ("", 8), ("0", 8), ("x", 8):
        monkeypatch.setenv("OMP_NUM_THREADS", setting)
        assert cores.thread_count() == expected
    monkeypatch.setenv("LAZYAD_NUM_THREADS", "12")
    assert cores.thread_count() == 12


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform cannot fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_forking_while_another_thread_compiles(monkeypatch):
    is_compiling, has_forked, object_code = (
        threading.Event(),
        threading.Event(),
        machine.object_code,
    )

    def slowly(*args, **options):
        if not is_compiling.is_set():
            is_compiling.set()
            has_forked.wait(0.3)
        return object_code(*args, **options)

    monkeypatch.setattr(machine, "object_code", slowly)
    thread = threading.Thread(target=la.jit(lambda x: np.tan(x) * 1.2345), args=[np.ones(23)])
    thread.start()
    assert is_compiling.wait(60)
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(int(la.jit(lambda x: np.max(x * 5.4321))(np.ones(29)) != 5.4321))
        finally:
            os._exit(2)
    has_forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_dropping_code_does_not_wait_for_a_thread_that_compiles():
    held = [machine.Code("")]
    with machine.compiling:
        thread = threading.Thread(target=held.clear)
        thread.start()
        thread.join(30)
        assert not thread.is_alive()
    machine.Code("")
    assert not machine._unused


@pytest.fixture
def capsules(monkeypatch):
    """Let a test replace what SciPy's Cython modules export."""
    internals._cython_function.cache_clear()
    yield lambda module, table: monkeypatch.setattr(f"scipy.{module}.__pyx_capi__", table)
    internals._cython_function.cache_clear()


def test_a_lapack_of_64_bit_integers_is_left_to_numpy(capsules):
    import ctypes

    from scipy.linalg import cython_lapack

    new = internals._python_api("PyCapsule_New", ctypes.py_object, *[ctypes.c_char_p] * 3)
    kind = b"void (int64_t *, int64_t *, __pyx_t_5scipy_6linalg_13cython_lapack_d *, int64_t *)"
    capsules(
        "linalg.cython_lapack", dict.fromkeys(cython_lapack.__pyx_capi__, new(b"", kind, None))
    )
    a = kernel_kinds.A
    run = compiled(lambda a: [np.linalg.inv(a)], a)
    assert run.plan.calls_python
    assert_allclose(run()[0], np.linalg.inv(a))


def test_a_special_function_that_scipy_no_longer_exports_is_called_through_python(capsules):
    capsules("special.cython_special", {})
    run = compiled(lambda x: [kernel_kinds.special.gammaln(x)], kernel_kinds.X)
    assert run.plan.calls_python
    assert_allclose(run()[0], kernel_kinds.special.gammaln(kernel_kinds.X))


@pytest.mark.parametrize("field", internals.ARRAY_LAYOUT._fields)
def test_another_layout_of_arrays_is_an_error(field, monkeypatch):
    layout = internals.ARRAY_LAYOUT
    moved = layout._replace(**{field: getattr(layout, field) + 8})
    monkeypatch.setattr(internals, "ARRAY_LAYOUT", moved)
    with pytest.raises(la.UnsupportedError, match="changed in NumPy"):
        runtime.Runtime()


def test_a_private_name_that_scipy_has_lost_is_an_error(monkeypatch):
    monkeypatch.delitem(sys.modules, "lazyad.scipy.special.gamma")
    monkeypatch.delattr("scipy.special._ufuncs._zeta")
    monkeypatch.setattr("lazyad.scipy.special.declare.elementwise", lambda *_, **__: None)
    monkeypatch.setattr("lazyad.scipy.special.declare.by_formula", lambda *_: None)
    with pytest.raises(la.UnsupportedError, match=r"_zeta.*changed in SciPy"):
        internals.scipy_rules("special.gamma")


def test_the_quick_ways_are_open_here():
    assert type(internals.errstate_variable()).__name__ == "ContextVar"
    assert internals.ARRAY_CONVERTER and internals.NO_VALUE
