"""What happens where a call passes between the user's code and a library that runs as it is.

The library's code is not rewritten, so it sees nodes only through their hooks, and fails where it
needs a plain array. Such a failure becomes one error that names the method which the user called.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, wraps
from types import FunctionType
from typing import Any

import numpy as np

from lazyad.errors import ConversionError, LazyadError, UnsupportedError, located
from lazyad.frontend import routed
from lazyad.graph.arrays import detached
from lazyad.graph.handles import ArrayNode
from lazyad.graph.ledger import ledger
from lazyad.graph.record import plain
from lazyad.graph.trees import SPLITTERS, Labels
from lazyad.ops.gradient_free import carries_gradient
from lazyad.ops.labelled import labelled_rules

Function = Callable[..., Any]
Rebuild = Callable[[Sequence[Any]], Any]

_METHODS = """all amax amin any argmax argmin argsort around clip cumprod cumsum max mean min ndim
prod repeat round searchsorted shape size squeeze std sum take transpose var"""
#: NumPy leaves these to the method of the same name, if its first argument has one.
METHODS = frozenset(getattr(np, name) for name in _METHODS.split())
_OPERATORS = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
IN_PLACE = tuple(f"__i{name}__" for name in _OPERATORS)


def ufunc_and_method(function: Any) -> tuple[Any, str]:
    """Return the arguments of `__array_ufunc__` for a call. The ufunc is None if it is not one."""
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        return owner, function.__name__
    return function if isinstance(function, np.ufunc) else None, "__call__"


def mapped(change: Function, data: Any) -> Any:
    """Rebuild nested lists, tuples and dicts with each item changed, if any item does change."""
    kind = type(data)
    if kind not in (list, tuple, dict):
        return change(data)
    items = list(data.values()) if kind is dict else data
    changed = [mapped(change, item) for item in items]
    if all(new is old for new, old in zip(changed, items)):
        return data
    return dict(zip(data, changed)) if kind is dict else kind(changed)


def leaves_of(data: Any) -> Iterator[Any]:
    if type(data) in (list, tuple, dict):
        for item in data.values() if type(data) is dict else data:
            yield from leaves_of(item)
    else:
        yield data


def has_node(data: Any) -> bool:
    """Tell whether there is a node in `data`, bare or inside an object of any of the libraries."""
    for leaf in leaves_of(data):
        if isinstance(leaf, ArrayNode):
            return True
        if (rules := labelled_rules[type(leaf)]) is not None and rules.holds_node(leaf):
            return True
    return False


def with_nodes(change: Function, data: Any) -> Any:
    """Rebuild `data` with each node changed, bare or inside an object of any of the libraries."""

    def on_leaf(leaf: Any) -> Any:
        if isinstance(leaf, ArrayNode):
            return change(leaf)
        if (rules := labelled_rules[type(leaf)]) is None or not rules.holds_node(leaf):
            return leaf
        arrays, rebuild = rules.parts(leaf)
        return rebuild([on_leaf(array) for array in arrays])

    return mapped(on_leaf, data)


def _split(obj: Any) -> tuple[Labels, Sequence[Any]] | None:
    """Make an object that holds nodes a container, so that a transform can return it."""
    rules = labelled_rules[type(obj)]
    if rules is None or not isinstance(obj, rules.CONTAINERS) or not rules.holds_node(obj):
        return None
    arrays, rebuild = rules.parts(obj)
    return Labels(rebuild), arrays


SPLITTERS.append(_split)


def unless_stacked(arrays: Sequence[Any], rebuild: Rebuild) -> Rebuild:
    """Labels do not fit what vmap has stacked, which becomes an array as under np.stack."""
    shapes = list(map(np.shape, arrays))

    def rebuild_if_alike(found: Sequence[Any]) -> Any:
        if list(map(np.shape, found)) == shapes:
            return rebuild(found)
        if len(found) == 1:
            return found[0]
        cause = "results with several labelled arrays in one object cannot be stacked"
        raise UnsupportedError(located(cause, "Return a dict of their .values instead."))

    return rebuild_if_alike


def is_constant(node: Any) -> bool:
    return not (node.node.sources & ledger.live or node.node.device)


def unless_constant(value: Any) -> Any:
    """Hand the library a constant as a plain array, with which all of its methods work."""
    return plain(value) if isinstance(value, ArrayNode) and is_constant(value) else value


def peeked(node: Any) -> Any:
    """Return data like a node's, to learn labels and units from. No number may come of it."""
    output = node.node.output
    is_at_hand = output is not None and not node.node.device
    return detached(output) if is_at_hand else np.ones(node.shape, node.dtype)[()]


def agree(found: Any, expected: Any) -> bool:
    """Compare the results of two plain calls, which may have rounded differently."""
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape or found.dtype.kind not in "fc":
        return bool(np.array_equal(found, expected))
    tolerance = np.sqrt(np.finfo(found.dtype).eps)
    size = np.max(np.abs(expected), where=np.isfinite(expected), initial=0)
    return bool(np.allclose(found, expected, tolerance, tolerance * size, equal_nan=True))


_unlabelled: set[tuple[Any, ...]] = set()


def on_arrays(
    function: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    array_of: Function,
    relabelled: Function,
) -> Any:
    """Call a NumPy function that takes labelled arguments as arrays.

    A few such functions give the labels back. A plain call tells whether this is one, and which.
    """
    bare_args, bare_kwargs = mapped(array_of, (tuple(args), dict(kwargs)))
    key = (function, *map(type, args), *kwargs, *map(type, kwargs.values()))
    result = _direct(function, bare_args, bare_kwargs)
    if key in _unlabelled or result is None or "out" in kwargs:
        return result
    trial_args, trial_kwargs = with_nodes(peeked, (tuple(args), dict(kwargs)))
    with np.errstate(all="ignore"):
        expected = function(*trial_args, **trial_kwargs)
        if not any(labelled_rules[type(leaf)] for leaf in leaves_of(expected)):
            _unlabelled.add(key)
            return result
        trial_args, trial_kwargs = mapped(array_of, (trial_args, trial_kwargs))
        found = function(*trial_args, **trial_kwargs)
    if type(expected) in (list, tuple) or not agree(found, expected):
        raise UnsupportedError(
            located(
                f"{function.__name__} gives a meaning to labels that lazyad cannot follow",
                "Align the arguments first, and pass their .values.",
            )
        )
    return relabelled(expected, result)


def _direct(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a function of NumPy's or SciPy's, whether or not it has a hook that nodes can use."""
    node = next((leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, ArrayNode)), None)
    if node is None or ufunc_and_method(function)[0] is not None:
        return function(*args, **kwargs)
    return node.__array_function__(function, (), args, kwargs)


def public_functions(classes: Iterable[type], special: Iterable[str]) -> dict[Function, str]:
    """Find the public methods of some classes, and the `special` ones, with their names."""
    found: dict[Function, str] = {}
    for kind in classes:
        package = kind.__module__.partition(".")[0]
        for owner in (base for base in kind.__mro__ if base.__module__.startswith(package)):
            for name, member in vars(owner).items():
                member = member.__func__ if isinstance(member, classmethod) else member
                if type(member) is FunctionType and (name in special or name[0] != "_"):
                    found.setdefault(member, name)
    return found


def is_callback(value: Any) -> bool:
    """Tell a function that the library will call from a ufunc or a dtype, which it inspects."""
    return inspect.isroutine(value) or isinstance(value, partial | type(np.sum))


def called_back(callback: Function, before: Function, after: Function) -> Function:
    """Return a function for the library to call, which runs as the user's other code does."""
    run = routed(callback)

    @wraps(callback, assigned=("__name__", "__qualname__"), updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return after(run(*before(args), **before(kwargs)))

    return call


def needed_plain_array(error: BaseException | None) -> bool:
    """Tell whether a library failed on converting a node, even if it has reworded the error."""
    while error is not None and not isinstance(error, ConversionError):
        error = error.__cause__ or error.__context__
    return error is not None


def fixed_exponent(exponent: Any) -> Any:
    """Return an exponent that becomes part of a unit, and so has to be a plain number."""
    if carries_gradient(exponent):
        cause = "this exponent would become part of a unit, and lose its gradient"
        raise ConversionError(
            located(cause, 'Make the base a pure number first: (q / scale).to("").')
        )
    return plain(exponent)


def refusal(what: str, remedy: str) -> LazyadError:
    cause = f"{what} needs plain numbers here, which would lose the gradient"
    return ConversionError(located(cause, remedy))
