"""What a jitted call hands back, and how that is made from the outputs of a plan.

A plan gives new arrays that share nothing. A plain call may return one of its arguments, an array
from outside, or several views of one array. So only bases come from the plan, and each view is
taken again from its base, after the writes to the arguments have been made.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy import generic, ndarray

from lazyad.frontend.promotion import owner_of
from lazyad.graph.devices import device_of
from lazyad.graph.handles import ArrayNode, is_scalar
from lazyad.graph.ledger import ledger
from lazyad.graph.nodes import Node, number_type
from lazyad.graph.source_text import FunctionSource
from lazyad.graph.trees import Outline, container, flatten
from lazyad.ops.aliasing import View, node_of
from lazyad.transforms.arguments import IMMUTABLE, is_data_array
from lazyad.transforms.sparsity.matrices import is_traced_matrix, maker_of


def _owner(array: Any) -> Any:
    """Return the array at the end of a chain of views, plain or traced."""
    while isinstance(array, View) and array.base.node.device is None:
        array = array.parent
    return owner_of(array) if isinstance(array, ndarray | np.void) else array


def _is_numeric(item: Any) -> bool:
    is_plain = type(item) is ndarray or isinstance(item, generic)
    return (is_plain and item.dtype.kind in "fiubc") or device_of(item) is not None


class Results:
    """Lines that write to the arguments and return the result, given the plan's outputs.

    In them `r0`, `r1` and so on hold the values of `outputs`, and `a0`, `a1` and so on the leaves
    of the arguments.
    """

    def __init__(
        self,
        returned: Any,
        arguments: Mapping[int, Any],
        written: Sequence[int],
        outside: Sequence[Any],
    ) -> None:
        """By position, `arguments` has what the function was given for each array."""
        self.leaves, outline = flatten(returned)
        self.source = FunctionSource(prefix="q")
        self.outputs: list[Node] = []
        #: The positions of the arguments that the lines name.
        self.named = set(written)
        #: The type of a result that may hide arrays, and so cannot be made again.
        self.opaque: type | None = None
        #: A result shares memory with an array from outside, or with an argument that is data.
        self.views_outside = False
        self._positions = {id(array): k for k, array in arguments.items()}
        self._outside = {id(array) for array in outside}
        self._outside_owners = {id(_owner(array)) for array in outside}
        self._uses = Counter(id(_owner(x)) for x in {id(x): x for x in self.leaves}.values())
        self._variables: dict[int, str] = {}
        for k in written:
            self.source.lines.append(f"a{k}[...] = {self._output(arguments[k].node)}")
        packed = self._packed(outline, iter([self._variable(item) for item in self.leaves]))
        self.source.lines.append(f"return {packed}")

    def made_from(self, leaves: Sequence[Any], values: Sequence[Any]) -> Any:
        """Run the lines on the arguments' leaves and the outputs' values."""
        names = [*(f"a{k}" for k in self.named), *(f"r{k}" for k in range(len(values)))]
        return self.source.build(", ".join(names))(*(leaves[k] for k in self.named), *values)

    def _output(self, node: Node) -> str:
        self.outputs.append(node)
        return f"r{len(self.outputs) - 1}"

    def _computed(self, item: Any) -> str:
        node = node_of(item)
        output = self._output(node)
        if node.active & ledger.live:  # it stays a node
            return output
        if number_type(node):
            return f"{output}.item()"
        return f"{output}[()]" if is_scalar(node) else output

    def _variable(self, item: Any) -> str:
        """Return an expression for a leaf. An object that is returned twice is made once."""
        path, is_shared = [], self._is_shared(item)
        while is_shared and isinstance(item, View) and id(item) not in self._variables:
            path.append(item)
            item = item.parent
        if id(item) not in self._variables:
            self._bind(item, self._expression(item))
        for view in reversed(path):
            operator, indices, settings = view.step
            operands = ", ".join([self._variables[id(item)], *map(self._variable, indices)])
            take = self.source.name(partial(operator.forward, **settings))
            self._bind(view, f"{take}({operands})")
            item = view
        return self._variables[id(item)]

    def _bind(self, item: Any, expression: str) -> None:
        if not expression.isidentifier():
            variable = f"v{len(self._variables)}"
            self.source.lines.append(f"{variable} = {expression}")
            expression = variable
        self._variables[id(item)] = expression

    def _is_shared(self, item: Any) -> bool:
        owner = _owner(item)
        return owner is not item and (id(owner) in self._positions or self._uses[id(owner)] > 1)

    def _expression(self, item: Any) -> str:
        name = self.source.name
        if (position := self._positions.get(id(item))) is not None:
            self.named.add(position)
            return f"a{position}"
        if id(_owner(item)) in self._outside_owners:
            self.views_outside = True
            is_view = isinstance(item, ndarray) and id(item) not in self._outside
            return f"{name(item.view())}.view()" if is_view else name(item)
        if type(item) is ndarray and self._is_shared(item) and _owner(item).flags.c_contiguous:
            owner = _owner(item)
            form = item.shape, item.dtype
            place = item.ctypes.data - owner.ctypes.data, item.strides
            return f"{name(ndarray)}(*{name(form)}, {self._variable(owner)}, *{name(place)})"
        if isinstance(item, ArrayNode) or _is_numeric(item):
            return self._computed(item)
        if is_traced_matrix(item):
            return f"{name(maker_of(item))}({self._variable(item.data)})"
        if is_data_array(item):
            return f"{name(item.copy())}.copy()"
        if not isinstance(item, (*IMMUTABLE, generic)):
            self.opaque = type(item)
        return name(item)

    def _packed(self, outline: Outline, leaves: Iterator[str]) -> str:
        if outline is None:
            return next(leaves)
        kind, keys, children = outline
        items, name = "".join(f"{self._packed(c, leaves)}, " for c in children), self.source.name
        if kind in (tuple, list):
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is type(None):
            return "None"
        return f"{name(container)}({name(kind)}, {name(keys)}, ({items}))"
