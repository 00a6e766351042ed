"""Functions of matrices, and matrices with a pattern."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg

from lazyad.graph.nodes import Node
from lazyad.graph.operators import Operator
from lazyad.graph.record import call, unpack
from lazyad.graph.state import no_grad
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import arr, implements, like_first, sample
from lazyad.ops.joining import as_array
from lazyad.ops.linalg import adjoint, as_square
from lazyad.ops.markers import DIFFERENTIATED_AS, checked
from lazyad.ops.spectra import SpectrumError
from lazyad.ops.subscripts import subscript
from lazyad.scipy.linalg.equations import SYLVESTER
from lazyad.scipy.linalg.operands import no_stacks, operand, routine

_DEFINITE = arr(3, 3, domain="definite")


def _change(operator: Operator, a: Any, direction: Any, **params: Any) -> Any:
    """Return a matrix function's derivative, which is a block of that of a larger matrix."""
    if direction.dtype.kind == "c" and a.dtype.kind != "c":
        # In complex arithmetic, rounding could move a negative eigenvalue across the branch cut.
        real, imaginary = (
            _change(operator, a, d, **params) for d in (direction.real, direction.imag)
        )
        return real + 1j * imaginary
    with no_grad():  # a large block would cost the other ones their accuracy
        size = np.max(np.abs(direction), (-2, -1), keepdims=True, initial=0)
        if operator is not EXPM:
            size = size / np.max(np.abs(a), (-2, -1), keepdims=True, initial=0)
        size = np.where(size == 0, 1, size)
    n, pairs = a.shape[-1], [(a, cast(direction / size, a.dtype)), (np.zeros(a.shape, a.dtype), a)]
    block = np.concatenate([np.concatenate(pair, -1) for pair in pairs], -2)
    return call(operator, block, **params)[..., :n, n:] * size


EXPM: Operator = routine(
    linalg.expm, like_first, lambda g, y, a: _change(EXPM, a.mT, g), family="stacked", reads="a"
)
implements(linalg.expm, samples=[sample(arr(3, 3)), sample(arr(2, 2, 2))])(
    lambda A: call(EXPM, as_square(A))
)


def _of_rotation(function: Any, part: Callable[[Any], Any]) -> None:
    @implements(function, samples=[sample(arr(3, 3))])
    def trigonometric(A: Any) -> Any:
        turned = call(EXPM, 1j * as_square(A))
        if A.dtype.kind != "c":
            return part(turned).copy()
        back = call(EXPM, -1j * A)
        return (turned + back) / 2 if part is np.real else (turned - back) / 2j


_of_rotation(linalg.cosm, np.real)
_of_rotation(linalg.sinm, np.imag)


def _with_branch_cut(function: Any, rule: Any, reads: str, double: bool) -> Operator:
    """Declare a function whose result for a real matrix may be complex: here it always is."""

    def dtype_for(dtype: Any) -> Any:
        return np.result_type(dtype, complex if double else 1j)

    def forward(a: Any, **params: Any) -> Any:
        # SciPy estimates norms with np.random, which is not a draw of the program's.
        state = np.random.get_state()
        try:
            return np.asarray(function(a, **params), dtype_for(a.dtype))
        finally:
            np.random.set_state(state)

    return routine(
        function, lambda a, **_: (a.shape, dtype_for(a.dtype)), rule, reads=reads, forward=forward
    )


def _real_if_possible(result: Any, a: Any) -> Any:
    return result if a.dtype.kind == "c" or np.any(np.imag(result)) else np.real(result).copy()


def _root_rule(g: Any, root: Any, a: Any) -> Any:
    found = call(SYLVESTER, root.mT, root.mT, g)
    noise = 1e3 * np.finfo(g.dtype).eps * np.max(np.abs(found)) * np.max(np.abs(root))
    cause = "the square root of a singular matrix has no derivative"
    return checked(found, noise > np.max(np.abs(g)), SpectrumError, cause)


def _is_double(function: Any, *args: Any) -> bool:
    return bool(function(np.eye(2, dtype=np.float32), *args).dtype == np.float64)


SQRTM = _with_branch_cut(linalg.sqrtm, _root_rule, "y", _is_double(linalg.sqrtm))
LOGM: Operator = _with_branch_cut(
    linalg.logm, lambda g, y, a: _change(LOGM, a.mT, g), "a", _is_double(linalg.logm)
)
POWER: Operator = _with_branch_cut(
    linalg.fractional_matrix_power,
    lambda g, y, a, t: _change(POWER, a.mT, g, t=t),
    "a",
    _is_double(linalg.fractional_matrix_power, 0.3),
)


def _applied(operator: Operator, a: Any, **params: Any) -> Any:
    no_stacks(operator.name, a)
    return _real_if_possible(call(operator, as_square(a), **params), a)


implements(linalg.sqrtm, samples=[sample(_DEFINITE)])(lambda A: _applied(SQRTM, A))
implements(linalg.logm, samples=[sample(_DEFINITE)])(lambda A: _applied(LOGM, A))


@implements(linalg.fractional_matrix_power, samples=[sample(_DEFINITE, 0.3), sample(_DEFINITE, -2)])
def fractional_matrix_power(A: Any, t: Any) -> Any:
    if not isinstance(t, int | float | np.number):
        return _real_if_possible(call(EXPM, t * _applied(LOGM, A)), A)
    return np.linalg.matrix_power(A, int(t)) if t == int(t) else _applied(POWER, A, t=float(t))


def _infer_polar(a: Node, side: str) -> tuple[Any, Any]:
    return [a.shape, (a.shape[side == "right"],) * 2], [a.dtype] * 2


POLAR = routine(linalg.polar, _infer_polar)


@implements(
    linalg.polar, samples=[sample(arr(4, 3)), sample(arr(3, 3, domain="invertible"), "left")]
)
def polar(a: Any, side: str = "right") -> tuple[Any, ...]:
    # Through the SVD a rotation would be refused, since its singular values are equal.
    no_stacks("polar", a := operand(a))
    values = unpack(call(POLAR, a, side=side))
    tall = adjoint(a) if (is_wide := a.shape[0] < a.shape[1]) else a
    stretch = call(SQRTM, adjoint(tall) @ tall)
    stretch = cast(stretch if a.dtype.kind == "c" else np.real(stretch), a.dtype)
    turn = np.linalg.solve(stretch, adjoint(tall))
    turn = turn if is_wide else adjoint(turn)
    equals = turn, adjoint(turn) @ a if side == "right" else a @ adjoint(turn)
    return tuple(call(DIFFERENTIATED_AS, *pair) for pair in zip(values, equals))


def _gathered(function: Any, *vectors: Any) -> Any:
    """Build a matrix whose elements are copies, from what SciPy makes of their positions."""
    arrays = [np.atleast_1d(as_array(vector)) for vector in vectors]
    starts = np.cumsum([0, *(array.size for array in arrays)])
    positions = [start + np.arange(a.size).reshape(a.shape) for start, a in zip(starts, arrays)]
    return subscript(np.concatenate(arrays, None), function(*positions))


@implements(linalg.toeplitz, samples=[sample(arr(3)), sample(arr(3), arr(4))])
def toeplitz(c: Any, r: Any = None) -> Any:
    return _gathered(linalg.toeplitz, c, np.conjugate(c) if r is None else r)


@implements(linalg.hankel, samples=[sample(arr(3)), sample(arr(3), arr(4))])
def hankel(c: Any, r: Any = None) -> Any:
    return _gathered(linalg.hankel, c, np.zeros(c.shape, c.dtype) if r is None else r)


implements(linalg.circulant, samples=[sample(arr(4))])(lambda c: _gathered(linalg.circulant, c))
