"""The primitives on any library that follows the array API standard, family by family.

NumPy decides every dtype, and checks what it can without values.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from lazyad.devices.regions import REGIONS
from lazyad.graph.arrays import PYTHON_NUMBERS, as_numeric, same_bits
from lazyad.graph.devices import Device, OnDevice, device_of, on_host
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.internals import NO_VALUE
from lazyad.graph.nodes import describe, leaf
from lazyad.graph.operators import Broadcasted
from lazyad.graph.state import modes
from lazyad.graph.subgraphs import as_number
from lazyad.ops.indexing import ARRAY, spelled_out
from lazyad.ops.selection import in_reverse_order

_STANDARD_NAMES = {
    **{f"arc{name}": f"a{name}" for name in "sin cos tan tan2 sinh cosh tanh".split()},  # noqa: SIM905
    **{"power": "pow", "float_power": "pow", "absolute": "abs", "fabs": "abs", "rint": "round"},
    **{"conjugate": "conj", "invert": "bitwise_invert", "left_shift": "bitwise_left_shift"},
    **{"right_shift": "bitwise_right_shift", "transpose": "permute_dims", "concatenate": "concat"},
    **{"cumsum": "cumulative_sum", "cumprod": "cumulative_prod"},
}
# These primitives are written in NumPy's own functions, and so run on nodes as they stand.
_COMPOSED = frozenset({"cofactors", "cofactor_change"})
#: How many products of a convolution are held at a time.
_MOST_TERMS = 1 << 22


def _overflows(value: Any, dtype: Any) -> bool:
    if type(value) is not int or dtype.kind not in "iu":
        return False
    return not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


class StandardDevice(Device):
    def __init__(self, name: str, xp: Any, **placement: Any) -> None:
        #: `placement` is what the library's constructors need to be told.
        self.name, self.xp, self.placement = name, xp, placement

    def native_dtype(self, dtype: Any) -> Any:
        return self.function(np.dtype(dtype).name)

    def function(self, name: str, module: Any = None) -> Any:
        module = module or self.xp
        found = getattr(module, name, None) or getattr(module, _STANDARD_NAMES.get(name, ""), None)
        if found is None:
            raise self.lacks(name)
        return found

    def place(self, value: Any, *, copy: bool = False) -> Any:
        if type(value) is OnDevice and value.device is self:
            return self.xp.asarray(value.array, copy=True) if copy else value.array
        array = np.asarray(on_host(value))
        core = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
        dtype = self.native_dtype(array.dtype)
        placed = self.xp.asarray(np.array(core, order="C"), dtype=dtype, **self.placement)
        if core.shape == array.shape:
            return placed
        placed = self.xp.broadcast_to(placed, array.shape)
        return self.xp.asarray(placed, copy=True) if copy else placed

    def same_bits(self, a: Any, b: Any) -> bool:
        return same_bits(self.download(a), self.download(b))

    def zeros(self, shape: Any, dtype: Any) -> Any:
        return self.xp.zeros(shape, dtype=self.native_dtype(dtype), **self.placement)

    def cast(self, value: Any, dtype: Any) -> Any:
        if type(value) is not OnDevice:
            return self.place(np.asarray(value).astype(dtype, copy=False))
        return self._converted(self.place(value), dtype)

    def _converted(self, array: Any, dtype: Any) -> Any:
        if (found := self.dtype_of(array)) == dtype:
            return array
        array = self.xp.real(array) if found.kind == "c" and dtype.kind in "fiu" else array
        return self.xp.astype(array, self.native_dtype(dtype))

    def run(self, operator: Any, /, *values: Any, **params: Any) -> Any:
        family = operator.family
        if family in ("guard", "pick"):
            return operator.forward(*map(on_host, values), **params)
        if family in REGIONS:
            results = REGIONS[family](self, *values, **params)
            return tuple(OnDevice(self, self.place(x), is_scalar=True) for x in results)
        if family == "unfilled":
            return OnDevice(self, self.zeros(params["shape"], params["dtype"]))
        if family == "check":
            operator.forward(None, on_host(values[1]), **params)
            family = "identity"
        if not operator.trusted:
            if isinstance(operator, Broadcasted) and not isinstance(operator.function, np.ufunc):
                raise self.lacks(f"{operator}, a Python function of single elements")
            return self.call(operator.function, values, params)
        if operator.name in _COMPOSED:
            return self.on_nodes(operator.forward, values, params)
        if operator.partial or family == "join":
            result = getattr(self, f"_{family}")(operator, *values, **params)
            has_dots = ... in params.get("index", (...,))
            return OnDevice(self, result, is_scalar=not (operator.gives_array or has_dots))
        shape, dtype = self._form(operator, values, params)
        if type(shape) is list:
            is_empty = all(0 in part for part in shape)
            if is_empty:
                parts = map(self.zeros, shape, dtype)
            else:
                parts = self.linalg(operator, *values, **params)
            arrays = map(self._converted, parts, dtype)
            return tuple(OnDevice(self, array, is_scalar=True) for array in arrays)
        if 0 in shape:
            return OnDevice(self, self.zeros(shape, dtype))
        method = getattr(self, f"_{family}", None)
        if method is None:
            result = self.linalg(operator, *values, **params)
        else:
            result = method(operator, dtype, *values, **params)
        is_same = family in ("identity", "barrier", "transfer")
        was_array = type(values[0]) is ndarray or not getattr(values[0], "is_scalar", True)
        is_scalar = not (was_array if is_same else operator.gives_array)
        return OnDevice(self, self._converted(result, dtype), is_scalar=is_scalar)

    def _form(self, operator: Any, values: Sequence[Any], params: Any) -> tuple[Any, Any]:
        if operator.infer is None:
            return (), np.dtype(bool)
        shape, dtype = operator.infer(*map(leaf, values), **params)
        return shape, dtype

    def call(self, function: Any, values: Sequence[Any], params: Mapping[str, Any]) -> Any:
        # A device's arrays cannot be made read-only, so the function gets copies.
        given = [x if type(x) in PYTHON_NUMBERS else self.place(x, copy=True) for x in values]
        with modes(scope=None):
            return self.captured(function(*given, **params))

    def captured(self, result: Any) -> Any:
        if isinstance(result, tuple):
            return tuple(map(self.captured, result))
        result = result.node.output if isinstance(result, ArrayNode) else result
        array = self.place(as_numeric(result, copy=False), copy=device_of(result) is self)
        return OnDevice(self, array, is_scalar=True)

    def on_nodes(self, function: Any, values: Sequence[Any], params: Mapping[str, Any]) -> Any:
        constants = [wrap(leaf(OnDevice(self, self.place(value)))) for value in values]
        return function(*constants, **params).node.output

    def _identity(self, operator: Any, dtype: Any, x: Any, *_: Any, **remarks: Any) -> Any:
        """The remarks are for the rule or for an error's message, and never change the value."""
        return self.place(x)

    _barrier = _transfer = _scalar = _identity

    def _elementwise(self, operator: Any, dtype: Any, /, *values: Any, **params: Any) -> Any:
        xp, function = self.xp, operator.function
        self._refuse(operator, params, but=("dtype", "order"))  # a device's layout is not visible
        if function in (np.astype, np.copy, as_number):
            return xp.asarray(self.cast(values[0], dtype), copy=True)
        if operator.name == "binary_exponent":
            return self.function("frexp")(self.place(values[0]))[1]
        if function is np.where:
            condition, *choices = values
            return xp.where(
                self.cast(condition, np.dtype(bool)), *self._typed(choices, [dtype] * 2)
            )
        ufunc = operator.ufunc or function
        if not isinstance(ufunc, np.ufunc):
            return self.ufunc(function)(*map(self.place, values))
        kinds = [type(x) if type(x) in (int, float, complex) else describe(x)[1] for x in values]
        is_logical = ufunc.__name__.startswith("logical")
        dtypes = [dtype] * 2 if is_logical else ufunc.resolve_dtypes((*kinds, None))
        if any(map(_overflows, values, dtypes)):
            # NumPy raises, but for a comparison, which every element then answers alike.
            answer = ufunc(*(x if type(x) is int else np.zeros((), x.dtype) for x in values))
            shape = np.broadcast_shapes(*(describe(x)[0] for x in values))
            return self.place(np.broadcast_to(answer, shape), copy=True)
        args = self._typed(values, dtypes)
        result = self.ufunc(ufunc)(*args)
        if operator.ufunc is None or operator.family == "python":
            return result
        g, d = args
        is_zero = (g == 0) | (d == 0) if operator.name == "times_gradient" else g == 0
        if type(is_zero) is bool:
            return xp.zeros_like(result) if is_zero else result
        return xp.where(is_zero, 0, result)

    _python = _elementwise

    def _refuse(self, operator: Any, params: Mapping[str, Any], but: Sequence[str] = ()) -> None:
        if others := params.keys() - but:
            raise self.lacks(f"{operator.name} with the keyword {', '.join(sorted(others))}")

    def ufunc(self, ufunc: Any) -> Any:
        return self.function(ufunc.__name__)

    def _typed(self, values: Sequence[Any], dtypes: Sequence[Any]) -> list[Any]:
        """Convert operands. Beside an array of its dtype, a number need not be uploaded."""
        beside = {d for x, d in zip(values, dtypes) if type(x) is OnDevice and d.kind in "fc"}
        return [
            d.type(x).item()
            if d in beside and type(x) is not OnDevice and not np.ndim(x)
            else self.cast(x, d)
            for x, d in zip(values, dtypes)
        ]

    def _view(self, operator: Any, dtype: Any, x: Any, **params: Any) -> Any:
        array = self.place(x)
        if operator.function is np.diagonal:
            return self.diagonal(array, params["offset"])
        return self.function(operator.name)(array, *params.values())

    def diagonal(self, array: Any, offset: int) -> Any:
        return self.xp.linalg.diagonal(array, offset=offset)

    def _trace(self, operator: Any, dtype: Any, x: Any) -> Any:
        return self.xp.sum(self.diagonal(self.place(x), 0), axis=-1)

    def _join(self, operator: Any, *parts: Any, axis: int) -> Any:
        dtype = np.result_type(*(describe(part)[1] for part in parts))
        return self.function(operator.name)([self.cast(part, dtype) for part in parts], axis=axis)

    def _reduction(self, operator: Any, dtype: Any, x: Any, **params: Any) -> Any:
        params = params if x.shape else {}
        return self.function(operator.name)(self.cast(x, dtype), **params)

    _scan = _reduction

    def _position(self, operator: Any, dtype: Any, x: Any, *, axis: int) -> Any:
        return self.function(operator.name)(self.place(x), axis=axis)

    def _ranking(self, operator: Any, dtype: Any, x: Any, *, axis: int, **params: Any) -> Any:
        """A stable sort is a right answer for every `kind`, and partitions at every `kth`."""
        self._refuse(operator, params, but=("kth", "kind", "order", "stable", "descending"))
        operator.function(np.zeros(x.shape[axis] if "kth" in params else 1, bool), **params)
        keys = self.place(x)
        if params.get("descending") not in (None, False, NO_VALUE):
            keys = in_reverse_order(keys, x.dtype)
        return self.xp.argsort(keys, axis=axis)

    def _search(self, operator: Any, dtype: Any, a: Any, v: Any, *, side: str) -> Any:
        common = np.result_type(describe(a)[1], describe(v)[1])
        return self.xp.searchsorted(self.cast(a, common), self.cast(v, common), side=side)

    def _nonzero(self, operator: Any, dtype: Any, mask: Any, *, count: int) -> Any:
        return self.xp.stack(self.xp.nonzero(self.place(mask)))

    def _matmul(self, operator: Any, dtype: Any, *factors: Any) -> Any:
        return self.xp.matmul(*(self.cast(factor, dtype) for factor in factors))

    def _convolve(self, operator: Any, dtype: Any, a: Any, v: Any, *, mode: str) -> Any:
        """Add up the products. By a Fourier transform, small results would drown in rounding."""
        xp, (m, n) = self.xp, sorted((a.shape[0], v.shape[0]))
        v, a = sorted((self.cast(a, dtype), self.cast(v, dtype)), key=lambda x: x.shape)
        first, last = {"full": (0, n + m - 1), "valid": (m - 1, n)}[mode]
        taps, rows, parts = xp.arange(m, **self.placement), max(1, _MOST_TERMS // m), []
        for start in range(first, last, rows):
            at = xp.arange(start, min(start + rows, last), **self.placement)[:, None] - taps
            terms = xp.reshape(xp.take(a, xp.reshape(at % n, (-1,))), at.shape) * v
            terms = xp.where((at >= 0) & (at < n), terms, self.zeros((), dtype))
            parts.append(xp.sum(terms, axis=1))
        return self.function("concatenate")(parts)

    def _fourier(self, operator: Any, dtype: Any, x: Any, *, n: int, norm: Any) -> Any:
        takes_reals = operator.function is np.fft.rfft
        given = self.cast(x, np.finfo(dtype).dtype if takes_reals else np.result_type(dtype, 1j))
        return getattr(self.xp.fft, operator.name)(given, n=n, norm=norm or "backward")

    def linalg(self, operator: Any, *values: Any, **params: Any) -> Any:
        xp, name, arrays = self.xp, operator.name, list(map(self.place, values))
        if name == "triangular_solve":
            name, arrays[0] = "solve", (xp.tril if params["lower"] else xp.triu)(arrays[0])
        if isinstance(operator.function, np.ufunc):  # one of several outputs
            return self.ufunc(operator.function)(*arrays)
        if name == "solve":
            return xp.linalg.solve(*self.as_one_stack(arrays))
        if name == "pinv":
            u, s, vh = xp.linalg.svd(arrays[0], full_matrices=False)
            inverse = xp.where(s > params["cutoff"] * s[..., :1], 1 / s, 0)
            return xp.conj(xp.matmul(u * inverse[..., None, :], vh)).mT
        if name == "full_factor":
            return self.call(operator.forward, values, params).array
        self._refuse(operator, params)
        options = {"full_matrices": False} if name == "svd" else {}
        return self.function(name, xp.linalg)(*arrays, **options)

    def as_one_stack(self, arrays: Sequence[Any]) -> list[Any]:
        batch = np.broadcast_shapes(*(array.shape[:-2] for array in arrays))
        return [self.xp.broadcast_to(array, (*batch, *array.shape[-2:])) for array in arrays]

    def index(self, shape: Any, index: Sequence[Any], arrays: Sequence[Any]) -> tuple[Any, ...]:
        """Check an index as NumPy would, and spell it out with its arrays on this device."""
        if sum(item is not None and item is not ... for item in index) > len(shape):
            raise IndexError(f"too many indices for array: array is {len(shape)}-dimensional")
        items, axes, rest = spelled_out(index, len(shape)), enumerate(shape), iter(arrays)
        for k, item in enumerate(items):
            if item is None or item is ...:
                continue
            axis, n = next(axes)
            if type(item) is slice:
                span = range(n)[item]
                stop = span[-1] + (1 if span.step > 0 else -1) if span else 0
                items[k] = slice(
                    span[0] if span else 0, stop if stop >= 0 else None, span.step if span else 1
                )
            else:
                items[k] = self._in_range(next(rest) if item is ARRAY else item, axis, n)
        return tuple(items)

    def _in_range(self, given: Any, axis: int, n: int) -> Any:
        """A device's library may wrap a bad position around, where NumPy raises."""
        if type(given) is OnDevice:
            positions = self.cast(given, np.dtype(np.int64))
            if not self.xp.any((positions < -n) | (positions >= n)):
                return positions
        wide = np.asarray(on_host(given), np.int64)
        if (bad := wide[(wide < -n) | (wide >= n)]).size:
            raise IndexError(f"index {bad[0]} is out of bounds for axis {axis} with size {n}")
        return self.place(wide) if wide.ndim else int(wide)

    def _getitem(self, operator: Any, x: Any, *arrays: Any, index: Sequence[Any]) -> Any:
        return self.place(x)[self.index(x.shape, index, arrays)]

    def _write(self, operator: Any, x: Any, value: Any, *arrays: Any, index: Sequence[Any]) -> Any:
        target, where = self.place(x), self.index(x.shape, index, arrays)
        is_sum = operator.ufunc is np.add
        value = self.cast(value, x.dtype)
        if all(item is None or item is ... or type(item) in (int, slice) for item in where):
            view = target[where]
            value = self.xp.reshape(value, value.shape[-view.ndim :] if view.ndim else ())
            view[...] = view + value if is_sum else value
        else:
            self.scatter(target, where, value, is_sum=is_sum)
        return target

    def scatter(self, target: Any, index: tuple[Any, ...], value: Any, *, is_sum: bool) -> None:
        raise self.lacks("writing at an array of positions")
