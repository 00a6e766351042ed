"""The `cupy` fixture runs a test twice: on an emulated GPU, and on a real one if there is one."""

import shutil
import sys

import pytest

from lazyad.devices import cuda


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def cupy(request, monkeypatch):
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
