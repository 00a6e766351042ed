"""What every test runs under, and the `cupy` fixture."""

import shutil
import signal
import sys

import pytest
from broken_plans import FAULTS

from lazyad.devices import cuda
from lazyad.replay import driver


def pytest_configure():
    # A job started in the background ignores Ctrl-C, and the tests of that would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--break-plans", choices=FAULTS, help="give the compiler a fault, which the tests must see"
    )


@pytest.fixture(autouse=True)
def broken_plans(request, monkeypatch):
    if fault := request.config.getoption("--break-plans", None):
        FAULTS[fault](monkeypatch)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Fail a test in which eager mode has covered for a plan, however right the results are."""
    driver.false_alarms.clear()
    result = yield
    assert not driver.false_alarms, "a plan declined what eager mode then computed"
    return result


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def cupy(request, monkeypatch):
    """Run a test twice: on an emulated GPU, and on a real one if there is one."""
    if request.param == "gpu":
        try:
            cuda.named("cuda")
        except cuda.DeviceError as error:
            pytest.skip(str(error).splitlines()[0])
        yield sys.modules["cupy"]
        return
    if not shutil.which("g++"):
        pytest.skip("the emulated GPU needs g++")
    pytest.importorskip("cupy", reason="the emulated GPU needs CuPy and NVRTC, but no driver")
    import emulated_cupy

    for name, module in emulated_cupy.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    cuda.numbered.cache_clear()
    yield emulated_cupy.cupy
    cuda.numbered.cache_clear()
