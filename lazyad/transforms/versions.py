"""One compiled trace of a jitted function, and the generated function that replays it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from lazyad.graph.handles import is_scalar
from lazyad.graph.leaves import exposure, notice_writes
from lazyad.graph.nodes import Node
from lazyad.graph.source_text import MISS, FunctionSource
from lazyad.graph.trees import Outline, container, unflatten
from lazyad.transforms.arguments import Arguments
from lazyad.transforms.contents import is_table, unchanged_test
from lazyad.transforms.watch import Watch, is_equivalent


class Results(NamedTuple):
    """What a traced call gave. The plan computes the nodes among `leaves`, then `written`."""

    leaves: Sequence[Any]
    outline: Outline
    #: The positions, among the arguments' leaves, of the arrays that it wrote to.
    written: Sequence[int]
    #: By position among `leaves`: which of those arrays it returned.
    returned: dict[int, int]


class Version:
    """`replay(args, kwargs)` gives the call's result, or MISS if this trace does not fit it."""

    def __init__(
        self,
        arguments: Arguments,
        watch: Watch,
        outer: list[Node],
        draws: Sequence[Any],
        plan: Any,
        results: Results,
    ) -> None:
        self.plan, self.written = plan, results.written
        self.watch, self.kinds = watch, arguments.kinds()
        # A whole call is one flat function, since a small plan takes under a microsecond.
        source = FunctionSource()
        source.values |= {"MISS": MISS, "empty": np.empty, "asarray": np.asarray}
        variables = _write_checks(source, arguments)
        watch.write_tests(source, "return MISS")
        operands = [
            f"asarray({variables[k]})" if np.isscalar(arguments.leaves[k]) else variables[k]
            for k in arguments.traced
        ]
        arrays = [operand for operand in operands if operand.isidentifier()]
        operands += [f"*{source.name(_current_values)}({source.name(outer)})"] if outer else []
        operands += [f"asarray({source.name(draw)}())" for draw in draws]
        outputs = _write_run(source, plan, operands)
        if results.written:
            targets = [variables[k] for k in results.written]
            _miss_if(source, f"{source.name(_cannot_write)}({_list(targets)}, {_list(arrays)})")
            source.lines += [f"{a}[...] = {r}" for a, r in zip(targets, outputs[-len(targets) :])]
        returned = _returned(source, results, iter(outputs), variables)
        source.lines.append(f"return {_packed(source, results.outline, returned)}")
        self.replay = source.build("args, kwargs")

    def __call__(self, arguments: Arguments) -> Any:
        """Replay on arguments that may have had to be copied."""
        result = self.replay(*unflatten(arguments.outline, arguments.leaves))
        for k in self.written if result is not MISS else ():
            given, used = arguments.given[k], arguments.leaves[k]
            if given is not used and not np.may_share_memory(given, used):
                arguments.given[k][...] = arguments.leaves[k]
        return result


def _list(items: Sequence[str]) -> str:
    return f"[{', '.join(items)}]"


def _miss_if(source: FunctionSource, test: str) -> None:
    source.lines.append(f"if {test}: return MISS")


def _write_checks(source: FunctionSource, arguments: Arguments) -> list[str]:
    """Check all but the arrays, which the plan checks itself. Return each leaf's variable."""
    assert arguments.outline is not None
    args, kwargs = arguments.outline[2]
    variables = [*_unpacked(source, args, "args"), *_unpacked(source, kwargs, "kwargs")]
    for variable, item, is_traced in zip(variables, arguments.leaves, arguments.is_traced):
        if is_traced:
            if type(item) is not ndarray:
                _miss_if(source, f"type({variable}) is not {source.name(type(item))}")
        elif is_table(item):
            _miss_if(source, f"not {source.name(unchanged_test(item))}({variable})")
        else:
            expected, equivalent = source.name(item), source.name(is_equivalent)
            _miss_if(
                source, f"not ({variable} is {expected} or {equivalent}({variable}, {expected}))"
            )
    return variables


def _unpacked(source: FunctionSource, outline: Outline, variable: str) -> list[str]:
    """Add lines that check a container's form, and return the variables of its leaves."""
    if outline is None:
        return [variable]
    kind, keys, children = outline
    if variable not in ("args", "kwargs"):
        _miss_if(source, f"type({variable}) is not {source.name(kind)}")
    values = variable
    if issubclass(kind, dict):
        _miss_if(source, f"tuple({variable}) != {source.name(keys)}" if keys else variable)
        values = f"{variable}.values()"
    elif keys is not None:
        source.lines.append(f"{variable} = {source.name(_fields)}({variable}, {source.name(keys)})")
        _miss_if(source, f"{variable} is None")
    elif kind is not type(None):
        _miss_if(source, f"len({variable}) != {len(children)}")
    items = [f"{variable}_{k}" for k in range(len(children))]
    source.lines += [f"{_list(items)} = {values}"] if items else []
    return [leaf for child, item in zip(children, items) for leaf in _unpacked(source, child, item)]


def _fields(instance: Any, names: tuple[str, ...]) -> list[Any] | None:
    has_others = not set(getattr(instance, "__dict__", ())) <= set(names)
    if has_others or not all(hasattr(instance, name) for name in names):
        return None
    return [getattr(instance, name) for name in names]


def _write_run(source: FunctionSource, plan: Any, operands: Sequence[str]) -> list[str]:
    """Run the plan, and return the variables of its results."""
    outputs = [f"r{k}" for k in range(len(plan.results))]
    if plan.device:
        source.lines.append(f"results = {source.name(plan)}({', '.join(operands)})")
        _miss_if(source, "results is None")
        source.lines.append(f"{_list(outputs)} = results")
        return outputs
    for output, (shape, dtype) in zip(outputs, plan.results):
        source.lines.append(f"{output} = empty({shape}, {source.name(dtype)})")
    source.lines += [
        f"try: space = {source.name(plan.idle)}.pop()",
        f"except IndexError: space = {source.name(plan.new_workspace)}()",
        f"status = {source.name(plan.run)}({', '.join(['space', *operands, *outputs])})",
        f"{source.name(plan.idle)}.append(space)",
    ]
    _miss_if(source, "status")
    return outputs


def _returned(
    source: FunctionSource, results: Results, outputs: Iterator[str], variables: Sequence[str]
) -> Iterator[str]:
    for position, item in enumerate(results.leaves):
        if not isinstance(item, Node):
            yield source.name(item)
            continue
        output = next(outputs)
        if position in results.returned:
            yield variables[results.returned[position]]
        elif type(item.output) is float:
            yield f"float({output})"
        else:
            yield f"{output}[()]" if is_scalar(item) else output


def _packed(source: FunctionSource, outline: Outline, leaves: Iterator[str]) -> str:
    if outline is None:
        return next(leaves)
    kind, keys, children = outline
    items = "".join(f"{_packed(source, child, leaves)}, " for child in children)
    if kind in (tuple, list):
        return f"({items})" if kind is tuple else f"[{items}]"
    return f"{source.name(container)}({source.name(kind)}, {source.name(keys)}, ({items}))"


def _current_values(leaves: Sequence[Node]) -> list[Any]:
    for node in leaves:
        if node.sources & exposure.bits:
            notice_writes(node.sources)
    return [node.output for node in leaves]


def _cannot_write(targets: Sequence[Any], arrays: Sequence[Any]) -> bool:
    """Tell whether a target is read-only or overlaps another argument, as a trace will report."""
    return any(
        (type(target) is ndarray and not target.flags.writeable)
        or sum(type(a) is type(target) and np.shares_memory(target, a) for a in arrays) > 1
        for target in targets
    )
