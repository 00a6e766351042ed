"""Placeholders, and running a graph on what they are fed."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from operator import index as as_int
from typing import Any
from weakref import ref

import numpy as np

from lazyad.errors import EmptyNodeError, located
from lazyad.extending import stop_gradient
from lazyad.graph.arrays import as_numeric, type_name
from lazyad.graph.devices import OnDevice, device_of
from lazyad.graph.handles import ArrayNode, as_operand, wrap
from lazyad.graph.ledger import VARIABLES, Source, ledger, placeholder_sources
from lazyad.graph.nodes import Annotation, Node, Open, ancestors, empty_leaf
from lazyad.graph.open_shapes import TRIAL_SIZES
from lazyad.graph.random_leaves import draw_again
from lazyad.graph.record import apply
from lazyad.graph.rewriting import rewrite
from lazyad.graph.sweep import IDENTITY
from lazyad.graph.transfers import moved
from lazyad.graph.trees import flatten, tree_map, unflatten
from lazyad.graph.variables import LeafNode
from lazyad.ops.aliasing import node_of
from lazyad.transforms.jit import jit


def placeholder(shape: Any, dtype: Any = float, name: str | None = None) -> LeafNode:
    """Make a leaf that gets its value from `evaluate`. A size of None or -1 is open."""
    given = shape if np.iterable(shape) else (shape,)
    sizes = tuple(None if n is None or n == -1 else as_int(n) for n in given)
    if any(n is not None and n < 0 for n in sizes):
        raise ValueError(f"a placeholder's sizes are None, -1 or not negative, and not {shape}")
    dtype, source = as_numeric(np.empty(0, dtype), copy=False).dtype, Source(may_share=False)

    def with_size(size: int) -> Node:
        node = empty_leaf(tuple(size if n is None else n for n in sizes), dtype, source)
        node.active = VARIABLES if dtype.kind in "fc" else 0
        return node

    node, handle = with_size(0), object.__new__(LeafNode)
    if None in sizes:
        node.shape, node.dtype, node.open = (
            None,
            None,
            Open(None, tuple(map(with_size, TRIAL_SIZES))),
        )
    node.name, node.is_placeholder = name, True
    with ledger.lock:
        placeholder_sources.bits |= source.bit
    handle.hold(node)
    return handle


def _form(node: Node) -> tuple[Any, Any]:
    return (node.open.shape, node.open.trials[0].dtype) if node.open else (node.shape, node.dtype)


def _described(node: Node) -> str:
    form = type_name(*_form(node))
    return (
        f"the placeholder {form}" if node.name is None else f"the placeholder {node.name!r}, {form}"
    )


def _fits(shape: Sequence[int], pattern: Sequence[int | None]) -> bool:
    return len(shape) == len(pattern) and all(n in (None, m) for m, n in zip(shape, pattern))


def _checked_feed(node: Node, feeds: Mapping[Node, Any]) -> Any:
    if node not in feeds:
        remedy = "Give it one: evaluate(nodes, {placeholder: array})."
        raise EmptyNodeError(located(f"{_described(node)}, has no feed", remedy))
    (shape, dtype), array = _form(node), as_numeric(feeds[node], copy=False)
    mismatch = f"{_described(node)}, was fed {type_name(array.shape, array.dtype)}"
    if not _fits(array.shape, shape):
        raise ValueError(located(f"{mismatch}, of shape {array.shape}", "Reshape the feed."))
    if not np.can_cast(array.dtype, dtype, "same_kind"):
        raise TypeError(located(mismatch, "Convert the feed with astype."))
    if type(array) is OnDevice:
        return array.device.cast(array, dtype)
    return array.astype(dtype, copy=False)


def _expanded(node: Node, operands: Sequence[Any]) -> Any:
    if node.open is None:
        return apply(node.operator, operands, node.params)
    result = node.open.expand(*operands)
    if node.open.is_relied_on and not _fits(np.shape(result), node.open.shape):
        raise ValueError(f"its shape was read as {node.open.shape}, and is now {np.shape(result)}")
    # A view is settled here, so that each use of the result refers to one node.
    return wrap(result.node) if isinstance(result, ArrayNode) else result


def _run(roots: Sequence[Node], holes: Sequence[Node], feeds: Sequence[Any]) -> list[Any]:
    found: dict[Node, Any] = {}
    order = ancestors(roots, lambda node: node.sources)
    fed = (x.node.device if isinstance(x, ArrayNode) else device_of(x) for x in feeds)
    device = next(filter(None, chain(fed, (node.device for node in order))), None)
    for hole, feed in zip(holes, feeds, strict=True):
        found[hole] = apply(IDENTITY, (moved(feed, device),))
        if isinstance(found[hole], ArrayNode):
            found[hole].node.active |= hole.active

    def step(node: Node, operands: Sequence[Any]) -> Any:
        try:
            return _expanded(node, operands)
        except (ValueError, IndexError) as error:
            where = f", recorded at {node.location}" if node.location else ""
            shapes = (f"{_described(h)}, fed {x.shape}" for h, x in zip(holes, feeds))
            error.add_note(f"in {node.operator.name}{where}\nwith {'; '.join(shapes)}")
            raise

    results = rewrite(roots, found, step, as_operand)
    return list(tree_map(lambda result: stop_gradient(wrap(node_of(result))), results))


class _Evaluator:
    """Runs some nodes. The newest of them holds this, so it refers to them only weakly."""

    def __init__(self, roots: Sequence[Node]) -> None:
        order, weak = ancestors(roots), list(map(ref, roots))
        self.holes = [ref(node) for node in order if node.is_placeholder]
        holes = self.holes
        # As an argument, a generator counts among what the function can reach.
        settings = (value for node in order if node.open for value in node.params.values())
        self.generators = tuple(x for x in settings if isinstance(x, np.random.Generator))

        def evaluate(feeds: Sequence[Any], generators: Any) -> list[Any]:
            return _run(_alive(weak), _alive(holes), feeds)

        self.compiled = jit(evaluate)


#: What calls of `evaluate` have compiled, by the serial numbers of their nodes.
evaluators = Annotation[dict[tuple[int, ...], _Evaluator]]("evaluators")


def _alive(references: Sequence[Callable[[], Any]]) -> list[Node]:
    return [reference() for reference in references]


def evaluate(nodes: Any, feeds: Mapping[Any, Any] | None = None) -> Any:
    """Return the values of a node, or of containers of nodes, with `{placeholder: array}` fed in.

    It is compiled once for each set of shapes. Variables count with their current values.
    """
    leaves, outline = flatten(nodes)
    roots, given = [x.node for x in leaves if isinstance(x, ArrayNode)], {}
    for key, array in (feeds or {}).items():
        if not (isinstance(key, ArrayNode) and key.node.is_placeholder):
            raise TypeError(located("only a placeholder can be fed", "Assign to a leaf's .value."))
        given[key.node] = array
    if not roots:
        return nodes
    newest, serials = max(roots, key=lambda root: root.serial), tuple(root.serial for root in roots)
    evaluators.set(newest, known := evaluators.get(newest) or {})
    if serials not in known:
        known[serials] = _Evaluator(roots)
    evaluator = known[serials]
    arrays = [_checked_feed(hole, given) for hole in _alive(evaluator.holes)]
    draw_again(roots)
    values = iter(evaluator.compiled(arrays, evaluator.generators))
    return unflatten(outline, [next(values) if isinstance(x, ArrayNode) else x for x in leaves])
