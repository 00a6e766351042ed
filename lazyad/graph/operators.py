"""Operators: a function, a trait that says how it is applied, and its gradient rules."""

from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, Self, cast
from weakref import WeakValueDictionary

import numpy as np
from multipledispatch import Dispatcher

from lazyad.graph.arrays import PYTHON_NUMBERS, as_numeric, read_only
from lazyad.graph.state import local

Rule = Callable[..., Any]

_instances: WeakValueDictionary[tuple[type, Any], Any] = WeakValueDictionary()


class _UserRules:
    #: Goes up when a user registers a rule, which outdates compiled gradients.
    version = 0


user_rules = _UserRules()


class Operator:
    """What a node applies to its arguments. A trait and a function have one instance."""

    function: Callable[..., Any]
    #: Computes the output from plain values.
    forward: Callable[..., Any]
    #: One `(grad, output, *args, **kwargs)` rule per input; None where no gradient flows.
    rules: Sequence[Rule | None] = ()
    #: One rule for all inputs, which returns a tuple.
    joint_rule: Rule | None = None
    #: Gives the output's shape and dtype from the input nodes, without computing it.
    infer: Callable[..., tuple[Any, Any]] | None = None
    #: Which kind of primitive this is; the compiler lowers by it. None for foreign functions.
    family: str | None = None
    #: The same elementwise function in terms of simpler ufuncs, for the compiler.
    expansion: Callable[..., Any] | None = None
    #: The ufunc that a reduction folds, or that Python's own arithmetic amounts to.
    ufunc: Any = None
    #: Records a call in place of `apply`, for a rule that spans the nodes before it too.
    pattern: Callable[..., Any] | None = None
    #: For each rule, the operands whose values it reads: 0 is the output, and 1 the first input.
    #: None if any rule may read any of them. Every rule may read shapes and dtypes.
    reads: Sequence[Container[int]] | None = None
    #: Given the input nodes and the settings: whether some values of that form make it raise.
    can_raise: Callable[..., bool] | None = None
    #: `(tangents, output, *args, **kwargs)` gives the output's tangent; a zero tangent is None.
    tangent_rule: Rule | None = None
    #: `(wanted, grad, output, *args, **kwargs)` gives the gradients of the wanted inputs at once.
    region_rule: Rule | None = None
    #: `(is_batched, size, *args, **kwargs)` applies it to batches that lie along the first axis.
    batch_rule: Rule | None = None
    differentiable = True
    #: It is one of lazyad's primitives, so its output needs no checking.
    trusted = False
    #: Its rules are lazyad's own, which need no checking and may run on nodes.
    own_rules = False
    #: Only part of the first input is touched, and the rules need none of its values.
    partial = False
    #: `forward` changes its first input and returns it.
    in_place = False
    #: A result with no axes is a 0-d array, and not a scalar.
    gives_array = False

    def __new__(cls, function: Callable[..., Any]) -> Self:
        if not callable(function):
            raise TypeError(f"{cls.__name__} needs a function, not {type(function).__name__}")
        function = getattr(function, "_lazyad_original", function)
        key = cls, function if isinstance(function, Hashable) else id(function)
        operator = _instances.get(key)
        if operator is None:
            operator = super().__new__(cls)
            operator.function = function
            operator.forward = _shielded(_applier(operator, function))
            operator = _instances.setdefault(key, operator)
        return cast(Self, operator)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", None) or repr(self.function)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"


class Method(Operator):
    """Calls a function on whole arrays."""


class Broadcasted(Operator):
    """Applies a function to each element, with broadcasting."""


_applier = Dispatcher("applier")


@_applier.register(Operator, object)
@_applier.register(Broadcasted, np.ufunc)
def _as_it_is(operator: Operator, function: Callable[..., Any]) -> Callable[..., Any]:
    return function


@_applier.register(Broadcasted, object)
def _element_by_element(operator: Operator, function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*args: Any, **kwargs: Any) -> Any:
        # np.vectorize would take the dtype from the first element, and truncate the rest to it.
        elements = np.broadcast(*args)
        results = np.array([function(*element, **kwargs) for element in elements])
        if results.ndim > 1:
            raise ValueError(f"Broadcasted needs one number per element, not {results.shape[1:]}")
        return results.reshape(elements.shape)[()]

    return apply


def _shielded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run a foreign function on plain NumPy, where it can change neither inputs nor result."""

    def captured(result: Any) -> Any:
        if isinstance(result, np.generic) or type(result) in PYTHON_NUMBERS:
            return as_numeric(result, copy=False)[()]
        return as_numeric(result, copy=True)

    def forward(*args: Any, **kwargs: Any) -> Any:
        state = local.state
        scope, state.scope = state.scope, None
        try:
            result = function(*map(read_only, args), **kwargs)
        finally:
            state.scope = scope
        return tuple(map(captured, result)) if isinstance(result, tuple) else captured(result)

    return forward
