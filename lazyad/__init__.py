"""Automatic differentiation for the NumPy code that you already have."""

import importlib
from types import ModuleType

# Importing devices, dispatch and ops gives nodes their behaviour.
from lazyad import batched, devices, dispatch, nn, ops, random  # noqa: F401
from lazyad.errors import (
    ConversionError,
    DeviceError,
    EmptyNodeError,
    GradientMismatchError,
    GuardError,
    LazyadError,
    MissingRuleError,
    NonFiniteError,
    SolverError,
    UncompiledWarning,
    UnsupportedError,
)
from lazyad.extending import arg, args, gradient, kwargs, operator, register, stop_gradient
from lazyad.frontend import trace
from lazyad.graph.arrays import AbstractNode
from lazyad.graph.debugging import debug_nans
from lazyad.graph.handles import CachedNode
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Broadcasted, Method, Operator
from lazyad.graph.state import lazy, no_grad
from lazyad.graph.variables import LeafNode, Parameter, Variable, as_variable, constant
from lazyad.inspecting import draw, explain
from lazyad.models import cleargrads, named_variables, to_device, uncat
from lazyad.ops.control.budget import set_memory_budget
from lazyad.placeholders import evaluate, placeholder
from lazyad.replay.graphs import backward, differentiate, forward, value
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
    "NonFiniteError",
    "Operator",
    "Parameter",
    "SolverError",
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
    "debug_nans",
    "differentiate",
    "draw",
    "evaluate",
    "explain",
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
    "set_memory_budget",
    "stop_gradient",
    "to_device",
    "trace",
    "uncat",
    "value",
    "value_and_grad",
    "vjp",
    "vmap",
]


def __getattr__(name: str) -> ModuleType:
    if name not in ("dask", "implicit", "numpy", "optimize"):  # these load other libraries
        raise AttributeError(f"module 'lazyad' has no attribute {name!r}")
    return importlib.import_module(f"lazyad.{name}")
