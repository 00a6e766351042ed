"""Ways to declare a special function: by its slopes, by a formula, or as another's inverse."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lazyad.graph.arrays import Shape
from lazyad.graph.internals import special_ufuncs
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Broadcasted, Rule
from lazyad.graph.record import call, unpack
from lazyad.ops.arithmetic import cast
from lazyad.ops.chain import over, times
from lazyad.ops.declare import (
    broadcast_sample,
    broadcasting,
    elementwise,
    implements,
    no_derivative,
    primitive,
    probe,
)
from lazyad.ops.gradient_free import carries_gradient
from lazyad.ops.markers import DIFFERENTIATED_AS
from lazyad.ops.selection import as_operand

#: The ufuncs themselves, which SciPy wraps under SCIPY_ARRAY_API.
sp: Any = special_ufuncs()
Formula = Callable[..., Any]
#: The functions that have no derivative in some arguments, and the positions of those.
HELD: dict[Any, list[int]] = {}
_LETTERS = "abcd"


def unary(ufunc: Any, domain: str, slope: Formula, reads: str = "x", **fields: Any) -> None:
    """Declare a function whose derivative is `slope(y, x)`."""
    elementwise(ufunc, domain, lambda g, y, x: times(g, slope(y, x)), reads=reads, **fields)


def _declare(ufunc: Any, domains: str, rules: list[Rule | None], reads: str) -> None:
    if held := [k for k, rule in enumerate(rules) if rule is None]:
        HELD[ufunc] = held
    name = f"scipy.special.{ufunc.__name__.lstrip('_')}"
    rules = [rule or no_derivative(f"{name} in argument {k}") for k, rule in enumerate(rules)]
    elementwise(ufunc, domains, *rules, reads=" ".join([reads] * len(rules)))


def by_slopes(ufunc: Any, domains: str, *slopes: Formula | None) -> None:
    """Declare a function by its partial derivatives, each a function of its arguments or None."""

    def rule(slope: Formula) -> Rule:
        return lambda g, y, *args: times(g, slope(*args))

    _declare(ufunc, domains, [slope and rule(slope) for slope in slopes], "a+")


def by_last(ufunc: Any, domain: str, slope: Formula) -> None:
    """Declare a function that has a known derivative in its last argument only."""
    count = ufunc.nin - 1
    by_slopes(ufunc, "order " * count + domain, *[None] * count, slope)


def as_inverse(ufunc: Any, domains: str, *slopes: Formula | None, sign: int = 1) -> None:
    """Declare the inverse, in its last argument, of a function with `sign` times these slopes."""
    *by_parameters, density = slopes
    assert density is not None

    def rule(slope: Formula) -> Rule:
        # At an end of the range both slopes are 0, and the inverse does not move.
        return lambda g, y, *args: -times(g, over(slope(*args[:-1], y), density(*args[:-1], y)))

    rules = [slope and rule(slope) for slope in by_parameters]
    rules.append(lambda g, y, *args: sign * over(g, density(*args[:-1], y)))
    _declare(ufunc, domains, rules, "y" + _LETTERS[: len(by_parameters)])


def by_formula(ufunc: Any, domains: str, formula: Formula) -> None:
    """Declare a function that has SciPy's value and the derivatives of a formula."""
    operator = broadcasting(ufunc)

    @implements(ufunc, samples=[broadcast_sample(domains)], arrays=0)
    def evaluate(*args: Any) -> Any:
        operands = list(map(as_operand, args))
        value = call(operator, *operands)
        if not any(map(carries_gradient, operands)):
            return value
        with np.errstate(all="ignore"):
            equal = formula(*(cast(x, np.result_type(x, np.float64)) for x in operands))
        return call(DIFFERENTIATED_AS, value, cast(equal, value.dtype))


def with_outputs(ufunc: Any, domains: str, *slopes: Formula) -> None:
    """Declare a ufunc of several outputs. `slope(outputs, *args)` lists their derivatives."""

    def infer(*inputs: Node) -> tuple[list[Shape], list[Any]]:
        shape = np.broadcast_shapes(*(node.shape for node in inputs))
        return [shape] * ufunc.nout, [part.dtype for part in ufunc(*map(probe, inputs))]

    def rule(slope: Formula) -> Rule:
        return lambda grads, *args: sum(
            times(g, part) for g, part in zip(grads, slope(*args)) if g is not None
        )

    reads = " ".join(["y+"] * len(slopes))
    operator = primitive(ufunc, "numpy", infer, *map(rule, slopes), trait=Broadcasted, reads=reads)
    implements(ufunc, samples=[broadcast_sample(domains)], arrays=0)(
        lambda *args: unpack(call(operator, *map(as_operand, args)))
    )
