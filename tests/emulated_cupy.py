"""A stand-in for CuPy on the host's memory, with the habits in which CuPy differs from NumPy.

It has only names and keywords that the real package has. It refuses host arrays, lists and arrays
of another GPU as operands, wraps bad positions around, lets the first of repeated writes stay,
hides failed factorisations, and has CuPy's wrong values. test_emulation.py holds both to that.
Kernels are compiled by NVRTC for sm_90, and run on the CPU under cuda_shim.h.
"""

import ctypes
import functools
import inspect
import operator
import re
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace

import cupy as real
import cupyx.scipy.special
import numpy
import scipy.signal
import scipy.special
from cupy.cuda.compiler import _NVRTCProgram

# Like the real package, this one must see NumPy unchanged inside a scope.
np = SimpleNamespace(**{name: getattr(numpy, name) for name in dir(numpy)})
_solve = numpy.linalg.solve
#: `waits` counts the copies to the host, each of which would wait for the GPU.
state = SimpleNamespace(waits=0, launches=0, captured=None, linalg="ignore", device=0, stream=None)


_ARRAY_ARGUMENTS = dict.fromkeys(["isin", "digitize", "array_equal", "searchsorted", "take"], 2)
_ARRAY_ARGUMENTS |= dict.fromkeys(
    ["zeros", "ones", "full", "eye", "arange", "array", "concatenate", "stack"], 0
)


class _Memory:
    def __init__(self, owner, ptr):
        self.owner, self.ptr = owner, ptr

    def __add__(self, offset):
        return _Memory(self.owner, self.ptr + offset)


class Device:
    def __init__(self, number):
        self.id, self.before = number, []

    def __enter__(self):
        self.before.append(state.device)
        state.device = self.id

    def __exit__(self, *_):
        state.device = self.before.pop()


def _wrapped(result):
    if isinstance(result, tuple | list):
        return tuple(map(_wrapped, result))
    if not isinstance(result, np.ndarray | np.generic):
        return result
    array = object.__new__(ndarray)
    array._host, array.device = np.asarray(result), Device(state.device)
    return array


def _unwrapped(operand):
    if isinstance(operand, tuple | list):
        return type(operand)(map(_unwrapped, operand))
    if isinstance(operand, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if not isinstance(operand, ndarray):
        return operand
    if operand.device.id != state.device:
        raise ValueError("The device where the array resides is different from the current device")
    return operand._host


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


def _of_arrays(function, model):
    """CuPy's functions convert nothing: they call the methods of what they are given."""
    call, count = _on_device(function, model), _ARRAY_ARGUMENTS.get(function.__name__, 1)

    def checked(*args, **kwargs):
        if not all(isinstance(arg, ndarray) for arg in args[:count]):
            raise TypeError(f"{function.__name__} needs CuPy's arrays")
        return call(*args, **kwargs)

    return checked


def _wrapped_around(shape, index):
    items = list(_unwrapped(index if isinstance(index, tuple) else (index,)))
    hidden, axis = len(shape) - sum(x is not None and x is not ... for x in items), 0
    for k, item in enumerate(items):
        if isinstance(item, np.ndarray) and item.dtype != bool and item.size:
            items[k] = item.astype(int) % shape[axis]
        axis += hidden if item is ... else item is not None
    return tuple(items) if any(item is ... for item in items) else (*items, ...)


class ndarray:
    __hash__ = None

    def __init__(self, shape, dtype, memptr):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        self._host = np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(memptr.ptr))
        self._owner, self.device = memptr.owner, memptr.owner.device

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(real.ndarray, name):
            raise AttributeError(name)
        member = getattr(self._host, name)
        if name in ("shape", "strides"):
            return member
        if callable(member):
            return lambda *args, **kwargs: _on_device(operator.methodcaller(name, *args, **kwargs))(
                self
            )
        with self.device:
            return _wrapped(member)

    data = property(lambda self: _Memory(self, self._host.ctypes.data))

    def get(self):
        state.waits += 1
        return _unwrapped(self).copy()

    def __bool__(self):
        return bool(self.get())

    def __len__(self):
        return len(self._host)

    def __getitem__(self, index):
        with self.device:
            return _wrapped(self._host[_wrapped_around(self.shape, index)])

    def __setitem__(self, index, value):
        positions = np.arange(self.size).reshape(self.shape)[_wrapped_around(self.shape, index)]
        values = np.empty(positions.shape, self.dtype)
        values[...] = _unwrapped(value)
        _unwrapped(self).flat[positions.ravel()[::-1]] = values.ravel()[::-1]

    def __dlpack_device__(self):
        return 2, self.device.id

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if any(
            hasattr(x, "__array_ufunc__") and not isinstance(x, ndarray | np.ndarray)
            for x in inputs
        ):
            return NotImplemented
        if method == "__call__" and not kwargs:
            return _Ufunc(ufunc)(*inputs)
        return _on_device(getattr(ufunc, method))(*inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        path = [*function.__module__.split(".")[1:], function.__name__]
        found = functools.reduce(lambda module, name: getattr(module, name, None), path, cupy)
        is_ours = found and set(types) <= {ndarray, np.ndarray}
        return found(*args, **kwargs) if is_ours else NotImplemented


for _name, _method in vars(np.lib.mixins.NDArrayOperatorsMixin).items():
    if callable(_method):
        setattr(ndarray, _name, _method)


def _through_fft(a, v, mode="full"):
    return scipy.signal.fftconvolve(a, v, mode).astype(np.result_type(a, v))


def _masked_shift(shift):
    return lambda a, b: shift(a, (b % 2**32 if b.itemsize == 8 else b).astype(b.dtype))


#: By name: the kinds of operand for which CuPy computes another thing, and what that is.
_HABITS = {
    "remainder": ("f", lambda a, b: a - np.floor(a / b) * b),
    "floor_divide": ("f", lambda a, b: np.floor(a / b)),
    "fmod": ("iu", lambda a, b: np.fmod(a * 1.0, b * 1.0).astype(np.result_type(a, b))),
    "power": ("i", lambda a, b: np.power(a, np.maximum(b, 0))),
    "left_shift": ("i", _masked_shift(np.left_shift)),
    "right_shift": ("i", _masked_shift(np.right_shift)),
    "expm1": ("c", lambda x: np.exp(x) - 1),
    "i0e": ("f", lambda x: np.exp(-abs(x)) * scipy.special.i0(x)),
    "k0e": ("f", lambda x: np.exp(x) * scipy.special.k0(x)),
}


class _Ufunc:
    def __init__(self, ufunc, model=None):
        self.ufunc, self.types = ufunc, "".join(getattr(model, "types", "D"))

    def __call__(self, *args):
        kinds = {arg.dtype.kind for arg in args if isinstance(arg, ndarray)}
        if any(type(arg) in (list, tuple) for arg in args):
            raise TypeError("Unsupported type <class 'list'>")
        if "c" in kinds and "D" not in self.types:
            raise TypeError(f"Wrong type of arguments for {self.ufunc.__name__}")
        odd_kinds, habit = _HABITS.get(self.ufunc.__name__, ("", None))
        return _on_device(habit if kinds and kinds <= set(odd_kinds) else self.ufunc)(*args)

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
        return (_Ufunc if isinstance(function, np.ufunc) else _of_arrays)(function, model)


def _asarray(a, dtype=None, order=None, *, copy=None):
    is_ours = isinstance(a, ndarray)
    return _wrapped(
        np.array(
            _unwrapped(a) if is_ours else a, dtype, order=order, copy=copy if is_ours else True
        )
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
            _unwrapped(args)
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


class Event:
    """All work is done at once here, but `waited` shows what a stream was made to wait for."""

    def __init__(self, disable_timing=False):
        self.stream = None

    def record(self, stream=None):
        self.stream = stream or _current_stream()

    def synchronize(self):
        pass


def _current_stream():
    return state.stream or _DEFAULT_STREAM


class Stream:
    def __init__(self, non_blocking=False):
        self.waited = []

    def __enter__(self):
        self.before, state.stream = state.stream, self
        return self

    def __exit__(self, *_):
        state.stream = self.before

    def wait_event(self, event):
        self.waited = [*self.waited[-9:], event.stream]

    def begin_capture(self):
        state.captured = []

    def end_capture(self):
        captured, state.captured = state.captured, None
        return SimpleNamespace(launch=lambda stream: list(map(operator.call, captured)))

    def synchronize(self):
        state.waits += 1


_DEFAULT_STREAM = Stream()
_failing = {name: _silently(getattr(np.linalg, name)) for name in ("solve", "inv", "cholesky")}
cupy = _Namespace(
    real,
    np,
    ndarray=ndarray,
    asarray=_asarray,
    empty=_empty,
    RawModule=RawModule,
    convolve=_on_device(_through_fft),
    nanargmax=_on_device(lambda a: np.argmax(np.where(np.isnan(a), -np.inf, a))),
    linalg=_Namespace(real.linalg, np.linalg, **_failing),
    fft=_Namespace(real.fft, np.fft),
    cuda=SimpleNamespace(
        Device=Device,
        Event=Event,
        Stream=Stream,
        get_current_stream=_current_stream,
        runtime=SimpleNamespace(getDeviceCount=lambda: 2, getDevice=lambda: state.device),
    ),
)
MODULES = {
    "cupy": cupy,
    "cupyx": SimpleNamespace(errstate=_errstate),
    "cupyx.scipy.special": _Namespace(cupyx.scipy.special, scipy.special),
    "cupyx.scipy.linalg": SimpleNamespace(solve_triangular=_solve_triangular),
}
