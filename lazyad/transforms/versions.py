"""One compiled trace of a jitted function, and the generated function that replays it.

A whole call is one flat function, since a small plan takes under a microsecond. It checks all that
the trace assumed, then runs the plan, and only then writes to the caller's arrays, so that a call
which does not fit changes nothing.
"""

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from lazyad.frontend.watch import Watch, is_equivalent
from lazyad.graph.errstate import current_settings, errors_are_raised
from lazyad.graph.leaves import exposure, notice_writes
from lazyad.graph.nodes import Node
from lazyad.graph.overlap import any_overlap
from lazyad.graph.source_text import MISS, FunctionSource
from lazyad.graph.trees import Outline, extra_attributes
from lazyad.graph.warning_filters import filters_may_raise, warnings_are_raised
from lazyad.replay.driver import readable, write_run
from lazyad.transforms.arguments import Arguments
from lazyad.transforms.results import Results

_MOST_COMPARED_IN_PAIRS = 6


class Assumptions(NamedTuple):
    """What a trace rests on, besides the guards in its plan."""

    arguments: Arguments
    #: By position: whether a leaf has the contents that the data there had.
    data_tests: Mapping[int, Callable[[Any], bool]]
    #: The positions of the arguments that the function writes to.
    written: Sequence[int]
    watch: Watch
    #: The arrays that the function reached from outside.
    outside: Sequence[Any]


class Version:
    """`replay(args, kwargs)` gives the call's result, or MISS if this trace does not fit it."""

    def __init__(
        self,
        assumed: Assumptions,
        outer: list[Node],
        draws: Sequence[Any],
        plan: Any,
        results: Results,
    ) -> None:
        arguments = assumed.arguments
        self.plan, self.watch, self.kinds = plan, assumed.watch, arguments.kinds()
        source = FunctionSource()
        source.values |= {"MISS": MISS, "asarray": np.asarray} | results.source.values
        _check_error_handling(source)
        variables = _check_arguments(source, assumed)
        _check_identities(source, assumed, variables)
        for k in assumed.data_tests if results.views_outside else ():
            _miss_if(source, f"{variables[k]} is not {source.name(arguments.given[k])}")
        assumed.watch.write_tests(source, "return MISS")
        if assumed.written:
            _check_writes(source, assumed, variables)
        operands = [_operand(source, arguments, k, variables[k]) for k in arguments.traced]
        operands += [f"*{source.name(_current_values)}({source.name(outer)})"] if outer else []
        operands += [f"asarray({source.name(draw)}())" for draw in draws]
        write_run(source, plan, operands, "return MISS")
        source.lines += [f"a{k} = {variables[k]}" for k in results.named]
        source.lines += results.source.lines
        self.replay = source.build("args, kwargs")


def _list(items: Sequence[str]) -> str:
    return f"[{', '.join(items)}]"


def _miss_if(source: FunctionSource, test: str) -> None:
    source.lines.append(f"if {test}: return MISS")


def _operand(source: FunctionSource, arguments: Arguments, k: int, variable: str) -> str:
    if arguments.leaves[k] is not arguments.given[k]:
        return f"{source.name(readable)}({variable})"
    return f"asarray({variable})" if np.isscalar(arguments.leaves[k]) else variable


def _check_error_handling(source: FunctionSource) -> None:
    name = source.name
    is_other = f"{name(current_settings)}() is not {name(current_settings())}"
    _miss_if(source, f"{is_other} and {name(errors_are_raised)}()")
    test = f"{name(warnings_are_raised)}() is not {warnings_are_raised()}"
    if not (filters_may_raise() or getattr(sys.flags, "context_aware_warnings", False)):
        test = f"{name(warnings)}.filters != {name(list(warnings.filters))} and {test}"
    _miss_if(source, test)


def _check_arguments(source: FunctionSource, assumed: Assumptions) -> list[str]:
    """Check all but the arrays, which the plan checks itself. Return each leaf's variable."""
    arguments, name = assumed.arguments, source.name
    assert arguments.outline is not None
    args, kwargs = arguments.outline[2]
    variables = [*_unpacked(source, args, "args"), *_unpacked(source, kwargs, "kwargs")]
    written = set(assumed.written)
    for k, (variable, item) in enumerate(zip(variables, arguments.given, strict=True)):
        if k in assumed.data_tests:
            _miss_if(source, f"not {name(assumed.data_tests[k])}({variable})")
        elif not arguments.is_traced[k]:
            is_same = f"{name(is_equivalent)}({variable}, {name(item)})"
            _miss_if(source, f"not ({variable} is {name(item)} or {is_same})")
        elif type(item) is not ndarray or item is not arguments.leaves[k] or written:
            _miss_if(source, f"type({variable}) is not {name(type(item))}")
            if isinstance(item, ndarray) and item is not arguments.leaves[k]:
                _miss_if(source, f"{variable}.dtype != {name(item.dtype)}")
    return variables


def _unpacked(source: FunctionSource, outline: Outline, variable: str) -> list[str]:
    """Add lines that check a container's form, and return the variables of its leaves."""
    if outline is None:
        return [variable]
    (kind, keys, children), name = outline, source.name
    if variable not in ("args", "kwargs"):
        _miss_if(source, f"type({variable}) is not {name(kind)}")
    values = variable
    if issubclass(kind, dict):
        if all(type(key) is str for key in keys):
            _miss_if(source, f"tuple({variable}) != {name(keys)}" if keys else variable)
        else:  # 1, 1.0 and True are equal
            _miss_if(source, f"not {name(_same_keys)}({variable}, {name(keys)})")
        values = f"{variable}.values()"
    elif keys is not None:
        source.lines.append(f"{variable} = {name(_fields)}({variable}, {name(keys)})")
        _miss_if(source, f"{variable} is None")
    elif kind is not type(None):
        _miss_if(source, f"len({variable}) != {len(children)}")
    items = [f"{variable}_{k}" for k in range(len(children))]
    source.lines += [f"{_list(items)} = {values}"] if items else []
    return [leaf for child, item in zip(children, items) for leaf in _unpacked(source, child, item)]


def _same_keys(found: Any, keys: tuple[Any, ...]) -> bool:
    def is_same(a: Any, b: Any) -> bool:
        if type(a) is not type(b) or isinstance(a, float | complex | np.generic):
            return is_equivalent(a, b)
        return _same_keys(a, b) if isinstance(a, tuple) else bool(a == b)

    return len(found) == len(keys) and all(a is b or is_same(a, b) for a, b in zip(found, keys))


def _fields(instance: Any, names: tuple[str, ...]) -> list[Any] | None:
    if extra_attributes(instance, names) or not all(hasattr(instance, name) for name in names):
        return None
    return [getattr(instance, name) for name in names]


def first_positions(objects: Sequence[Any]) -> list[int]:
    """Return, for each object, where it first occurs."""
    seen: dict[int, int] = {}
    return [seen.setdefault(key, k) for k, key in enumerate(map(id, objects))]


def _check_identities(source: FunctionSource, assumed: Assumptions, names: Sequence[str]) -> None:
    """Check which arrays are the same object, since `a is b` has been answered for good."""
    given, alike = assumed.arguments.given, defaultdict[Any, list[tuple[str, Any]]](list)
    for k in assumed.arguments.arrays:
        alike[given[k].shape, given[k].dtype].append((names[k], given[k]))
    own = {form: len(group) for form, group in alike.items()}
    for array in assumed.outside:
        if (form := (array.shape, array.dtype)) in own:
            alike[form].append((source.name(array), array))
    for form, group in alike.items():
        variables, arrays = zip(*group, strict=True)
        if len(group) > _MOST_COMPARED_IN_PAIRS:
            found = f"{source.name(first_positions)}({_list(variables)})"
            _miss_if(source, f"{found} != {source.name(first_positions(arrays))}")
            continue
        for j, k in combinations(range(len(group)), 2):
            if j < own[form]:
                test = "is not" if arrays[j] is arrays[k] else "is"
                _miss_if(source, f"{variables[j]} {test} {variables[k]}")


def _check_writes(source: FunctionSource, assumed: Assumptions, names: Sequence[str]) -> None:
    """A target that is read-only or overlaps another array is for a trace to report."""
    written = set(assumed.written)
    targets = [names[k] for k in assumed.written]
    others = [names[k] for k in assumed.arguments.arrays if k not in written]
    others += [names[k] for k in assumed.arguments.data_arrays()]
    others += map(source.name, assumed.outside)
    for k in assumed.written:
        if isinstance(assumed.arguments.given[k], ndarray):
            _miss_if(source, f"not {names[k]}.flags.writeable")
    if len(targets) + len(others) > 1:
        _miss_if(source, f"{source.name(any_overlap)}({_list(targets)}, {_list(others)})")


def _current_values(leaves: Sequence[Node]) -> list[Any]:
    for node in leaves:
        if node.sources & exposure.bits:
            notice_writes(node.sources)
    return [node.output for node in leaves]
