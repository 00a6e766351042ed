"""NVIDIA's GPUs, through CuPy. Where CuPy would differ from NumPy in silence, it is made not to."""

import importlib
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from lazyad.devices.cuda_ufuncs import run_ufunc
from lazyad.devices.standard import StandardDevice
from lazyad.errors import DeviceError
from lazyad.graph.devices import OnDevice
from lazyad.ops.indexing import LAST_WRITES

_INSTALL = 'In lazyad\'s source folder, run pip install ".[cuda12]", or ".[cuda13]" for CUDA 13.'
_ATOMIC_DTYPES = "iIlLqQefd"
_DLPACK_CUDA = 2


def named(name: str) -> "Cuda":
    """Return the GPU "cuda:<number>"; "cuda" is CuPy's current one."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise DeviceError(f"{name!r} needs CuPy, which cannot be imported.\n{_INSTALL}") from error
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        remedy = "Install NVIDIA's driver, and check that nvidia-smi lists a GPU."
        raise DeviceError(f"{name!r} needs a GPU and its driver: {error}\n{remedy}") from error
    number = name.partition(":")[2] or str(cupy.cuda.runtime.getDevice())
    if not number.isdecimal() or int(number) >= count:
        raise DeviceError(f"there is no {name!r}: this machine has {count} GPUs, counted from 0")
    return numbered(int(number))


class Cuda(StandardDevice):
    def __init__(self, number: int) -> None:
        super().__init__(f"cuda:{number}", importlib.import_module("cupy"))
        self.number, self.dlpack_id = number, (_DLPACK_CUDA, number)

    def selected(self) -> Any:
        """Return a context in which this is CuPy's current device."""
        return self.xp.cuda.Device(self.number)

    def native_dtype(self, dtype: Any) -> Any:
        if np.dtype(dtype).char in "gG":
            raise self.lacks("long double")
        return dtype

    def dtype_of(self, array: Any) -> Any:
        return array.dtype

    def place(self, value: Any, *, copy: bool = False) -> Any:
        if type(value) is OnDevice and value.device is self and not copy:
            return value.array
        with self.selected():
            if type(value) is OnDevice and value.device is self:
                return value.array.copy()
            return super().place(value, copy=copy)

    def download(self, array: Any) -> Any:
        with self.selected():
            return array.get()

    def cast(self, value: Any, dtype: Any) -> Any:
        if type(value) is OnDevice and value.device is self and value.dtype == dtype:
            return value.array
        with self.selected():
            return super().cast(value, dtype)

    def call(self, function: Any, values: Any, params: Any) -> Any:
        with self.selected():
            return super().call(function, values, params)

    def same_bits(self, a: Any, b: Any) -> bool:
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        with self.selected():
            first, second = (self.xp.ascontiguousarray(x).ravel().view(np.uint8) for x in (a, b))
            return bool((first == second).all())

    def zeros(self, shape: Any, dtype: Any) -> Any:
        with self.selected():
            return super().zeros(shape, dtype)

    def run(self, operator: Any, /, *values: Any, **params: Any) -> Any:
        with self.selected():
            return super().run(operator, *values, **params)

    def ufunc(self, ufunc: Any) -> Any:
        return partial(run_ufunc, self.xp, ufunc)

    def diagonal(self, array: Any, offset: int) -> Any:
        return array.diagonal(offset, array.ndim - 2, array.ndim - 1)

    def linalg(self, operator: Any, *values: Any, **params: Any) -> Any:
        if operator is LAST_WRITES:
            shape = params["shape"]
            winners, order = self._winners(shape, self.index(shape, params["index"], values))
            return winners == order
        if operator.name in ("det", "slogdet"):  # a singular matrix is no failure here
            return super().linalg(operator, *values, **params)
        # By default, CuPy hands back whatever a failed factorisation has left.
        with importlib.import_module("cupyx").errstate(linalg="raise"):
            if operator.name != "triangular_solve":
                return super().linalg(operator, *values, **params)
            a, b = self.as_one_stack([self.cast(x, values[1].dtype) for x in values])
            if (self.diagonal(a, 0) == 0).any():
                raise LinAlgError("Singular matrix")
            solve = importlib.import_module("cupyx.scipy.linalg").solve_triangular
            return solve(a.copy(), b.copy(), lower=params["lower"], check_finite=False)

    def _winners(self, shape: Any, index: tuple[Any, ...]) -> tuple[Any, Any]:
        """Number the writes, and give each the number of the last one to its position."""
        latest = self.xp.empty(shape, np.uint64)
        latest[index] = 0
        part = latest[index]
        order = self.xp.arange(part.size, dtype=np.uint64).reshape(part.shape)
        self.xp.maximum.at(latest, index, order)
        return latest[index], order

    def scatter(self, target: Any, index: tuple[Any, ...], value: Any, *, is_sum: bool) -> None:
        xp = self.xp
        if not is_sum:
            # Any of the writers to a position may win, so they all write the last one's value.
            winners, _ = self._winners(target.shape, index)
            shape = (1,) * (value.ndim - winners.ndim) + winners.shape
            target[index] = xp.broadcast_to(value, shape).ravel()[winners.astype(np.int64)]
        elif target.dtype.kind == "c":
            xp.add.at(target.real, index, value.real)
            xp.add.at(target.imag, index, value.imag)
        elif target.dtype.char in _ATOMIC_DTYPES:
            xp.add.at(target, index, value)
        else:
            raise self.lacks(f"np.add.at for {target.dtype}")


numbered = cache(Cuda)
