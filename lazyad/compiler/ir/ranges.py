"""The values that an integer tensor can take, so that needless checks are never made.

A tensor is written as a linear form in atoms, each of which has an interval. A loop's counter is
also bounded by the form of its number of steps, which proves `n - 1 - i >= 0` for any `n`.
Every answer holds wherever the tensor can be computed: nothing is learnt from branches or checks.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from lazyad.compiler.ir.tensors import Tensor

Interval = tuple[int, int]
#: The coefficient of each atom, and under None the constant.
Form = dict[Any, int]
_DEEPEST = 40


def limits_of(dtype: Any) -> Interval:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _plus(a: Form, b: Form, factor: int = 1) -> Form:
    terms = {atom: a.get(atom, 0) + factor * b.get(atom, 0) for atom in (*a, *b)}
    return {atom: weight for atom, weight in terms.items() if weight}


class Ranges:
    def __init__(self) -> None:
        self._forms: dict[Tensor, Form] = {}
        self._intervals: dict[Any, Interval] = {None: (1, 1)}
        #: For an atom, a form that it never exceeds. Each refers only to earlier atoms.
        self._ceilings: dict[Tensor, Form] = {}
        self._depth = 0
        #: For a position that has been made safe, what it is as long as no check has failed.
        self.unless_failed: dict[Tensor, Tensor] = {}

    def limit(self, count: "Tensor", steps: "Tensor", bound: int, offset: int) -> None:
        """Note that 0 <= count <= min(steps, bound) + offset."""
        if offset < 0 and steps.op == "maximum":  # a step is running, so steps is positive
            steps = next((a for a, b in (steps.args, steps.args[::-1]) if self.of(b)[1] < 1), steps)
        self._forms[count], self._intervals[count] = {count: 1}, (0, max(bound + offset, 0))
        self._ceilings[count] = _plus(self.form(steps), {None: offset})

    def of(self, tensor: "Tensor") -> Interval:
        """Return bounds on every element of an integer or boolean tensor."""
        return self._span(self.form(tensor))

    def unwrapped(self, op: str, *args: "Tensor") -> Interval:
        """Return bounds on a sum, a difference, a negative or a product, as if none overflowed."""
        form = self._linear(op, args)
        if form is not None:
            return self._span(form)
        corners = [a * b for a in self.of(args[0]) for b in self.of(args[1])]
        return min(corners), max(corners)

    def form(self, tensor: "Tensor") -> Form:
        if tensor not in self._forms:
            self._depth += 1
            self._forms[tensor] = self._new_form(tensor)
            self._depth -= 1
        return self._forms[tensor]

    def _new_form(self, tensor: "Tensor") -> Form:
        op, args, (least, most) = tensor.op, tensor.args, limits_of(tensor.dtype)
        low, high = least, most
        if op == "scalar":
            return _plus({}, {None: int(tensor.attr)})
        if self._depth < _DEEPEST and tensor.dtype.kind != "b":
            if op == "view" and args[0].size == 1:
                return self.form(args[0])
            form = self._linear(op, args)
            low, high = self._interval(tensor) if form is None else self._span(form)
            if not least <= low <= high <= most:
                low, high = least, most
            elif form is not None:
                return form
        self._intervals[tensor] = low, high
        return {tensor: 1}

    def _linear(self, op: str, args: tuple["Tensor", ...]) -> Form | None:
        if op in ("add", "subtract"):
            return _plus(self.form(args[0]), self.form(args[1]), 1 if op == "add" else -1)
        if op == "negative":
            return _plus({}, self.form(args[0]), -1)
        if op == "copy" or (op == "cast" and args[0].dtype.kind != "f"):
            return self.form(args[0])
        for a, b in (args, args[::-1]) if op == "multiply" else ():
            if a.op == "scalar":
                return _plus({}, self.form(b), int(a.attr))
        return None

    def _interval(self, tensor: "Tensor") -> Interval:
        op, args = tensor.op, tensor.args
        if op == "constant":
            return int(tensor.attr.min()), int(tensor.attr.max())
        if op in ("view", "reshape", "gather"):
            return self.of(args[0])
        if op == "multiply":
            return self.unwrapped(op, *args)
        if op in ("maximum", "minimum", "where", "remainder", "floor_divide"):
            (a, b), (c, d) = map(self.of, args[-2:])
            if op == "maximum":
                return max(a, c), max(b, d)
            if op == "minimum":
                return min(a, c), min(b, d)
            if op == "where":
                return min(a, c), max(b, d)
            if c > 0:
                quotients = min(a // c, a // d), max(b // c, b // d)
                return (0, d - 1) if op == "remainder" else quotients
        return limits_of(tensor.dtype)

    def _span(self, form: Form) -> Interval:
        return -self._most(_plus({}, form, -1)), self._most(form)

    def _most(self, form: Form) -> int:
        most = sum(weight * self._intervals[atom][weight > 0] for atom, weight in form.items())
        rising = [atom for atom, weight in form.items() if weight > 0 and atom in self._ceilings]
        if not rising:
            return most
        atom = max(rising, key=lambda atom: atom.position)
        raised = _plus(form, _plus(self._ceilings[atom], {atom: -1}), form[atom])
        return min(most, self._most(raised))
