"""The ways in which a value leaves the graph. None of them loses a gradient silently."""

import sys
import threading
from contextlib import suppress
from typing import Any

import numpy as np

from lazyad.errors import ConversionError, located
from lazyad.graph import leaves
from lazyad.graph.arrays import detached, read_only, same_bits, type_name
from lazyad.graph.cache import cached_output, may_be_stale, refresh, state_of
from lazyad.graph.devices import not_on_host, on_host
from lazyad.graph.handles import ArrayNode, PythonNumber, extends, is_scalar
from lazyad.graph.ledger import VARIABLES, ledger
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Method
from lazyad.graph.record import apply, read
from lazyad.graph.state import local
from lazyad.graph.variables import LeafNode
from lazyad.ops.gradient_free import carries_gradient
from lazyad.ops.joining import as_array
from lazyad.ops.python_numbers import python_number

_ALL, _ROUND = Method(np.all), Method(round)
_ROUND.differentiable = False
#: By comparison: the answer, over a whole array, that means that its operands are equal.
_SAME = {"equal": True, "not_equal": False, "array_equal": True}
_OUTSIDE = (
    "To keep it, use NumPy's functions on the node, and make arrays that hold nodes with\n"
    "np.zeros_like(node) or np.stack, or work inside a transform or lazyad.trace().\n"
    "To drop it on purpose, use .value or lazyad.stop_gradient."
)
_IN_A_SCOPE = (
    "The node has reached code that lazyad cannot follow, such as compiled code. Write that step\n"
    "with NumPy, or give it a rule with lazyad.register. To drop the gradient on purpose, use\n"
    "lazyad.stop_gradient."
)


class _Decisions(threading.local):
    #: How often this thread has branched on a comparison of values that carry gradients.
    count = 0


decisions = _Decisions()


class _Shown(threading.local):
    #: The last few numbers with gradients that the scope has turned into text, digit for digit.
    texts: tuple[str, ...] = ()


shown = _Shown()


def refuse_parsing(text: Any) -> None:
    if type(text) is str and any(number in text for number in shown.texts):
        cause = "reading a node back from its text would lose its gradient"
        raise ConversionError(located(cause, "Pass the number itself."))


def _leaving(array: ArrayNode, target: str, *, outside_too: bool = False) -> Any:
    if carries_gradient(array):
        raise ConversionError(
            located(
                f"turning this {type_name(array.shape, array.dtype)} node into {target} would "
                "lose its gradient",
                _IN_A_SCOPE if local.state.scope else _OUTSIDE,
            )
        )
    return read(array, outside_too=outside_too)


def _whole_number(array: Any, rounding: Any) -> int:
    """Guard only the integer, which stays the same for many values."""
    rounded = rounding(array) + 0.0 if array.dtype.kind == "f" else array
    whole = int(read(rounded, outside_too=True))
    # Such a float is whole already. Libraries for exact arithmetic take a mantissa this way.
    return int(_leaving(array, "an exact integer")) if abs(whole) >= 2**52 else whole


def _is_traced(array: ArrayNode) -> bool:
    # A thread that a library has started has no scope, but may be handed a transform's nodes.
    node = array.node
    return bool((node.sources if local.state.scope else node.active & ~VARIABLES) & ledger.live)


def _compared(node: Node) -> list[Node]:
    """List the operands of the comparison behind a truth value."""
    while len(node.inputs) == 1 and node.inputs[0].dtype in (bool, [bool]):
        node = node.inputs[0]
    return [node, *node.inputs]


def _refuse_memo(a: Node, b: Node) -> None:
    """Raise if an argument that is being differentiated has been found equal to a stored array."""
    for given, stored in (a, b), (b, a):
        is_input = given.source is not None and given.active & ~VARIABLES & ledger.live
        is_stored = given.shape == stored.shape != () and not stored.sources & ledger.live
        if is_input and is_stored and same_bits(cached_output(given), cached_output(stored)):
            raise ConversionError(
                located(
                    "the function finds its argument equal to a stored array, as a cache does, "
                    "and a stored result would have no gradient",
                    "Clear or bypass that cache while you differentiate.",
                )
            )


def refuse_memo_test(node: Node) -> None:
    """Do that for a truth value that is recorded as a branch, and so is never read."""
    test, *operands = _compared(node)
    if len(operands) == 2 and test.operator.name in _SAME and all(x.computed for x in operands):
        _refuse_memo(*operands)


def _shown(array: ArrayNode) -> Any:
    """Return the value for printing. Under jit the text may be a result, so it is guarded."""
    scope = local.state.scope
    return read(array) if scope and scope.is_staging else on_host(cached_output(array.node))


def _noted(array: ArrayNode, text: str) -> str:
    """Remember a text that has all the digits of a number with a gradient."""
    if local.state.scope and array.node.shape == () and carries_gradient(array):
        with suppress(ValueError):
            if float(text) == on_host(cached_output(array.node)):
                shown.texts = (text.strip(), *shown.texts[:15])
    return text


def for_text(value: Any) -> Any:
    """Return the value of a node that compiled code is about to format, and else the same."""
    if not isinstance(value, ArrayNode):
        return value
    number = _shown(value)
    for text in (
        (str(number), f"{number:.17g}") if not value.shape and value.dtype.kind == "f" else ()
    ):
        _noted(value, text)
    return number


def _hide_from_astropy() -> None:
    """Its ufunc hook takes the `.value` of any operand that has one, as that of a quantity."""
    if sys._getframe(2).f_globals.get("__name__", "").startswith("astropy."):
        raise AttributeError("value")


@extends(ArrayNode)
class _Exits:
    @property
    def value(self: Any) -> Any:
        """A copy of the cached output. It is not refreshed: that is what `forward` does."""
        _hide_from_astropy()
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
        truth = bool(read(self if self.dtype == bool else self != 0, outside_too=True))
        test, *operands = _compared(self.node)
        if any(node.active & ledger.live for node in operands):
            decisions.count += 1
            if len(operands) == 2 and _SAME.get(test.operator.name) is truth:
                _refuse_memo(*operands)
        return truth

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
        if sys._getframe(1).f_globals.get("__name__") == "logging":  # it is formatting "%f"
            return float(for_text(self))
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

    def __dlpack__(self: Any, /, *, copy: bool | None = None, **options: Any) -> Any:
        if carries_gradient(self):
            cause = "DLPack would hand over this value without its gradient"
            raise ConversionError(located(cause, "Pass lazyad.stop_gradient(x), or x.value."))
        if copy is False:
            raise BufferError("a node's memory is not shared, since the graph would miss a write")
        value, device = read(self, in_place=True), self.node.device
        return (device.place(value, copy=True) if device else np.array(value)).__dlpack__(**options)

    def __dlpack_device__(self: Any) -> tuple[int, int]:
        return self.node.device.dlpack_id if self.node.device else np.empty(0).__dlpack_device__()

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
            # A dict would take it for its value, and might hand back a result with no gradient.
            return hash(_leaving(self, "a key of a dict, a set or a cache"))
        return id(self) >> 4

    def __format__(self: Any, spec: str) -> str:
        return _noted(self, format(_shown(self), spec)) if spec else str(self)

    def __str__(self: Any) -> str:
        return repr(self) if state_of(self.node) else _noted(self, str(_shown(self)))

    @property
    def ctypes(self: Any) -> Any:
        return self.__array__().ctypes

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


@extends(PythonNumber)
class _NumberParts:
    real = property(lambda self: python_number(np.real(as_array(self))))
    imag = property(lambda self: python_number(np.imag(as_array(self))))


@extends(ArrayNode)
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
        _hide_from_astropy()
        if local.state.scope or not self.node.computed:
            read(self, in_place=True)
        return leaves.expose(self.node)

    @value.setter
    def value(self: Any, data: Any) -> None:
        self.assign(data)
