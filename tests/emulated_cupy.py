"""A stand-in for CuPy on the host's memory, with the habits in which CuPy differs from NumPy.

It has only names and keywords that the real package has. It refuses host arrays as operands, wraps
bad positions around, lets the first of repeated writes stay, and hides failed factorisations.
Kernels are compiled by NVRTC for sm_90, and run on the CPU under cuda_shim.h.
"""

import ctypes
import functools
import inspect
import operator
import re
import subprocess
import tempfile
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace

import cupy as real
import cupyx.scipy.special
import numpy
import scipy.special
from cupy.cuda.compiler import _NVRTCProgram

# Like the real package, this one must see NumPy unchanged inside a scope.
np = SimpleNamespace(**{name: getattr(numpy, name) for name in dir(numpy)})
_solve = numpy.linalg.solve
#: `waits` counts the copies to the host, each of which would wait for the GPU.
state = SimpleNamespace(waits=0, launches=0, captured=None, linalg="ignore")


class _Memory:
    def __init__(self, owner, ptr):
        self.owner, self.ptr = owner, ptr

    def __add__(self, offset):
        return _Memory(self.owner, self.ptr + offset)


def _wrapped(result):
    if isinstance(result, tuple | list):
        return tuple(map(_wrapped, result))
    if not isinstance(result, np.ndarray | np.generic):
        return result
    array = object.__new__(ndarray)
    array._host = np.asarray(result)
    return array


def _unwrapped(operand):
    if isinstance(operand, tuple | list):
        return type(operand)(map(_unwrapped, operand))
    if isinstance(operand, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return operand._host if isinstance(operand, ndarray) else operand


def _on_device(function, model=None):
    def call(*args, **kwargs):
        assert state.captured is None, "only kernels may be captured"
        with suppress(ValueError):  # what is compiled has no signature
            inspect.signature(model or call).bind(*args, **kwargs)
        with np.errstate(all="ignore"):
            return _wrapped(
                function(*_unwrapped(args), **{k: _unwrapped(v) for k, v in kwargs.items()})
            )

    return call


def _wrapped_around(shape, index):
    items = list(_unwrapped(index if isinstance(index, tuple) else (index,)))
    hidden, axis = len(shape) - sum(x is not None and x is not ... for x in items), 0
    for k, item in enumerate(items):
        if isinstance(item, np.ndarray) and item.dtype != bool and item.size:
            items[k] = item.astype(int) % shape[axis]
        axis += hidden if item is ... else item is not None
    return tuple(items) if any(item is ... for item in items) else (*items, ...)


class ndarray:
    device = SimpleNamespace(id=0)
    __hash__ = None

    def __init__(self, shape, dtype, memptr):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        self._host = np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(memptr.ptr))
        self._owner = memptr.owner

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(real.ndarray, name):
            raise AttributeError(name)
        member = getattr(self._host, name)
        if name in ("shape", "strides"):
            return member
        return _on_device(member) if callable(member) else _wrapped(member)

    data = property(lambda self: _Memory(self, self._host.ctypes.data))

    def get(self):
        state.waits += 1
        return self._host.copy()

    def __bool__(self):
        return bool(self.get())

    def __len__(self):
        return len(self._host)

    def __getitem__(self, index):
        return _wrapped(self._host[_wrapped_around(self.shape, index)])

    def __setitem__(self, index, value):
        positions = np.arange(self.size).reshape(self.shape)[_wrapped_around(self.shape, index)]
        values = np.empty(positions.shape, self.dtype)
        values[...] = _unwrapped(value)
        self._host.flat[positions.ravel()[::-1]] = values.ravel()[::-1]

    def __dlpack_device__(self):
        return 2, 0

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if any(
            hasattr(x, "__array_ufunc__") and not isinstance(x, ndarray | np.ndarray)
            for x in inputs
        ):
            return NotImplemented
        return _on_device(getattr(ufunc, method))(*inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        path = [*function.__module__.split(".")[1:], function.__name__]
        found = functools.reduce(lambda module, name: getattr(module, name, None), path, cupy)
        is_ours = found and set(types) <= {ndarray, np.ndarray}
        return found(*args, **kwargs) if is_ours else NotImplemented


for _name, _method in vars(np.lib.mixins.NDArrayOperatorsMixin).items():
    if callable(_method):
        setattr(ndarray, _name, _method)


class _Ufunc:
    def __init__(self, ufunc):
        self.ufunc = ufunc

    def __call__(self, *args):
        return _on_device(self.ufunc)(*args)

    def at(self, target, index, value):
        if target.dtype.char not in {np.add: "iIlLqQefd", np.maximum: "iILQfd"}[self.ufunc]:
            raise TypeError(f"{self.ufunc.__name__}.at does not support {target.dtype}")
        self.ufunc.at(target._host, _wrapped_around(target.shape, index), _unwrapped(value))


class _Namespace(ModuleType):
    def __init__(self, model, host, **members):
        super().__init__(model.__name__)
        vars(self).update(members, _model=model, _numpy=host)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        model, function = getattr(self._model, name), getattr(self._numpy, name)
        return _Ufunc(function) if isinstance(function, np.ufunc) else _on_device(function, model)


def _asarray(a, dtype=None, order=None, *, copy=None):
    is_ours = isinstance(a, ndarray)
    return _wrapped(
        np.array(a._host if is_ours else a, dtype, order=order, copy=copy if is_ours else True)
    )


def _empty(shape, dtype=float):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[...] = 0xA5
    return _wrapped(array)


def _silently(function):
    def call(*arrays):
        if len(arrays) == 2 and arrays[0].shape[:-1] != arrays[1].shape[:-1]:
            raise ValueError("stacks do not broadcast")
        state.waits += state.linalg == "raise"
        try:
            return function(*arrays)
        except np.linalg.LinAlgError:
            if state.linalg == "raise":
                raise
            return np.ones_like(arrays[-1])

    return _on_device(call)


def _solve_triangular(a, b, *, lower, check_finite):
    return _silently(lambda a, b: _solve((np.tril if lower else np.triu)(a), b))(a, b)


@contextmanager
def _errstate(*, linalg):
    state.linalg = linalg
    try:
        yield
    finally:
        state.linalg = "ignore"


@functools.cache
def _compiled(code, options):
    cubin, _ = _NVRTCProgram(code, method="cubin").compile((*options, "-arch=sm_90", "-ftz=true"))
    assert cubin
    kernels, callers = {}, []
    for name, parameters, body in re.findall(
        r"void (\w+)\((.*?)\) \{(.*?)(?=extern|\Z)", code, re.S
    ):
        kinds = [parameter.rsplit(" ", 1)[0] for parameter in parameters.split(",")]
        kernels[name] = ["*" in kind for kind in kinds], "__syncthreads" in body
        args = ", ".join(f"({kind})w[{k}]" for k, kind in enumerate(kinds))
        callers.append(f'extern "C" void call_{name}(long long* w) {{ {name}({args}); }}')
    with tempfile.TemporaryDirectory() as folder:
        shim, output = Path(__file__).with_name("cuda_shim.h"), f"{folder}/kernels.so"
        command = [
            "g++",
            "-shared",
            "-fPIC",
            "-Wl,-Bsymbolic",
            "-include",
            shim,
            "-xc++",
            "-",
            "-o",
            output,
        ]
        subprocess.run(command, input="\n".join([code, *callers]), text=True, check=True)
        return ctypes.CDLL(output), kernels


class RawModule:
    def __init__(self, *, code, options):
        self.library, self.kernels = _compiled(code, options)

    def get_function(self, name):
        pointers, has_barriers = self.kernels[name]

        def launch(grid, block, args):
            # CuPy checks none of this: an array goes as a pointer, and an int as a long long.
            assert [type(arg) for arg in args] == [ndarray if p else int for p in pointers]
            assert 0 < block[0] <= 1024 and min(grid) > 0 and (*grid, 1)[1] < 1 << 16
            words = np.array([a.data.ptr if p else a for a, p in zip(args, pointers)], np.int64)
            function, (x, y, *_) = getattr(self.library, f"call_{name}"), (*grid, 1)
            run = functools.partial(
                self.library.launch, function, words.ctypes, x, y, block[0], has_barriers
            )
            if state.captured is None:
                state.launches += 1
                run()
            else:
                state.captured.append(run)

        return launch


class Stream(nullcontext):
    ptr = 0

    def __init__(self, non_blocking=False):
        super().__init__(self)

    def begin_capture(self):
        state.captured = []

    def end_capture(self):
        captured, state.captured = state.captured, None
        return SimpleNamespace(launch=lambda stream: list(map(operator.call, captured)))

    def synchronize(self):
        state.waits += 1


_failing = {name: _silently(getattr(np.linalg, name)) for name in ("solve", "inv", "cholesky")}
cupy = _Namespace(
    real,
    np,
    ndarray=ndarray,
    asarray=_asarray,
    empty=_empty,
    RawModule=RawModule,
    linalg=_Namespace(real.linalg, np.linalg, **_failing),
    fft=_Namespace(real.fft, np.fft),
    cuda=SimpleNamespace(
        Device=nullcontext,
        Stream=Stream,
        get_current_stream=Stream,
        runtime=SimpleNamespace(getDeviceCount=lambda: 1, getDevice=lambda: 0),
    ),
)
MODULES = {
    "cupy": cupy,
    "cupyx": SimpleNamespace(errstate=_errstate),
    "cupyx.scipy.special": _Namespace(cupyx.scipy.special, scipy.special),
    "cupyx.scipy.linalg": SimpleNamespace(solve_triangular=_solve_triangular),
}
