"""The ways in which a value leaves the graph. None of them loses a gradient silently."""

from typing import Any

import numpy as np

from lazyad.errors import ConversionError, located
from lazyad.graph import leaves
from lazyad.graph.arrays import detached, read_only, type_name
from lazyad.graph.cache import cached_output, may_be_stale, refresh, state_of
from lazyad.graph.devices import not_on_host, on_host
from lazyad.graph.handles import ArrayNode, PythonFloat, PythonNumber, extends, is_scalar
from lazyad.graph.ledger import ledger
from lazyad.graph.operators import Method
from lazyad.graph.record import apply, read
from lazyad.graph.state import local
from lazyad.graph.variables import LeafNode
from lazyad.ops.gradient_free import carries_gradient
from lazyad.ops.python_numbers import python_number

_ALL, _ROUND = Method(np.all), Method(round)
_ROUND.differentiable = False


def _leaving(array: ArrayNode, target: str, *, outside_too: bool = False) -> Any:
    if carries_gradient(array):
        raise ConversionError(
            located(
                f"turning this {type_name(array.shape, array.dtype)} node into {target} would "
                "lose its gradient",
                "To keep it, use NumPy's functions on the node, and make arrays that hold nodes\n"
                "with np.zeros_like(node) or np.stack, or inside the transformed function or\n"
                "lazyad.trace(). To drop it on purpose, use .value or lazyad.stop_gradient.",
            )
        )
    return read(array, outside_too=outside_too)


def _whole_number(array: Any, rounding: Any) -> int:
    """Guard only the integer, which stays the same for many values."""
    rounded = rounding(array) + 0.0 if array.dtype.kind == "f" else array
    return int(read(rounded, outside_too=True))


def _is_traced(array: ArrayNode) -> bool:
    return bool(local.state.scope and array.node.sources & ledger.live)


def _shown(array: ArrayNode) -> Any:
    """Return the value for printing. Under jit the text may be a result, so it is guarded."""
    scope = local.state.scope
    return read(array) if scope and scope.is_staging else on_host(cached_output(array.node))


@extends(ArrayNode)
class _Exits:
    @property
    def value(self: Any) -> Any:
        """A copy of the cached output. It is not refreshed: that is what `forward` does."""
        node = self.node
        output = cached_output(node)
        if local.state.scope and not may_be_stale(node):
            read(self, in_place=True)
        return detached(output)

    def __bool__(self: Any) -> bool:
        if local.state.is_trial and not self.node.computed:
            local.state.guesses += 1
            return self.node.operator is _ALL  # checks ask whether all is well, or any is bad
        if self.node.open:
            refresh(self.node)  # raises, naming the placeholder
        if self.size != 1:
            return bool(np.empty(self.size))  # raises NumPy's own error
        return bool(read(self if self.dtype == bool else self != 0, outside_too=True))

    def __index__(self: Any) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return int(self)

    def __int__(self) -> int:
        return _whole_number(self, np.trunc)

    __trunc__ = __int__

    def __floor__(self) -> int:
        return _whole_number(self, np.floor)

    def __ceil__(self) -> int:
        return _whole_number(self, np.ceil)

    def __round__(self: Any, ndigits: int | None = None) -> Any:
        if ndigits is None:
            return _whole_number(self, np.rint)
        if isinstance(self, PythonNumber):  # Python rounds the exact decimal value, and NumPy not
            return python_number(apply(_ROUND, (self,), {"ndigits": ndigits}))
        return np.round(self, ndigits)

    def __float__(self: Any) -> float:
        return float(_leaving(self, "a Python float or an element of a plain array"))

    def __complex__(self: Any) -> complex:
        return complex(_leaving(self, "a Python complex or an element of a plain array"))

    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> Any:
        if self.node.device and self.dtype.kind in "fc":
            raise not_on_host(self.node.device)
        # Integers and booleans leave in order to index plain arrays, which is a decision.
        value = _leaving(self, "a plain array", outside_too=self.dtype.kind in "biu")
        if copy or not local.state.scope:
            return np.array(value, dtype)
        # The receiver may expect a write to reach the node, so a write has to fail.
        return read_only(np.asarray(value, dtype))

    def item(self: Any, *index: Any) -> Any:
        if not _is_traced(self):
            return np.asarray(read(self)).item(*index)
        if not index:
            element = self.reshape(())[()]
        else:
            element = self.flat[index[0]] if np.size(index) == 1 else self[tuple(np.ravel(index))]
        is_whole = self.dtype.kind in "biu"
        return read(element, outside_too=True).item() if is_whole else python_number(element)

    def tolist(self: Any) -> Any:
        if not _is_traced(self) or self.dtype.kind in "biu":
            return np.asarray(read(self)).tolist()
        return [row.tolist() for row in self] if self.shape else self.item()

    def __hash__(self: Any) -> int:
        if local.state.scope and is_scalar(self.node):
            return hash(read(self))
        return id(self) >> 4

    def __format__(self: Any, spec: str) -> str:
        return format(_shown(self), spec) if spec else str(self)

    def __str__(self: Any) -> str:
        return repr(self) if state_of(self.node) else str(_shown(self))

    def __repr__(self: Any) -> str:
        node, state = self.node, state_of(self.node)
        kind = type(self).__name__ if isinstance(self, LeafNode) else "CachedNode"
        if state == "empty":
            is_hinted = node.open and node.open.trials
            details = [
                type_name(node.open.shape, self.dtype)
                if is_hinted
                else type_name(node.shape, node.dtype)
            ]
        else:
            array = np.asarray(_shown(self))
            details = [np.array2string(array, separator=", ", prefix=f"{kind}(")]
            details += [f"dtype={array.dtype}"] if array.dtype != float else []
        details += [f"device={self.device!r}"] if node.device else []
        details += [f"name={node.name!r}"] if node.name is not None else []
        details += [f"operator={node.operator}"] if node.operator else []
        return f"{kind}({', '.join(filter(None, [*details, state]))})"


@extends(PythonFloat)
class _FloatMethods:
    def is_integer(self: Any) -> Any:
        return python_number(np.isfinite(self) & (np.floor(self) == self))

    def as_integer_ratio(self: Any) -> tuple[int, int]:
        return float(_leaving(self, "a ratio of integers")).as_integer_ratio()

    def hex(self: Any) -> str:
        return float(_leaving(self, "text")).hex()


@extends(LeafNode)
class _LeafValue:
    @property
    def value(self: Any) -> Any:
        """The leaf's array. Write to it or assign to it, and the graph notices."""
        if local.state.scope or not self.node.computed:
            read(self, in_place=True)
        return leaves.expose(self.node)

    @value.setter
    def value(self: Any, data: Any) -> None:
        self.assign(data)
