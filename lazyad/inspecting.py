"""Looking inside: `explain` tells what is compiled, and `draw` shows a graph."""

import html
import importlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lazyad.extending import node_behind
from lazyad.frontend.capture.entries import uncaptured
from lazyad.graph.arrays import AbstractNode, type_name
from lazyad.graph.cache import state_of
from lazyad.graph.devices import on_host
from lazyad.graph.nodes import Node, ancestors
from lazyad.replay.hot import plan_of
from lazyad.transforms.jit import jit

_MOST_LINES = 25
_STYLES = {
    "": {"fillcolor": "white"},
    "stale": {"fillcolor": "moccasin", "style": "filled,rounded,dashed"},
    "empty": {"fillcolor": "gray90", "style": "filled,rounded,dotted"},
}


def _listed(title: str, counts: Counter[str]) -> Iterator[str]:
    yield f"  {title}: {counts.total() or 'none'}"
    for text, count in list(counts.items())[:_MOST_LINES]:
        yield f"    {text}" + (f"  ({count} times)" if count > 1 else "")
    if len(counts) > _MOST_LINES:
        yield f"    and {len(counts) - _MOST_LINES} more"


def _plan_lines(plan: Any) -> Iterator[str]:
    kernels, fallbacks, guards, workspace, constants = plan.summary
    yield from _listed(f"kernels on {plan.device.name if plan.device else 'the CPU'}", kernels)
    yield from _listed(f"calls that fall back to {'CuPy' if plan.device else 'NumPy'}", fallbacks)
    yield from _listed("guards", Counter(str(location) for location, _ in guards))
    yield f"  memory: {workspace:,} bytes of workspace, {constants:,} of constants"


def _loop_lines(reasons: Mapping[Any, str]) -> Iterator[str]:
    yield from ["  loops that were written out step by step:"] * bool(reasons)
    for location, reason in list(reasons.items())[:_MOST_LINES]:
        yield from (f"    {location}", f"      {reason}")


def _jit_lines(function: Any) -> Iterator[str]:
    state = function._lazyad_jit
    versions = list(state)
    yield f"{function!r} has {len(versions)} plan{'s' * (len(versions) != 1)}"
    if state.obstacle:
        yield f"It runs uncompiled, because {state.obstacle}."
    for version in versions:
        yield f"A plan for ({', '.join(kind for _, kind in version.kinds[:_MOST_LINES])})"
        yield from _plan_lines(version.plan)
        yield from _loop_lines(version.watch.uncaptured)
    yield f"Calls that NumPy has answered, and not a plan: {state.eager_calls}"
    yield "Traces:" if state.traces else "It has not been traced yet."
    yield from (f"  {number}. {reason}" for number, reason in state.traces)


def _node_lines(root: Node) -> Iterator[str]:
    order = ancestors([root])
    states = Counter(map(state_of, order))
    yield f"A graph of {len(order)} nodes: {states['stale']} stale, {states['empty']} empty"
    if any(not node.computed and not node.inputs for node in order):
        yield "It has a leaf with no value. explain can only tell more of a graph that can run."
        return
    is_hot, plan = plan_of(root)
    yield (
        "It is replayed by this plan"
        if is_hot
        else "It runs eagerly. Once hot, it would have this plan"
    )
    yield from _plan_lines(plan)
    first = min((node.serial for node in order if node.inputs), default=root.serial)
    during = (loop for loop in list(uncaptured) if first <= loop.moment <= root.serial)
    yield from _loop_lines({loop.location: loop.reason for loop in during})


def explain(subject: Any) -> None:
    """Print the kernels, fallbacks, guards and memory of a node or a jitted function.

    For a function, also print why it was traced each time.
    """
    if isinstance(subject, AbstractNode):
        print(*_node_lines(node_behind(subject)), sep="\n")
    elif getattr(getattr(subject, "recipe", None), "func", None) is jit:
        print(*_jit_lines(subject), sep="\n")
    else:
        raise TypeError(f"explain needs a node or a jitted function, and not {subject!r}")


def _label(node: Node) -> list[str]:
    if not node.sources and node.shape == () and node.computed:
        return [f"{on_host(node.output):.4g}"]
    kind = "placeholder" if node.is_placeholder else "Variable" if node.variable else "constant"
    if type(node.shape) is list:
        form = f"{len(node.shape)} outputs"
    elif node.open and node.open.trials:
        form = type_name(node.open.shape, node.open.trials[0].dtype)
    else:
        form = type_name(node.shape, node.dtype)
    name = "" if node.name is None else str(node.name)
    return [name, node.operator.name if node.operator else kind, form, state_of(node)]


def _as_text(lines: Sequence[str], graphviz: Any) -> Any:
    """Graphviz would take brackets, backslashes and ampersands for markup."""
    printable = ("".join(c if c.isprintable() else " " for c in line) for line in lines if line)
    return graphviz.nohtml(
        "\\n".join(graphviz.escape(html.escape(x, quote=False)) for x in printable)
    )


def draw(node: Any, max_nodes: int = 40) -> Any:
    """Return a graphviz.Digraph of a node's graph, in which stale nodes are marked.

    Beyond `max_nodes`, the calls in the middle are folded into one box.
    """
    try:
        graphviz = importlib.import_module("graphviz")
    except ImportError as error:
        raise ImportError(
            'draw needs graphviz: in lazyad\'s folder, pip install ".[draw]"'
        ) from error
    order = ancestors([node_behind(node)])
    shown = [n for n in order if n.sources] or order
    if len(shown) > max_nodes:
        shown = shown[: max_nodes // 2] + shown[len(shown) - max(max_nodes - max_nodes // 2, 1) :]
    names = {n: f"n{k}" for k, n in enumerate(shown)}
    folded = [n for n in order if n.sources and n not in names]
    picture = graphviz.Digraph(
        node_attr={"shape": "box", "style": "filled,rounded", "fontname": "Helvetica"}
    )
    if folded:
        stale = sum(state_of(n) == "stale" for n in folded)
        lines = [f"{len(folded):,} more nodes", f"{stale:,} stale" * bool(stale)]
        picture.node(
            "folded", _as_text(lines, graphviz), shape="box3d", **_STYLES["stale" * bool(stale)]
        )
    edges: dict[tuple[str, str], None] = {}
    for k, child in enumerate(order):
        target = names.get(child, "folded")
        if child in names:
            style = _STYLES[state_of(child)] | (
                {"fillcolor": "lightblue"} if child.variable else {}
            )
            picture.node(target, _as_text(_label(child), graphviz), **style)
        for position, parent in enumerate(
            child.inputs[:max_nodes] if child in names else child.inputs
        ):
            if parent.sources:
                edges[names.get(parent, "folded"), target] = None
            elif child in names:
                name = f"c{k}_{position}"
                picture.node(name, _as_text(_label(parent), graphviz), shape="plain", style="")
                edges[name, target] = None
    picture.edges(edge for edge in edges if edge != ("folded", "folded"))
    return picture
