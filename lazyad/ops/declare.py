"""How an op is declared. Each declaration brings sample calls, on which the generic tests run.

A primitive says which values its rules read, so that the others need not be kept for the backward
pass. `reads` has a word for each rule, or one for a joint rule. In it `y` is the output, `a`, `b`,
`c`... are the inputs (`x` is the first too), `+` adds all later inputs, and `-` stands for nothing.
So a product, whose rule for each factor reads the other one, has "b a". A rule that is None or
`passed_on` reads nothing, and if all are such then `reads` may be left out.

A primitive that raises on some values has `can_raise`, and is never dropped as dead code.
"""

import sys
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lazyad.errors import MissingRuleError, UnsupportedError, located
from lazyad.graph.arrays import Shape, stand_in
from lazyad.graph.gradients import passed_on
from lazyad.graph.nodes import Node, number_type
from lazyad.graph.operators import Broadcasted, Method, Operator, Rule

Function = TypeVar("Function", bound=Callable[..., Any])


class Draw(NamedTuple):
    """Stands for a random array in a sample."""

    shape: Shape
    domain: str


class Sample(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Intercept(NamedTuple):
    function: Callable[..., Any]
    #: How many leading arguments are arrays, and so may be given as lists or scalars.
    arrays: int


#: The operators of the ufuncs that are primitives.
UFUNCS: dict[Any, Operator] = {}
#: What runs in place of a NumPy function that is given a node.
INTERCEPTS: dict[Any, Intercept] = {}
SAMPLES: dict[Any, Sequence[Sample]] = {}
PRIMITIVES: list[Operator] = []


#: For the samples that need one.
MASK = np.arange(12).reshape(3, 4) % 3 > 0


def arr(*shape: int, domain: str = "real") -> Draw:
    return Draw(shape, domain)


def sample(*args: Any, **kwargs: Any) -> Sample:
    return Sample(args, kwargs)


def _operands(word: str) -> Container[int]:
    found = ["yabcdefgh".index(letter) for letter in word.replace("x", "a").strip("-+")]
    return range(found[0], sys.maxsize) if word.endswith("+") else frozenset(found)


def always(*inputs: Node, **params: Any) -> bool:
    """The `can_raise` of an operator that has bad values of every shape and dtype."""
    return True


def primitive(
    function: Callable[..., Any],
    family: str,
    infer: Callable[..., tuple[Any, Any]] | None,
    *rules: Rule | None,
    trait: type[Operator] = Method,
    reads: str | None = None,
    **fields: Any,
) -> Operator:
    """Declare an operator with one rule per input. Without rules, it passes no gradient."""
    operator = trait(function)
    operator.forward, operator.family, operator.infer = function, family, infer
    operator.rules, operator.trusted, operator.own_rules = rules, True, True
    operator.differentiable = bool(rules or fields.keys() & {"joint_rule", "region_rule"})
    if reads is not None:
        operator.reads = tuple(map(_operands, reads.split()))
    elif rules and all(rule in (None, passed_on) for rule in rules):
        operator.reads = ((),) * len(rules)
    for name, setting in fields.items():
        setattr(operator, name, setting)
    PRIMITIVES.append(operator)
    return operator


def probe(node: Node) -> Any:
    """Return one element that is typed as a node is."""
    return np.ones(1, node.dtype) if (kind := number_type(node)) is None else kind(1)


def broadcast_sample(domains: str) -> Sample:
    """Return arguments that broadcast against each other. A word of digits is that number."""
    shapes = (3, 11), (11,), (3, 1), ()
    return sample(*(int(d) if d.isdigit() else Draw(s, d) for s, d in zip(shapes, domains.split())))


def broadcasting(function: Callable[..., Any], *rules: Rule | None, **fields: Any) -> Operator:
    """Declare an elementwise operator. The engine sums its gradients over broadcast axes."""

    def infer(*inputs: Node, **params: Any) -> tuple[Shape, Any]:
        with np.errstate(all="ignore"):
            dtype = np.result_type(operator.forward(*map(probe, inputs), **params))
        return np.broadcast_shapes(*(node.shape for node in inputs)), dtype

    fields.setdefault("trait", Broadcasted)
    operator = primitive(function, "elementwise", infer, *rules, **fields)
    return operator


def elementwise(ufunc: Any, domains: str, *rules: Rule | None, **fields: Any) -> Operator:
    """Declare a ufunc, with the domain from which each of its inputs is sampled."""
    SAMPLES[ufunc] = [broadcast_sample(domains)]
    UFUNCS[ufunc] = broadcasting(ufunc, *rules, **fields)
    return UFUNCS[ufunc]


def implements(
    *functions: Any, samples: Sequence[Sample], arrays: int = 1
) -> Callable[[Function], Function]:
    """Let the decorated function run in place of NumPy's. It accepts only what it honours."""

    def declare(replacement: Function) -> Function:
        for function in functions:
            INTERCEPTS[function] = Intercept(replacement, arrays)
            SAMPLES[function] = samples
        return replacement

    return declare


def by_running(function: Callable[..., Any]) -> Callable[..., tuple[Shape, Any]]:
    """Infer a shape by applying `function` to arrays that take no memory."""

    def infer(*inputs: Node, **params: Any) -> tuple[Shape, Any]:
        output = function(*(stand_in(node.shape, node.dtype) for node in inputs), **params)
        return output.shape, output.dtype

    return infer


def like_first(first: Node, *others: Node, **params: Any) -> tuple[Shape, Any]:
    return first.shape, first.dtype


def no_derivative(what: str) -> Rule:
    """Return a rule for an input whose derivative exists but is not known here."""

    def refuse(*_: Any, **__: Any) -> Any:
        remedy = "Hold that argument constant with lazyad.stop_gradient."
        raise MissingRuleError(located(f"cannot differentiate {what}", remedy))

    return refuse


def unsupported(what: str, remedy: str = "Write it with the supported functions.") -> Exception:
    return UnsupportedError(located(f"{what} is not supported on nodes", remedy))
