"""Automatic differentiation for the NumPy code that you already have."""

# Importing devices, dispatch and ops gives nodes their behaviour.
from lazyad import batched, devices, dispatch, nn, ops, random  # noqa: F401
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
from lazyad.graph.handles import CachedNode
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Broadcasted, Method, Operator
from lazyad.graph.state import lazy, no_grad
from lazyad.graph.variables import LeafNode, Parameter, Variable, as_variable, constant
from lazyad.models import cleargrads, named_variables, to_device, uncat
from lazyad.replay import backward, differentiate, forward, value
from lazyad.symbolic import evaluate, placeholder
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
    "Parameter",
    "UncompiledWarning",
    "UnsupportedError",
    "Variable",
    "arg",
    "args",
    "as_variable",
    "backward",
    "batched",
    "check_grads",
    "checkpoint",
    "cleargrads",
    "constant",
    "differentiate",
    "evaluate",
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
    "named_variables",
    "nn",
    "no_grad",
    "operator",
    "placeholder",
    "random",
    "register",
    "stop_gradient",
    "to_device",
    "trace",
    "uncat",
    "value",
    "value_and_grad",
    "vjp",
    "vmap",
]
