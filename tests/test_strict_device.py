"""Every op's value and gradient on array-api-strict's second device, which refuses host arrays."""

import array_api_strict as strict
import numpy as np
import pytest
from test_gpu_ops import differentiated
from test_ops import CASES, assert_same

import lazyad as la
from lazyad.devices.standard import StandardDevice
from lazyad.graph import devices
from lazyad.graph.trees import flatten

SECOND = strict.Device("device1")
#: These, or their rules, index by arrays in ways that the standard lacks.
BY_POSITIONS = {"diagonal", "repeat", "sort", "take", "take_along_axis", "trace"}
BY_POSITIONS |= {"unique_all", "unique_counts", "unique_inverse", "unique_values"}


class Strict(StandardDevice):
    def dtype_of(self, array):
        return np.dtype(str(array.dtype).rpartition(".")[2])

    def download(self, array):
        assert array.device == SECOND
        return np.array(np.from_dlpack(array.to_device(strict.Device("CPU_DEVICE"))))

    def _getitem(self, operator, x, *arrays, index):
        if arrays:
            raise self.lacks("indexing by arrays")
        return super()._getitem(operator, x, index=index)


DEVICE = Strict("strict", strict, device=SECOND)


@pytest.fixture(autouse=True)
def _found(monkeypatch):
    kind = type(strict.asarray(0))
    monkeypatch.setattr(devices, "FINDERS", [lambda x: DEVICE if type(x) is kind else None])


def is_expressible(function, sample):
    step, arrays = differentiated(function, sample, False)
    try:
        found = step(*map(DEVICE.place, arrays))
    except la.UnsupportedError:
        return False
    except TypeError as error:
        if "dtypes are allowed" in str(error):
            return False
        raise
    parts = [DEVICE.download(x) if devices.device_of(x) else x for x in flatten(found)[0]]
    assert_same(parts, flatten(step(*arrays))[0], 1e-10)
    return True


def test_all_that_the_standard_has_runs_without_the_host():
    refused = {case.values[0] for case in CASES if not is_expressible(*case.values)}
    standard = {
        getattr(ours, name, None)
        for ours, theirs in [(np, strict), (np.linalg, strict.linalg), (np.fft, strict.fft)]
        for name in theirs.__all__
    }
    assert {function.__name__ for function in refused & standard} <= BY_POSITIONS
    assert len(refused) < len({case.values[0] for case in CASES}) / 2
