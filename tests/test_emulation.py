"""CuPy's refusals and odd values, which the emulated GPU has to share with the real one."""

import importlib

import numpy as np
import pytest


def special():
    return importlib.import_module("cupyx.scipy.special")


REFUSED = {
    "a host array": lambda cupy, x: cupy.add(x, np.ones(3)),
    "a list as an operand": lambda cupy, x: x + [1.0, 2.0, 3.0],  # noqa: RUF005
    "a number to reduce": lambda cupy, x: cupy.sum(2.0),
    "a tuple of keys": lambda cupy, x: cupy.lexsort((x, x)),
    "isin of a list": lambda cupy, x: cupy.isin(x, [1.0]),
    "digitize by a list": lambda cupy, x: cupy.digitize(x, [0.0, 1.0]),
    "array_equal to a list": lambda cupy, x: cupy.array_equal(x, [1.0, 2.0, 3.0]),
    "a list of positions": lambda cupy, x: cupy.ravel_multi_index([[0], [1]], (2, 2)),
    "hermitian": lambda cupy, x: cupy.linalg.matrix_rank(cupy.eye(2), hermitian=True),
    "complex erf": lambda cupy, x: special().erf(x * 1j),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(name, cupy):
    with pytest.raises((TypeError, AttributeError, ValueError)):
        REFUSED[name](cupy, cupy.asarray(np.ones(3)))


def test_odd_values(cupy):
    one, nan = cupy.asarray(np.ones(1)), cupy.asarray(np.array([np.nan, 0, 0, 0]))
    assert ((one % 0.1).get(), (one // 0.1).get()) == (0, 10)
    assert np.isnan((one % np.inf).get()) and np.isnan(special().i0e(one * 800).get())
    assert np.isnan(cupy.convolve(nan, cupy.asarray(np.ones(2))).get()).all()
    assert cupy.nanargmax(nan * np.nan).get() <= 0
    assert cupy.power(one.astype(int), -one.astype(int)).shape == (1,)
