"""Where the array API standard asks more of lazyad.numpy than NumPy gives."""

import inspect
from operator import attrgetter

import array_api_strict as strict
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lazyad as la
import lazyad.numpy as xp

KEYS = np.array([[3.0, 1, 3, 2] * 9, [0, 5, 5, -1] * 9])


@pytest.mark.parametrize(
    "path", ["clip", "sort", "argsort", "asarray", "from_dlpack", "fft.fftfreq", "fft.rfftfreq"]
)
def test_signatures(path):
    ours, standard = (inspect.signature(attrgetter(path)(m)).parameters for m in (xp, strict))
    for position, (name, parameter) in enumerate(standard.items()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            assert list(ours)[position] == name
        elif parameter.kind is parameter.KEYWORD_ONLY:
            assert name in ours


@pytest.mark.parametrize("dtype", [float, np.int8, np.uint8])
@pytest.mark.parametrize("descending", [False, True])
def test_sorting_is_stable_either_way(descending, dtype):
    keys = KEYS.astype(int).astype(dtype)
    for name in "sort", "argsort":
        expected = getattr(strict, name)(strict.asarray(keys), descending=descending)
        for given in keys, xp.asarray(keys):
            found = getattr(xp, name)(given, descending=descending)
            assert_array_equal(found, np.from_dlpack(expected), strict=True)


def test_both_spellings_and_their_gradients():
    def f(x):
        clipped = xp.clip(x, min=0) + xp.clip(x, a_min=None, a_max=2.5) + xp.clip(x, 0, 2.5)
        return xp.sort(x, descending=True)[0] + xp.sort(x, 0, "heapsort")[0] + xp.sum(clipped)

    assert_array_equal(la.grad(f)(np.array([1.0, -1, 3])), [3, 2, 2])


def test_types():
    limits = xp.finfo(xp.ones(1, xp.float32))
    assert {type(getattr(limits, name)) for name in ("eps", "max", "min", "smallest_normal")} == {
        float
    }
    assert (limits.bits, limits.dtype, limits.eps, limits.nmant) == (32, xp.float32, 2**-23, 23)
    several = list if xp.__array_api_version__ < "2025.12" else tuple
    x = xp.ones(2)
    assert type(xp.meshgrid(x, x)) is type(xp.broadcast_arrays(x, x)) is several
    frequencies = xp.fft.fftfreq(4, d=0.5, dtype=xp.float32, device=x.device)
    assert frequencies.__array_namespace__() is xp
    assert_array_equal(frequencies, np.array([0, 0.5, -1, -0.5], "f"), strict=True)


def test_dlpack_loses_no_gradient():
    x = xp.asarray([1.0, 2.0])
    assert x.__dlpack_device__() == (1, 0)
    assert_array_equal(np.from_dlpack(x), [1, 2])
    assert xp.from_dlpack(strict.asarray([1.0])).__array_namespace__() is xp
    assert_allclose(la.grad(lambda v: xp.sum(xp.from_dlpack(v) ** 2))(np.ones(2)), 2)
    with pytest.raises(la.ConversionError, match="DLPack"):
        np.from_dlpack(la.Variable(np.ones(2)) * 2)
    with pytest.raises(BufferError):
        x.__dlpack__(copy=False)


@pytest.mark.parametrize("join", [np.vstack, np.hstack, np.stack, np.concatenate])
def test_joining_honours_casting(join):
    x = np.array([1.5, 2.5])
    assert_array_equal(la.grad(lambda v: np.sum(join([v, v], casting="no")))(x), [2, 2])
    assert_array_equal(join([la.Variable(x)], dtype=int, casting="unsafe").value.ravel(), [1, 2])
    with pytest.raises(TypeError, match="'no'"):
        join([la.Variable(x), x.astype("f")], casting="no")
