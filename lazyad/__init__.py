"""Automatic differentiation for the NumPy code that you already have."""

from lazyad import batched, devices, dispatch, ops  # noqa: F401 - they give nodes their behaviour
from lazyad.dispatch.scope import trace
from lazyad.errors import (
    ConversionError,
    DeviceError,
    EmptyNodeError,
    GradientMismatchError,
    GuardError,
    LazyadError,
    MissingRuleError,
    UncompiledWarning,
    UnsupportedError,
)
from lazyad.extending import arg, args, gradient, kwargs, operator, register, stop_gradient
from lazyad.graph.arrays import AbstractNode
from lazyad.graph.handles import CachedNode, LeafNode, Variable, constant
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Broadcasted, Method, Operator
from lazyad.graph.state import lazy, no_grad
from lazyad.replay import backward, differentiate, forward, value
from lazyad.transforms.check_grads import check_grads
from lazyad.transforms.checkpoint import checkpoint
from lazyad.transforms.grad import grad, value_and_grad
from lazyad.transforms.jacobian import hessian, jacobian
from lazyad.transforms.jit import jit
from lazyad.transforms.linearize import hvp, jvp, vjp
from lazyad.transforms.vmap import vmap

__version__ = "0.1.0"

__all__ = [
    "AbstractNode",
    "Broadcasted",
    "CachedNode",
    "ConversionError",
    "DeviceError",
    "EmptyNodeError",
    "GradientMismatchError",
    "GuardError",
    "LazyadError",
    "LeafNode",
    "Method",
    "MissingRuleError",
    "Node",
    "Operator",
    "UncompiledWarning",
    "UnsupportedError",
    "Variable",
    "arg",
    "args",
    "backward",
    "batched",
    "check_grads",
    "checkpoint",
    "constant",
    "differentiate",
    "forward",
    "grad",
    "gradient",
    "hessian",
    "hvp",
    "jacobian",
    "jit",
    "jvp",
    "kwargs",
    "lazy",
    "no_grad",
    "operator",
    "register",
    "stop_gradient",
    "trace",
    "value",
    "value_and_grad",
    "vjp",
    "vmap",
]
