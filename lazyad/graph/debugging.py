"""Stopping at the first NaN or inf."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from lazyad.errors import NonFiniteError, located
from lazyad.graph.devices import on_host
from lazyad.graph.state import modes

_WHOLE = np.dtype(int)


def _in_plain_numpy(kind: str, flag: int) -> None:
    raise NonFiniteError(located(f"NumPy met {kind}", "Check the inputs of that line."))


@contextmanager
def debug_nans() -> Iterator[None]:
    """Raise NonFiniteError at the first NaN or inf, forward or backward. Nothing is compiled."""
    with (
        modes(debugs=True),
        np.errstate(call=_in_plain_numpy, divide="call", over="call", invalid="call"),
    ):
        yield


def _has(test: Any, value: Any) -> bool:
    if isinstance(value, tuple):
        return any(_has(test, part) for part in value)
    is_inexact = type(value) in (float, complex) or getattr(value, "dtype", _WHOLE).kind in "fc"
    return is_inexact and bool(test(on_host(value)).any())


def _first_fault(value: Any, *, allows_inf: bool = False) -> str | None:
    if _has(np.isnan, value):
        return "NaN"
    return "inf" if not allows_inf and _has(np.isinf, value) else None


def _is_inf_on_purpose(parents: Sequence[Any], values: Sequence[Any]) -> bool:
    """A literal inf, as in a mask, is let through, and so is whatever it has reached."""
    return any((p.inputs or not p.shape) and _has(np.isinf, x) for p, x in zip(parents, values))


def checked(node: Any, parents: Sequence[Any], forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(*values: Any, **params: Any) -> Any:
        with np.errstate(all="ignore"):
            output = forward(*values, **params)
        if fault := _first_fault(output, allows_inf=_is_inf_on_purpose(parents, values)):
            given = next((k for k, x in enumerate(values) if _first_fault(x) == fault), None)
            how = "gave" if given is None else f"was given, in argument {given},"
            remedy = "Keep its arguments in its domain, with np.clip or np.where before the call."
            raise NonFiniteError(
                located(f"{node.operator.name} {how} {fault}", remedy, node.location)
            )
        return output

    return run


def check_gradient(node: Any, position: int, grad: Any) -> None:
    if fault := _first_fault(grad):
        cause = f"the gradient of {node.operator.name} in argument {position} has {fault}"
        remedy = "It has no finite slope there. Keep its argument away from that point."
        if node.location is None:
            remedy += (
                "\nBuild the graph inside debug_nans() too, to see the line that made the call."
            )
        raise NonFiniteError(located(cause, remedy, node.location))
