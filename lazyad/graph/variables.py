"""The leaves that users hold, whose values they can change."""

import copyreg
from typing import Any
from weakref import ref

import numpy as np
from numpy import empty_like, ndarray

from lazyad.errors import UnsupportedError, located
from lazyad.graph import guards, leaves
from lazyad.graph.arrays import as_numeric
from lazyad.graph.cache import refresh
from lazyad.graph.devices import Device, OnDevice, device_of, not_on_host, on_host
from lazyad.graph.handles import ArrayNode, CachedNode, attach, require_inexact
from lazyad.graph.ledger import VARIABLES, Source
from lazyad.graph.nodes import Node, empty_leaf, leaf
from lazyad.graph.state import local


class LeafNode(ArrayNode):
    """An input of a graph, whose value can be changed."""

    __slots__ = ()

    def __init__(self, data: Any, name: str | None = None) -> None:
        source = Source(may_share=True)
        node = (
            empty_leaf(None, None, source)
            if data is None
            else leaf(as_numeric(data, copy=True), source)
        )
        node.name = name
        self.hold(node)

    def hold(self, node: Node) -> None:
        attach(self, node)
        guards.hold(node.sources, 1)

    def _fill(self, data: Any) -> None:
        """Give an empty leaf its first value, and with that its shape, dtype and device."""
        node, snapshot = self.node, as_numeric(data, copy=True)
        if node.is_placeholder:
            remedy = "Feed it: lazyad.evaluate(nodes, {placeholder: array})."
            raise UnsupportedError(located("a placeholder holds no value", remedy))
        if node.active:
            require_inexact(snapshot.dtype, "a Variable", "or pass requires_grad=False")
        node.shape, node.dtype, node.device = snapshot.shape, snapshot.dtype, device_of(snapshot)
        leaves.assign(node, snapshot)

    def move(self, device: Device | None) -> None:
        """Continue as a new leaf on a device. The old one is emptied, so its graphs raise."""
        old = self.node
        refresh(old)
        value, grad = (
            x if x is None else on_host(as_numeric(x, copy=False)) for x in (old.output, old.grad)
        )
        new = leaf(
            OnDevice(device, device.place(value)) if device else value, old.source, old.active
        )
        new.name, new.variable = old.name, old.variable
        leaves.assign(old, None)
        old.computed = old.checked = 0
        self.node, self.layout, new.handle = new, None, ref(self)
        self.grad = grad

    def assign(self, data: Any, *, copy: bool = True) -> None:
        """Replace the value with a copy of `data`, in the leaf's own dtype and layout.

        Without `copy`, the leaf takes over an array that has those and owns its memory, and makes
        it read-only. Do not write to it through a view that was taken earlier.
        """
        node = self.node
        if not node.computed:
            return self._fill(data)
        new = (
            data
            if type(data) is ndarray and data.dtype is node.dtype
            else as_numeric(data, copy=False)
        )
        if new.shape != node.shape:
            raise ValueError(
                located(
                    f"a new value of shape {new.shape} does not fit a leaf of shape {node.shape}",
                    "A graph's shapes are fixed: reshape the value, or make a new Variable.",
                )
            )
        if new.dtype != node.dtype and not np.can_cast(new.dtype, node.dtype, "same_kind"):
            raise TypeError(
                located(
                    f"a new value of dtype {new.dtype} does not fit a leaf of dtype {node.dtype}",
                    "Convert it with astype, or make a new Variable.",
                )
            )
        if node.device is not None:
            snapshot = node.device.cast(new, node.dtype)
            snapshot = OnDevice(node.device, snapshot).copy()
        elif type(new) is OnDevice:
            raise not_on_host(new.device)
        elif new.strides == node.output.strides and new.dtype is node.dtype:
            if not copy and new is data and new.flags.owndata:
                new.flags.writeable = False
                return leaves.assign(node, new)
            snapshot = new.copy("K")
        else:
            snapshot = empty_like(node.output)
            snapshot[...] = new
        return leaves.assign(node, snapshot, data)

    def _arguments(self) -> tuple[Any, ...]:
        """Return what the constructor of lazyad's own class takes to make this leaf again."""
        if self.node.is_placeholder:
            raise UnsupportedError(located("a placeholder cannot be pickled", "Make it again."))
        return self.value if self.node.computed else None, self.name

    def __reduce__(self) -> Any:
        # A subclass may have a constructor of its own, so that is not called.
        held: Any = object.__getstate__(self)
        attributes = {name: x for name, x in held[1].items() if name not in ArrayNode.__slots__}
        state = self._arguments(), (held[0] or {}) | attributes
        return copyreg.__newobj__, (type(self),), state  # type: ignore[attr-defined]

    def __setstate__(self, state: tuple[tuple[Any, ...], dict[str, Any]]) -> None:
        (Variable if isinstance(self, Variable) else LeafNode).__init__(self, *state[0])
        for name, attribute in state[1].items():
            object.__setattr__(self, name, attribute)

    def __copy__(self) -> Any:
        """Outside a scope a copy is a new leaf, which keeps the present value."""
        if local.state.scope:
            return self.copy("K")
        twin = object.__new__(type(self))
        twin.__setstate__(self.__reduce__()[2])
        return twin

    __deepcopy__: Any = None  # so that it goes by way of __reduce__

    def __del__(self) -> None:
        if hasattr(self, "node"):  # not so if the data was refused
            guards.hold(self.node.sources, -1)


class Variable(LeafNode):
    """A leaf that collects a gradient. It holds a copy of `data`, or with None is empty so far."""

    __slots__ = ()

    def __init__(
        self,
        data: Any = None,
        name: str | None = None,
        grad: Any = None,
        requires_grad: bool = True,
    ) -> None:
        super().__init__(data, name)
        if requires_grad:
            if data is not None:
                require_inexact(self.dtype, "a Variable", "or pass requires_grad=False")
            self.node.active = VARIABLES
        self.node.variable = True
        self.grad = grad

    def _arguments(self) -> tuple[Any, ...]:
        return *super()._arguments(), self.grad, self.requires_grad


class Parameter(Variable):
    """A Variable that a model learns."""

    __slots__ = ()


# What users have pickled must not depend on which file these live in.
LeafNode.__module__ = Variable.__module__ = Parameter.__module__ = "lazyad"


def as_variable(x: Any) -> Any:
    """Return a node as it is, and an array as a Variable that needs no gradient."""
    return x if isinstance(x, ArrayNode) else Variable(x, requires_grad=False)


def constant(data: Any, name: str | None = None) -> LeafNode:
    """Make a leaf that needs no gradient. It holds a copy of `data`."""
    return LeafNode(as_numeric(data, copy=False), name)


def handle_of(node: Node) -> Any:
    """Return the array that the user knows `node` by, or a new one if that is gone."""
    handle = node.handle and node.handle()
    if handle is None or handle.node is not node:
        if node.operator is None and node.handle is not None and node.source is not None:
            handle = object.__new__(Variable if node.variable else LeafNode)
            handle.hold(node)
        else:
            attach(handle := CachedNode(), node)
    return handle
