"""Forward mode: each node gets its tangent as it is recorded, and the two die together.

A node that depends on nothing but calls of `jvp` will never be swept or replayed, so it forgets its
inputs at once, and memory does not grow with the number of steps. Its tangent is a plain array.
Where an outer transform or a Variable takes part, tangents are nodes, on which that one works.
A node that was only recorded gets its tangent when one is first needed.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
from numpy import ndarray

from lazyad.errors import UnsupportedError, located
from lazyad.graph.cache import refresh
from lazyad.graph.capturing import owned
from lazyad.graph.devices import devices_seen
from lazyad.graph.errstate import IGNORING, current_settings, reset_settings, set_settings
from lazyad.graph.escapes import survivors
from lazyad.graph.handles import ArrayNode, CachedNode, wrap
from lazyad.graph.ledger import Source, SourceSet, forward_levels, ledger
from lazyad.graph.liveness import keep_with
from lazyad.graph.nodes import Annotation, Node, ancestors, make_leaf
from lazyad.graph.record import PICK
from lazyad.graph.rewriting import stopped_levels
from lazyad.graph.state import local
from lazyad.graph.sweep import operands_as_nodes
from lazyad.ops.declare import UFUNCS
from lazyad.ops.kinks import MAGNITUDES
from lazyad.ops.python_numbers import ARITHMETIC
from lazyad.ops.softmax import NORMALISED
from lazyad.ops.tangents import OnDemand, fitted, own_rule, tangent_of

#: Families of regions, which jit would compile a second time in order to compute them in a trace.
REGIONS = frozenset({"loop", "branch", "pullback"})
_FIRST_COMPACTION = 256
# The square of a root, and the logarithm of a softmax, are recognised through a few such calls.
_LOOKBACK, _SCALING = 4, (np.multiply, np.divide)
_PLAIN = frozenset({ndarray, np.float64, np.float32})
_USUAL = frozenset({"elementwise", "python", "getitem", "view", "matmul", "reduction"})
_OTHER_ROOTS = frozenset({NORMALISED, UFUNCS[np.power], ARITHMETIC[np.power]})
_distance = Annotation[int]("distance from a root")


class _Failed(NamedTuple):
    """Stands for a tangent that has no rule. That is an error only if a result depends on it."""

    error: Exception


class _Picked(NamedTuple):
    outputs: OnDemand
    position: int


class ForwardLevel:
    """The tangents of one call of `jvp`."""

    def __init__(self, source: Source) -> None:
        self.source, self.bit = source, source.bit
        self._tangents = Annotation[Any](f"tangent {source.bit}")
        # Transforms that are called later are inner ones, and do not follow the tangents.
        self.outer = SourceSet()
        self._allowed = local.state.allowed & ~self.bit
        #: Weak references to the nodes that depend on it, and how many may pile up.
        self.nodes: list[Any] = []
        self.room = _FIRST_COMPACTION

    def open(self, inputs: Sequence[Node], tangents: Sequence[Any]) -> None:
        for node, tangent in zip(inputs, tangents, strict=True):
            self._tangents.set(node, tangent)
            self.nodes.append(ref(node))
        with ledger.lock:
            _running.update([*_running.levels, self])
            self.outer.bits = ledger.levels & ledger.live & ~self.bit

    def close(self) -> None:
        with ledger.lock:
            _running.update(level for level in _running.levels if level is not self)
        for node in survivors(self.nodes):
            self._tangents.set(node, None)  # a tangent that is a node may lead back to its value
            node.source = node.source or self.source  # its bit must not be reused

    def tangent(self, node: Node) -> Any:
        """Return a node's tangent, or None for zero."""
        if node.active & self.bit and not _is_staging():
            refresh(node)
        found = self._in_modes(self._find, node)
        if type(found) is _Failed:
            raise found.error
        return found

    def compact(self) -> None:
        scope = local.state.scope
        for references in self.nodes, scope.recorded if scope and scope.recorded else []:
            references[:] = [reference for reference in references if reference() is not None]
        self.room = _FIRST_COMPACTION + 2 * max(len(self.nodes), len(references))

    def advance_quickly(self, node: Node) -> bool:
        """Take the usual call: on plain arrays and tangents, with no other level. Tell if it is."""
        operator, key = node.operator, self._tangents.key
        if node.sources != self.bit or operator.family not in _USUAL or not operator.own_rules:
            return False
        tangents, values = [], []
        for parent in node.inputs:
            tangent = getattr(parent, key, _Failed) if parent.active else None
            if tangent is not None and type(tangent) not in _PLAIN:
                return False
            tangents.append(tangent)
            values.append(parent.output)
        token = set_settings(IGNORING)
        try:
            found = own_rule(operator, True)(node, tangents, node.output, values)
        except Exception:
            return False
        finally:
            reset_settings(token)
        if type(found) not in _PLAIN:
            return False
        if found.dtype is not node.dtype or found.shape != node.shape:
            found = fitted(found, node.shape, node.dtype)
        elif operator.partial and node.inputs[0].is_donatable and type(found) is ndarray:
            found = np.array(found)
        setattr(node, key, found)
        return True

    def advance(self, node: Node) -> None:
        """Give a new node its tangent."""
        self._in_modes(self._advance, node)

    def _in_modes(self, method: Any, node: Node) -> Any:
        state, settings = local.state, current_settings()
        allowed, lazy = state.allowed, state.lazy
        try:
            state.allowed = self._allowed & (self.outer.bits | ~ledger.levels)
            set_settings(IGNORING)
            return method(node)
        finally:
            state.allowed, state.lazy = allowed, lazy
            set_settings(settings)

    def _find(self, node: Node) -> Any:
        if not node.active & self.bit:
            return None
        found = self._tangents.get(node)
        if found is None:
            found = self._catch_up(node)
        if type(found) is _Picked:
            try:
                found = found.outputs[found.position]
            except Exception as error:
                found = _Failed(error)
        return found

    def _catch_up(self, root: Node) -> Any:
        """Find the tangents that are missing behind a node."""
        if not root.inputs:
            cause = "forward mode has met a value that was copied out of its graph"
            return _Failed(UnsupportedError(located(cause, "Use grad or vjp here.")))

        def is_missing(node: Node) -> bool:
            return bool(node.active & self.bit and node.inputs) and self._tangents.get(node) is None

        state, allowed = local.state, local.state.allowed
        for node in ancestors([root], is_missing, with_guards=False):
            state.allowed = allowed & ~stopped_levels(node)
            self._advance(node, is_new=False)
        state.allowed = allowed
        return self._tangents.get(root)

    def _advance(self, node: Node, *, is_new: bool = True) -> None:
        operator, inputs, state = node.operator, node.inputs, local.state
        tangents = list(map(self._find, inputs))
        if operator is PICK and type(tangents[0]) is OnDemand:
            return self._tangents.set(node, _Picked(tangents[0], node.params["position"]))
        on_nodes = bool(
            not is_new
            or node.sources & ledger.live & ~self.bit & (self.outer.bits | ~ledger.levels)
            or (devices_seen.any and any(item.device for item in (node, *inputs)))
        )
        for position, tangent in enumerate(tangents):
            if type(tangent) is _Failed:
                if not (operator.own_rules and operator.rules) or operator.rules[position]:
                    return self._tangents.set(node, tangent)
                tangents[position] = None
            elif type(tangent) is not ndarray and isinstance(tangent, ArrayNode):
                on_nodes = True
        if on_nodes:
            output, *values = _operands(node)
            state.lazy = _is_staging() and (
                operator.family in REGIONS or not node.computed or any(map(is_pending, tangents))
            )
        else:
            output, values = node.output, [parent.output for parent in inputs]
        is_donated = is_new and operator.in_place and inputs[0].output is None
        try:
            found = tangent_of(node, tangents, output, values, is_donated=is_donated)
        except Exception as error:
            found = _Failed(error)
        if found is None:
            node.active &= ~self.bit
        elif type(found) is ndarray:
            if operator.family == "getitem" and inputs[0].is_donatable:
                found = np.array(found)  # the next write may change its base
        elif isinstance(found, ArrayNode):
            found = found if type(found) is CachedNode else wrap(found.node)
            keep_with(state.scope, found.node, node)
        if is_donated:
            self._tangents.set(inputs[0], None)
        return self._tangents.set(node, found)


class _Running:
    #: From the outermost, whose tangents the inner ones' rules need.
    levels: tuple[ForwardLevel, ...] = ()

    def update(self, levels: Iterable[ForwardLevel]) -> None:
        self.levels = tuple(level for level in levels if level.bit & ledger.live)
        forward_levels.bits = sum(level.bit for level in self.levels)
        forward_levels.outer = [level.outer for level in self.levels]


_running = _Running()


def _operands(node: Node) -> list[Any]:
    """List a node's output and inputs for a rule that records its calls."""
    node.inputs = tuple(map(owned, node.inputs))  # the tangent's graph will keep them
    if not (node.operator.partial or node.operator is PICK):
        return operands_as_nodes(node)
    count = len(node.operator.rules)  # a second array for the base would stop its donation
    return [None] * (1 + count) + list(map(wrap, node.inputs[count:]))


def _is_staging() -> bool:
    return bool((scope := local.state.scope) and scope.is_staging)


def is_pending(tangent: Any) -> bool:
    """Tell whether a tangent has only been recorded."""
    if type(tangent) is tuple:
        return any(map(is_pending, tangent))
    return isinstance(tangent, ArrayNode) and not tangent.node.computed


def _advance(node: Node) -> None:
    sources = node.sources
    for level in _running.levels:
        if sources & level.bit:
            level.nodes.append(ref(node))
            if len(level.nodes) > level.room:
                level.compact()
            if node.active & level.bit and node.computed and not level.advance_quickly(node):
                level.advance(node)
    if node.computed and not sources & ~forward_levels.bits:
        operator, inputs = node.operator, node.inputs
        is_ordinary = not (
            operator in MAGNITUDES
            or operator in _OTHER_ROOTS
            or inputs[0].inputs
            or inputs[-1].inputs
        )
        if is_ordinary or not _may_be_looked_at(node):
            make_leaf(node)


def _may_be_looked_at(node: Node) -> bool:
    """Tell whether a later call may look for a pattern here. Few nodes in a row ever are such."""
    operator, inputs = node.operator, node.inputs
    if not node.active:
        return False
    function = operator.ufunc if operator.family == "python" else operator.function
    is_root = function is np.power and type(inputs[1].output) is float and inputs[1].output == 0.5
    if is_root or operator in MAGNITUDES or operator is NORMALISED:
        for parent in inputs:
            if _distance.get(parent) is not None and parent.output is not None:
                make_leaf(parent)
        distance = 0
    elif (inputs[0].inputs or inputs[-1].inputs) and (
        operator.family in ("getitem", "view") or function in _SCALING
    ):
        known = [_distance.get(parent) if parent.inputs else -1 for parent in inputs]
        distance = 1 + max(_LOOKBACK if d is None else d for d in known)
        if distance >= _LOOKBACK:
            return False
    else:
        return False
    node.inputs = tuple(map(owned, inputs))
    _distance.set(node, distance)
    return True


forward_levels.advance = _advance
