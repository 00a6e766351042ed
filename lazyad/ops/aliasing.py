"""Views and writes with NumPy's meaning, on a graph whose nodes never change.

A write points the base array at a new node. A view remembers its path from the base, and is read
from the base again when that has moved on. Paths are followed on `layout`, an unfilled array with
the base's strides, so that NumPy itself works out which elements are meant.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
from numpy import ndarray

from lazyad.errors import LazyadError, located
from lazyad.graph import leaves
from lazyad.graph.arrays import Shape
from lazyad.graph.cache import restore
from lazyad.graph.handles import ArrayNode, CachedNode, is_scalar, wrap
from lazyad.graph.ledger import VARIABLES
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Operator
from lazyad.graph.record import apply, call, capture, read
from lazyad.graph.state import local, modes
from lazyad.graph.variables import LeafNode
from lazyad.ops.declare import unsupported
from lazyad.ops.indexing import ARRAY, GETITEM, SETITEM, Index

#: Each is called with an array and the node that a write is about to point it at.
BEFORE_WRITE: list[Callable[[ArrayNode, Node], None]] = []


class ReadOnlyError(LazyadError, ValueError):
    """An array that cannot be written to was."""


class View(CachedNode):
    """An array that shares its elements with another."""

    __slots__ = ("allowed", "base", "cached", "is_moving", "parent", "seen", "step")

    base: ArrayNode
    parent: ArrayNode
    #: The call that makes this view of its parent.
    step: tuple[Operator, Sequence[Any], Mapping[str, Any]]
    #: The view's node, which was read from the base's node `seen`.
    cached: Node
    seen: Node | None
    #: no_grad() counts where the view is taken, not where it is read.
    allowed: int
    #: Its place depends on an index that has no value yet, so no layout can tell where it lies.
    is_moving: bool

    @property
    def node(self) -> Node:  # type: ignore[override]
        current = self.base.node
        if current is self.seen and self.cached.computed:
            return self.cached
        state = local.state
        # A node that a captured loop's body has made is never computed.
        if current is not self.seen or not (state.lazy or not current.computed or self.is_moving):
            allowed, state.allowed = state.allowed, self.allowed
            try:
                if self.parent is self.base or self.is_moving:
                    operator, scalars, params = self.step
                    found = apply(operator, (self.parent, *scalars), params)
                else:
                    part = _dense_layout(self)
                    found = _read(self.base, part)
            finally:
                state.allowed = allowed
            self.cached = node_of(found)
            self.cached.handle, self.seen = ref(self), current
        return self.cached

    @property
    def shape(self) -> Shape:
        if self.layout is not None:
            return self.layout.shape  # type: ignore[no-any-return]
        return self.cached.shape or super().shape

    @shape.setter
    def shape(self, shape: Shape) -> None:
        ArrayNode.shape.fset(self, shape)  # type: ignore[attr-defined]

    @property
    def dtype(self) -> Any:
        return self.base.dtype


class _Follower(View):
    """An array that follows writes to another. To its own views it is a base."""

    __slots__ = ()

    @property
    def dtype(self) -> Any:
        return self.cached.dtype


def following(operator: Operator, x: Any, arrays: Sequence[Any], params: Mapping[str, Any]) -> Any:
    """Apply an operator for which NumPy returns a view that no index describes."""
    result = call(operator, x, *arrays, **params)
    if not isinstance(result, ArrayNode) or is_scalar(result.node):
        return result
    view = _Follower()
    view.base = view.parent = x
    view.step, view.allowed = (operator, arrays, params), local.state.allowed
    view.cached, view.seen, view.layout, view.is_moving = result.node, x.node, None, False
    freeze(view)
    return view


def base_of(x: Any) -> Any:
    return x.base if type(x) is View else x


def node_of(result: Any) -> Node:
    """Return the node of a result, which is plain if all that went into it was constant."""
    return result.node if isinstance(result, ArrayNode) else capture(result)


def view_of(operator: Operator, x: Any, scalars: Sequence[Any], params: Mapping[str, Any]) -> Any:
    """Apply an operator for which NumPy returns a view. `scalars` are integer nodes in an index."""
    view = View()
    if type(x) is View:
        view.base = base = x.base
        view.allowed = local.state.allowed & x.allowed
        view.is_moving = x.is_moving
    elif isinstance(x, ArrayNode):
        view.base = base = x
        view.allowed = local.state.allowed
        view.is_moving = False
    else:
        return operator.forward(x, *scalars, **params)
    view.parent = x
    view.step = operator, scalars, params
    view.layout = view.seen = None
    if scalars and not all(s.node.computed for s in scalars):
        view.is_moving = True
    if base.layout is not None and not (scalars or view.is_moving):
        # The base is being written to, and this view may never be read.
        layout = operator.forward(base.layout if x is base else _dense_layout(x), **params)
        if type(layout) is ndarray:
            view.layout = layout
            return view
        if x is not base:
            with modes(allowed=view.allowed):
                return _read(base, _dense_layout(x)[(*params["index"], ...)], element=True)
    result = apply(operator, (x, *scalars) if scalars else (x,), params)
    if not isinstance(result, ArrayNode) or result.node.open:
        return result
    node = result.node
    seen = base.node
    if (node.shape == () and is_scalar(node)) or (seen.shape == () and is_scalar(seen)):
        return result
    view.cached, view.seen, node.handle = node, seen, ref(view)
    return view


def view_like(base: ArrayNode, model: Any, offset: int) -> View:
    """Return the view that lies in `base` as the plain view `model` does, `offset` bytes in."""
    memory = _dense_layout(base).ravel("K")
    view = View()
    view.base, view.parent, view.step = base, None, (GETITEM, (), {})  # type: ignore[assignment]
    view.layout = ndarray(
        model.shape, model.dtype, memory, offset * bool(model.size), model.strides
    )
    view.layout.flags.writeable = model.flags.writeable
    view.allowed, view.seen, view.is_moving = local.state.allowed, None, False
    return view


def no_open_writes() -> Exception:
    return unsupported("writing downstream of an open size", "Write `a = a + b`, or use np.where.")


def _output_of(x: Any) -> Any:
    """Return an array's cache, also one that was dropped: only that tells how it lies in memory."""
    node = x.node
    if node.output is None and node.computed:
        restore(node)
    return node.output


def layout_of(x: Any) -> Any:
    """Return an array with the strides and flags that NumPy's would have. Its contents are void."""
    if not isinstance(x, ArrayNode):
        return x
    base = base_of(x)
    if base.layout is not None:
        return _dense_layout(x)
    if type(output := _output_of(x)) is ndarray:
        return output
    # The layouts are not kept, since that would mark the base as one that is written to.
    path: list[Any] = []
    while x is not base:
        path.append(x)
        x = x.parent
    layout = output if type(output := _output_of(base)) is ndarray else np.empty(x.shape, x.dtype)
    for view in reversed(path):
        layout = _follow(view, layout)
    return layout


def _dense_layout(x: Any) -> Any:
    pending = []
    while x.layout is None and type(x) is View:
        pending.append(x)
        x = x.parent
    if x.layout is None:
        if x.node.open:
            raise no_open_writes()
        output = _output_of(x)
        x.layout = np.empty_like(output) if type(output) is ndarray else np.empty(x.shape, x.dtype)
    for view in reversed(pending):
        view.layout = _follow(view, view.parent.layout)
    return (pending[0] if pending else x).layout


def _follow(view: View, parent: Any) -> Any:
    operator, scalars, params = view.step
    positions = [0 if view.is_moving else int(read(x, outside_too=True)) for x in scalars]
    return operator.forward(parent, *positions, **params)


class _Place(NamedTuple):
    """Where a view lies in its base: `base[index]`, transposed by `axes`, lacks only unit axes."""

    index: Index  # type: ignore[assignment]
    arrays: tuple[Any, ...]
    axes: tuple[int, ...]


def _locate(whole: Any, part: Any) -> _Place:
    offset = part.ctypes.data - whole.ctypes.data
    if not 0 <= offset < whole.nbytes:
        raise unsupported("a reshaped view of a strided argument that is written to", "Copy it.")

    def coordinates(address: Any) -> list[Any]:
        return [address // s % n for n, s in zip(whole.shape, whole.strides, strict=True)]

    start = coordinates(offset)
    index, moved = list(start), []
    steps = [(n, stride) for n, stride in zip(part.shape, part.strides, strict=True) if n > 1]
    for n, stride in steps:
        moves = [(k, b - a) for k, (a, b) in enumerate(zip(start, coordinates(offset + stride)))]
        moves = [(k, step) for k, step in moves if step]
        if len(moves) != 1 or moves[0][0] in moved:
            break
        axis, step = moves[0]
        stop = start[axis] + step * n
        if not 0 <= stop - step < whole.shape[axis]:
            break
        index[axis] = slice(start[axis], stop if stop >= 0 else None, step)
        moved.append(axis)
    else:
        return _Place(tuple(index), (), tuple(sorted(moved).index(k) for k in moved))
    grid = np.ix_(*(np.arange(n) * stride for n, stride in steps))
    arrays = tuple(coordinates(offset + sum(grid)))
    return _Place((ARRAY,) * whole.ndim, arrays, tuple(range(len(steps))))


def _read(base: ArrayNode, part: Any, *, element: bool = False) -> Any:
    if not part.size:
        return wrap(capture(part))
    if (
        part.size == base.layout.size
        and part.flags.c_contiguous
        and base.layout.flags.c_contiguous
        and not element
    ):
        return wrap(base.node).reshape(part.shape)
    core = part[(*(slice(None if stride else 1) for stride in part.strides), ...)]
    index, arrays, axes = _locate(base.layout, core)
    x = apply(GETITEM, (base, *arrays), {"index": index if element or arrays else (*index, ...)})
    if axes != tuple(range(len(axes))):
        x = x.transpose(axes)
    x = x if x.shape == core.shape else x.reshape(core.shape)
    return x if x.shape == part.shape else np.broadcast_to(wrap(node_of(x)), part.shape)


def freeze(*arrays: Any) -> None:
    """Make later writes raise: NumPy would let these arrays share memory, and a graph cannot."""
    for array in arrays:
        if isinstance(array, ArrayNode) and not is_scalar(base_of(array).node):
            _dense_layout(base_of(array)).flags.writeable = False


def _point_at(base: ArrayNode, node: Node) -> None:
    for observe in BEFORE_WRITE:
        observe(base, node)
    node.handle = ref(base)
    base.node = node


def write(
    x: ArrayNode, index: Index, arrays: Sequence[Any], value: Any, operator: Operator = SETITEM
) -> None:
    """Run `x[index] = value`, or another operator that changes part of an array."""
    base = base_of(x)
    if isinstance(base, LeafNode):
        return _write_to_leaf(x, index, arrays, value, operator)
    if type(x) is _Follower and x.step[0].name in ("real", "imag"):
        part = x.copy()
        write(part, index, arrays, value, operator)
        return setattr(x.parent, x.step[0].name, part)
    if is_scalar(base.node):
        raise TypeError(f"'numpy.{base.dtype}' object does not support item assignment")
    if x is not base and x.is_moving:
        taken_by, scalars, params = x.step
        if taken_by is not GETITEM:
            raise unsupported("a write to a reshaped view at a traced position", "Index its base.")
        changed = apply(operator, (x, value, *arrays), {"index": index})
        return write(x.parent, params["index"], scalars, changed)
    if arrays and x is not base:
        changed = apply(operator, (x, value, *arrays), {"index": index})
        return write(x, (...,), (), changed)
    layout = _dense_layout(x)
    if not (layout.flags.writeable and base.layout.flags.writeable):
        raise ReadOnlyError(located("assignment destination is read-only", "Write to a copy."))
    if x is not base:
        part = layout[index if ... in index else (*index, ...)]
        value = value if isinstance(value, ArrayNode) else wrap(capture(value))
        if value.shape != part.shape:
            value = np.broadcast_to(value, (1,) * (value.ndim - part.ndim) + part.shape)
        if not part.size:
            return None
        index, arrays, axes = _locate(base.layout, part)
        value = np.reshape(value, [n for n in part.shape if n > 1])
        if axes != tuple(range(len(axes))):
            value = value.transpose(np.argsort(axes))
    state = local.state
    if state.allowed == -1:
        changed = apply(operator, (base, value, *arrays), {"index": index})
    else:
        # no_grad() stops the gradient of what is written, and spares the rest of the array.
        value = np.copy(value) if isinstance(value, ArrayNode) else value
        with modes(allowed=-1):
            changed = apply(operator, (base, value, *arrays), {"index": index})
    return _point_at(base, changed.node)


def overwrite(x: ArrayNode, fresh: Any) -> None:
    """Replace all of `x` with a result of its shape, which nothing else refers to."""
    if type(x) is CachedNode and type(fresh) is CachedNode and x.layout is None:
        old, new = x.node.output, fresh.node.output
        if type(old) is type(new) is ndarray and (old.dtype, old.strides) == (
            new.dtype,
            new.strides,
        ):
            return _point_at(x, fresh.node)
    return write(x, (...,), (), fresh)


def _same_view(x: Any, base: Any) -> Any:
    if type(x) is not View:
        return base
    operator, scalars, params = x.step
    return view_of(operator, _same_view(x.parent, base), scalars, params)


def _write_to_leaf(
    x: Any, index: Index, arrays: Sequence[Any], value: Any, operator: Operator
) -> None:
    if local.state.allowed & VARIABLES:
        raise ReadOnlyError(
            located(
                f"cannot write to a {type(base_of(x)).__name__}: it is an input of the graph",
                "Write to its .value or under lazyad.no_grad(), or work on a .copy() of it.",
            )
        )
    if base_of(x).node.device:
        # The write is made on a copy, so that it gets the same checks as any other.
        with modes(allowed=-1):
            copy: Any = np.copy(base_of(x))
            write(_same_view(x, copy), index, arrays, value, operator)
        with base_of(x).node.device.selected():
            leaves.expose(base_of(x).node)[...] = read(copy, in_place=True).array
        return
    operands = [read(operand) for operand in (value, *arrays)]
    path = []
    while type(x) is View:
        path.append(x)
        x = x.parent
    target = leaves.expose(x.node)
    for view in reversed(path):
        target = _follow(view, target)
    operator.forward(target, *operands, index=index)
