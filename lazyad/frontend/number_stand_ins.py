"""What rewritten code calls in place of `float` and its kin, `math`, `cmath` and `statistics`."""

import ast
import cmath
import decimal
import fractions
import functools
import json
import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from lazyad.dispatch.exits import for_text, refuse_parsing
from lazyad.dispatch.stand_ins import MATH_STAND_INS
from lazyad.frontend.calls import bound, python_method, routed, stands_in_for, unless_standing_in
from lazyad.frontend.lookalikes import plain_type
from lazyad.frontend.operations import exposed, iterable
from lazyad.frontend.promotion import live
from lazyad.frontend.rewriting import HELPERS
from lazyad.frontend.session import session
from lazyad.graph.handles import ArrayNode
from lazyad.graph.state import local
from lazyad.graph.trees import tree_map
from lazyad.ops.joining import as_array, holds_node
from lazyad.ops.python_numbers import python_number

Function = Callable[..., Any]
_function: Any
_PLAIN = float, int, np.float64
_SAME_IN_NUMPY = """exp log log10 sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh
isnan isinf isfinite"""


def _element(x: Any, kind: type) -> Any:
    """Check a node as NumPy checks an array that is to become one Python number."""
    if x.shape or (x.dtype.kind == "c" and kind is not complex):
        kind(np.zeros(x.shape, x.dtype)[()] if plain_type(x) is not complex else 0j)
        x = x.reshape(())[()] if kind is complex else np.real(x).reshape(())[()]
    return x


def _parts(real: Any = 0.0, imag: Any = 0.0) -> tuple[Any, Any]:
    return real, imag


def _stays_traced(x: Any) -> bool:
    """In a loop's body, or in a solver's callback, a node has no value to make an int of."""
    if not isinstance(x, ArrayNode):
        return False
    return session.interpreter is not None or (local.state.lazy and not x.node.computed)


def _conversion(kind: type) -> None:
    @stands_in_for(kind)
    def convert(*args: Any, **kwargs: Any) -> Any:
        x = live(args[0]) if len(args) == 1 and not kwargs else None
        if isinstance(x, ArrayNode):
            # Elsewhere an int is likely to become a size, which has to be known.
            is_known = kind in (int, bool) and not _stays_traced(x)
            return kind(x) if is_known else python_number(_element(x, kind), kind)
        if kind is complex and holds_node([*args, *kwargs.values()]):
            real, imag = _parts(*args, **kwargs)
            return convert(real) + convert(imag) * 1j
        if kind in (float, complex):
            refuse_parsing(x)
        method = None if x is None else python_method(type(x), f"__{kind.__name__}__")
        return bound(method, x)() if method else kind(*map(exposed, args), **kwargs)


for _kind in float, complex, int, bool:
    _conversion(_kind)


def _parser(original: Function) -> None:
    @stands_in_for(original)
    def parse(*args: Any, **kwargs: Any) -> Any:
        refuse_parsing(args[0] if args else None)
        args = tuple(
            float(x) if isinstance(x, ArrayNode) and x.dtype.kind == "f" else x for x in args
        )
        return unless_standing_in(original)(*args, **kwargs)


for _function in decimal.Decimal, fractions.Fraction, ast.literal_eval, json.loads:
    _parser(_function)


def _json_writer(original: Function) -> None:
    @stands_in_for(original)
    def write(obj: Any, *args: Any, **kwargs: Any) -> Any:
        return unless_standing_in(original)(tree_map(for_text, obj), *args, **kwargs)


_json_writer(json.dump)
_json_writer(json.dumps)


def _as_real(x: Any) -> Any:
    has_method = not isinstance(x, ArrayNode) and python_method(type(x), "__float__")
    return routed(float)(x) if has_method else exposed(x)


def _math_function(original: Function, on_nodes: Function) -> None:
    @stands_in_for(original)
    def compute(*args: Any, **kwargs: Any) -> Any:
        if all(type(x) in _PLAIN for x in args):
            return original(*args, **kwargs)
        return on_nodes(*map(_as_real, args), **kwargs)


for _name, _function in MATH_STAND_INS.items():
    _math_function(getattr(math, _name), _function)


def _whole(original: Function, ufunc: Any) -> None:
    @stands_in_for(original)
    def rounded(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and _stays_traced(args[0]):
            return routed(int)(ufunc(args[0]) if args[0].dtype.kind == "f" else args[0])
        return original(*map(exposed, args), **kwargs)


_whole(math.floor, np.floor)
_whole(math.ceil, np.ceil)
_whole(math.trunc, np.trunc)
_whole(round, np.rint)


@stands_in_for(pow)
def _pow(base: Any, exp: Any, mod: Any = None) -> Any:
    return HELPERS["Pow"](base, exp) if mod is None else pow(base, exp, mod)


def _complex_function(name: str, ufunc: Any) -> None:
    original = getattr(cmath, name)

    @stands_in_for(original)
    def compute(z: Any, *base: Any) -> Any:
        if not holds_node((z, *base)):
            return original(z, *base)
        if base:
            return compute(z) / compute(*base)
        return python_number(ufunc(routed(complex)(z)))


for _name in _SAME_IN_NUMPY.split():
    _complex_function(_name, getattr(np, _name))
_complex_function("phase", np.angle)


@stands_in_for(cmath.polar)
def _polar(z: Any) -> Any:
    return (abs(routed(complex)(z)), routed(cmath.phase)(z)) if holds_node(z) else cmath.polar(z)


@stands_in_for(cmath.rect)
def _rect(r: Any, phi: Any) -> Any:
    if not holds_node((r, phi)):
        return cmath.rect(r, phi)
    return routed(complex)(r * np.cos(phi), r * np.sin(phi))


def _statistic(name: str, on_array: Function) -> None:
    original = getattr(statistics, name)

    @stands_in_for(original)
    def compute(data: Any, *args: Any, **kwargs: Any) -> Any:
        values = list(iterable(data))
        if args or kwargs or len(values) < 2 or not holds_node(values):
            return original(values, *args, **kwargs)
        result = on_array(as_array(values))
        return python_number(result) if plain_type(values[0]) is float else result


_statistic("mean", np.mean)
_statistic("fmean", np.mean)
_statistic("pvariance", np.var)
_statistic("pstdev", np.std)
_statistic("variance", functools.partial(np.var, ddof=1))
_statistic("stdev", functools.partial(np.std, ddof=1))
