"""A model is any object that holds Variables, in attributes, lists, tuples and dicts."""

from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from lazyad.graph.devices import device_named
from lazyad.graph.handles import ArrayNode
from lazyad.graph.variables import LeafNode, Variable
from lazyad.library import public
from lazyad.ops.joining import as_array, pieces_of


def _parts(thing: Any) -> list[tuple[Any, Any]]:
    if isinstance(thing, ArrayNode | type | ModuleType | FunctionType):
        return []
    if isinstance(thing, Mapping):
        return list(thing.items())
    if isinstance(thing, list | tuple):
        return list(zip(getattr(thing, "_fields", range(len(thing))), thing))
    members = (item for kind in type(thing).__mro__ for item in vars(kind).items())
    slots = [name for name, member in members if isinstance(member, MemberDescriptorType)]
    held = [(name, getattr(thing, name, None)) for name in slots if not name.startswith("__")]
    return [*getattr(thing, "__dict__", {}).items(), *held]


def _named_leaves(model: Any, prefix: str) -> Iterator[tuple[str, LeafNode]]:
    pending, seen = [(prefix, model)], {}
    while pending:
        path, thing = pending.pop()
        if id(thing) in seen:
            continue
        seen[id(thing)] = thing
        if isinstance(thing, LeafNode):
            yield path, thing
        start = f"{path}." if path and not path.endswith(".") else path
        pending += [(f"{start}{key}", part) for key, part in reversed(_parts(thing))]


@public
def uncat(joined: Any, parts: Sequence[Any], axis: int = 0) -> list[Any]:
    """Return views of a concatenation, shaped like the parts that it was made of."""
    joined, shapes = as_array(joined), [np.shape(part) for part in parts]
    axis = normalize_axis_index(axis, joined.ndim)
    views = pieces_of(joined, [shape[axis] for shape in shapes], axis)
    if [view.shape for view in views] != shapes or sum(s[axis] for s in shapes) != joined.shape[
        axis
    ]:
        raise ValueError(
            f"parts of shapes {shapes} do not make up {joined.shape} along axis {axis}"
        )
    return views


def named_variables(model: Any, prefix: str = "") -> list[tuple[str, Variable]]:
    """List a model's Variables, each once, under the first path to it, such as "layers.0.w"."""
    return [(name, x) for name, x in _named_leaves(model, prefix) if isinstance(x, Variable)]


def cleargrads(model: Any) -> None:
    """Clear the gradient of each of a model's Variables."""
    for _, variable in named_variables(model):
        variable.cleargrad()


def to_device(model: Any, device: str) -> Any:
    """Move a model's leaves and their gradients, in place, and return the model.

    A graph that was built on a leaf before it moved has to be built again.
    """
    place = device_named(device)
    for _, leaf in _named_leaves(model, ""):
        if leaf.node.computed and leaf.node.device is not place:
            leaf.move(place)
    return model
