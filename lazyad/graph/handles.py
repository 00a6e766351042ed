"""The arrays that users hold. Each points at a node, and a write points it at a newer one."""

from collections.abc import Callable
from operator import getitem
from typing import TYPE_CHECKING, Any
from weakref import ref

import numpy as np
from numpy import ndarray

from lazyad.errors import EmptyNodeError, GradientMismatchError, UnsupportedError, located
from lazyad.graph.arrays import PYTHON_NUMBERS, AbstractNode, Shape, as_numeric, detached, type_name
from lazyad.graph.cache import cached_output, refresh
from lazyad.graph.devices import OnDevice, on_host
from lazyad.graph.ledger import ledger
from lazyad.graph.nodes import Annotation, Node, ancestors, leaf, number_type

#: A weak reference to the gradient as a node.
grad_vars = Annotation[Any]("grad_var")


class UnknownShapeError(EmptyNodeError):
    """The shape comes from a foreign function that has not run yet."""


def _unknown_shape(node: Node) -> Shape:
    if node.open and node.open.shape is not None:
        node.open.is_relied_on = True
        return node.open.shape  # type: ignore[no-any-return]
    cause = "this node's shape is unknown until what it depends on has a value"
    raise UnknownShapeError(located(cause, "Call forward() on it first, or use lazyad.evaluate."))


class ArrayNode(AbstractNode, np.lib.mixins.NDArrayOperatorsMixin):
    """A node that stands in for an ndarray. Higher layers add ndarray's methods to this class."""

    __slots__ = ("__weakref__", "held_gradient", "layout", "node")

    node: Node
    #: Once written to: an unfilled array that is laid out in memory as NumPy's would be.
    layout: Any

    if TYPE_CHECKING:

        def __array_ufunc__(self, ufunc: Any, method: str, /, *args: Any, **kw: Any) -> Any: ...
        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, index: Any) -> Any: ...
        def __setitem__(self, index: Any, value: Any) -> None: ...

    @property
    def shape(self) -> Shape:
        shape: Shape | None = self.node.shape
        return _unknown_shape(self.node) if shape is None else shape

    @shape.setter
    def shape(self, shape: Shape) -> None:
        raise UnsupportedError(located("a node's shape is fixed", "Write `a = a.reshape(shape)`."))

    @property
    def dtype(self) -> Any:
        node = self.node
        if node.dtype is not None:
            return node.dtype
        return node.open.trials[0].dtype if node.open and node.open.trials else _unknown_shape(node)

    @property
    def device(self) -> str:
        """Where the value lives: "cpu", or a GPU such as "cuda:0"."""
        return str(self.node.device.name) if self.node.device else "cpu"

    @property
    def requires_grad(self) -> bool:
        return bool(self.node.active)

    @property
    def name(self) -> str | None:
        return self.node.name

    @name.setter
    def name(self, name: str | None) -> None:
        self.node.name = name

    @property
    def grad(self) -> Any:
        """The gradient that `backward` has summed here, as a plain array, or None."""
        return self.node.grad

    @grad.setter
    def grad(self, grad: Any) -> None:
        if grad is not None:
            grad = as_gradient(grad, self.node, "the gradient given")
            device = self.node.device
            if device is None:
                grad = np.array(grad)
            else:
                grad = device.place(
                    grad.node.output if isinstance(grad, ArrayNode) else grad, copy=True
                )
        self.cleargrad()
        self.node.grad = grad

    @property
    def grad_var(self) -> Any:
        """The gradient as a node, after `backward(create_graph=True)`; else None."""
        return (reference := grad_vars.get(self.node)) and reference()

    @grad_var.setter
    def grad_var(self, grad: Any) -> None:
        if not isinstance(grad, ArrayNode | None):
            raise TypeError("grad_var must be a node; assign a plain array to .grad")
        if grad is None:
            return self.cleargrad()
        grad = as_gradient(grad, self.node, "the gradient given")
        refresh(grad.node)
        self.grad = detached(grad.node.output)
        self.held_gradient = grad
        grad_vars.set(self.node, ref(grad))
        return None

    @property
    def label(self) -> str:
        """A short description: the value of a scalar, and else the shape and dtype."""
        if self.shape == () and self.node.computed:
            return str(on_host(cached_output(self.node)))
        return f"{self.shape}, {self.dtype}"

    @property
    def depth(self) -> int:
        """The length of the longest path from here to a leaf."""
        depths: dict[Node, int] = {}
        for node in ancestors([self.node]):
            depths[node] = 1 + max(map(depths.__getitem__, node.inputs), default=-1)
        return depths[self.node]

    def cleargrad(self) -> None:
        node = self.node
        node.grad = self.held_gradient = None
        grad_vars.set(node, None)

    def __reduce__(self) -> Any:
        node = self.node
        if node.computed and not node.sources & ledger.live and node.device is None:
            # It is a constant, such as what a transform has left behind, and loads as its value.
            return getitem, ([detached(cached_output(node))], 0)
        raise UnsupportedError(located("only a leaf can be pickled", "Store its .value instead."))


class CachedNode(ArrayNode):
    """The result of a call: a `Node` and its output."""

    __slots__ = ()


class PythonNumber(CachedNode):
    """A traced Python number, which adapts to the dtype of the array that it meets."""

    __slots__ = ()


class PythonFloat(PythonNumber):
    __slots__ = ()

    # So that isinstance(x, float) takes the same branch whether or not x is traced.
    __class__ = float  # type: ignore[assignment]


class PythonComplex(PythonNumber):
    __slots__ = ()


class PythonInt(PythonNumber):
    __slots__ = ()


class PythonBool(PythonInt):
    __slots__ = ()


#: By the type of number: the class of the array that stands for it.
NUMBER_CLASSES: dict[Any, type[CachedNode]] = {
    float: PythonFloat,
    complex: PythonComplex,
    int: PythonInt,
    bool: PythonBool,
}


def require_inexact(dtype: Any, what: str, alternative: str) -> None:
    if dtype.kind not in "fc":
        raise UnsupportedError(
            located(
                f"{what} of dtype {dtype} has no derivative: integers and booleans cannot vary",
                f"Convert it to float, {alternative}.",
            )
        )


def as_constant(data: Any) -> Any:
    """Return data as a plain array or, since a device's arrays are never plain, as a node."""
    array = as_numeric(data, copy=False)
    return wrap(leaf(array.copy())) if type(array) is OnDevice else array


def as_gradient(grad: Any, node: Node, what: str) -> Any:
    """Check a gradient from the user against its node, and give it the node's dtype."""
    if not isinstance(grad, ArrayNode):
        grad = as_constant(grad)
    fits = grad.dtype == node.dtype or np.can_cast(grad.dtype, node.dtype, "same_kind")
    if grad.shape != node.shape or not fits:
        raise GradientMismatchError(
            located(
                f"{what} is {type_name(grad.shape, grad.dtype)} (shape {grad.shape}), but belongs "
                f"to a value that is {type_name(node.shape, node.dtype)} (shape {node.shape})",
                "A gradient has the shape and dtype of its value.",
                node.location,
            )
        )
    return grad if grad.dtype == node.dtype else grad.astype(node.dtype)


def attach(handle: ArrayNode, node: Node) -> None:
    handle.node, handle.layout = node, None
    node.handle = ref(handle)


def extends(target: type) -> Callable[[type], None]:
    """Add the members of the decorated class to `target`."""

    def add(members: type) -> None:
        for name, member in vars(members).items():
            if callable(member) or isinstance(member, property):
                setattr(target, name, member)

    return add


def wrap(node: Node) -> Any:
    """Return a new array that points at `node`."""
    if node.is_donatable and not node.inputs:
        node.is_donatable = False  # a write through one array could not give it back to the other
    handle = CachedNode() if node.shape else NUMBER_CLASSES.get(number_type(node), CachedNode)()
    handle.node, handle.layout = node, None
    return handle


def as_operand(node: Node) -> Any:
    """Return what a recorded call was given: a Python number keeps its weak type."""
    return node.output if not node.sources and type(node.output) in PYTHON_NUMBERS else wrap(node)


def is_scalar(node: Node) -> bool:
    """Tell whether NumPy gives an immutable scalar here, and not a 0-d array."""
    if node.open:
        return bool(node.open.trials) and is_scalar(node.open.trials[0])
    if node.output is None and node.shape == ():
        return not (
            node.operator is None
            or node.operator.gives_array
            or ... in node.params.get("index", ())
        )
    if type(node.output) is OnDevice:
        return node.output.is_scalar
    return node.shape == () and not isinstance(node.output, ndarray)
