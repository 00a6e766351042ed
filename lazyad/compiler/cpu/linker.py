"""Compiling a plan's kernels, and laying its calls out as a table for the runtime."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from lazyad.compiler.cpu.convention import definition, pointer_at, word, word_address
from lazyad.compiler.cpu.ir import Function, literal
from lazyad.compiler.cpu.machine import Code, scipy_function
from lazyad.compiler.cpu.printer import print_kernel
from lazyad.compiler.cpu.runtime import MOST_THREADS, runtime
from lazyad.compiler.ir.buffers import pointer_word
from lazyad.compiler.ir.kernels import Kernel
from lazyad.compiler.passes.assignments import ForeignCall, Repetition
from lazyad.compiler.passes.fusion import Nest
from lazyad.compiler.passes.outlining import Call, Catalogue, Repeated, flattened, runs_in
from lazyad.compiler.passes.tiling import Group, Step

# Giving up the GIL costs little, but getting it back from a busy thread can take milliseconds.
_WORTH_RELEASING = 20_000


class Segment(NamedTuple):
    """A run of native steps."""

    run: Callable[..., int]
    kernel_count: int
    #: How many of the arrays that it takes are arguments; the rest are results.
    arguments: int


class _Compiled:
    """A function's address, and the code that it lies in."""

    def __init__(self, code: Code, name: str) -> None:
        self.code, self.address = code, code.address(name)


# A function that is traced again needs mostly the kernels that it had. An int is a routine's arity.
_compiled: WeakValueDictionary[Kernel | int, _Compiled] = WeakValueDictionary()


def _print_routine_call(arity: int, name: str, declarations: set[str]) -> str:
    """Its words are [routine, repeats], then for each parameter [pointer, step, constant].

    The step is in bytes. Where it is negative, the routine gets the constant's address instead.
    """
    f = Function(declarations)
    routine = f.convert("inttoptr", word(f, 0), "ptr")
    with f.loop(literal(0, "i64"), word(f, 1), 1) as turn:
        args = []
        for position in range(2, 2 + 3 * arity, 3):
            array = f.offset(
                pointer_at(f, position), "i8", f.binary("mul", turn, word(f, position + 1))
            )
            constant = word_address(f, position + 2)
            args.append(f.select(f.binary("icmp slt", word(f, position + 1), 0), constant, array))
        f.lines.append(f"call void {routine.name}({', '.join(map(str, args))})")
    f.lines.append("ret i32 0")
    return definition(f, name)


def _compile(wanted: Sequence[Kernel | int]) -> dict[Kernel | int, _Compiled]:
    found = {what: _compiled.get(what) for what in wanted}
    missing = [what for what, compiled in found.items() if compiled is None]
    declarations: set[str] = set()
    texts = [
        _print_routine_call(what, f"k{k}", declarations)
        if isinstance(what, int)
        else print_kernel(what, f"k{k}", declarations)
        for k, what in enumerate(missing)
    ]
    if missing:
        code = Code("\n".join([*declarations, *texts]))
        for k, what in enumerate(missing):
            found[what] = _compiled[what] = _Compiled(code, f"k{k}")
    return found  # type: ignore[return-value]


def _routine_words(step: ForeignCall) -> list[int]:
    name, count, parameters = step.what
    address = scipy_function(f"linalg.cython_{'blas' if 'gemm' in name else 'lapack'}", name)
    words, arrays = [address, count], iter(step.operands)
    for parameter in parameters:
        if isinstance(parameter, bytes):
            words += [0, -1, int(np.frombuffer(parameter.ljust(8, b"\0"), np.int64)[0])]
        else:
            buffer = next(arrays)
            words += [pointer_word(buffer), buffer.nbytes // count, 0]
    return words


class _Table:
    def __init__(self, catalogue: Catalogue, calls: Sequence[Call], arities: Sequence[int]) -> None:
        self.described, self.kernels = (
            catalogue.kernels,
            catalogue.finished(calls, opens_loops=True),
        )
        self.compiled = _compile([*self.kernels, *arities])
        self.addresses = [self.compiled[kernel].address for kernel in self.kernels]
        self.varying = [
            [k for k, bits in enumerate(kernel.constants) if bits is None]
            for kernel in self.kernels
        ]
        self.words: list[int] = []
        #: The words that hold a position in the table, to be turned into an address.
        self.links: list[int] = []

    def record(self, function: int, words: Sequence[int]) -> None:
        self.words += [function, len(words), *words]

    def call(self, call: Call) -> None:
        words = [pointer_word(*address) for address in call.addresses]
        if self.kernels[call.kernel].open_loop is not None:
            words.append(
                call.extent
                if self.described[call.kernel].open_loop is not None
                else self.described[call.kernel].extents[0]
            )
        self.record(
            self.addresses[call.kernel],
            words + [call.constants[k] for k in self.varying[call.kernel]],
        )

    def run_of(self, items: Sequence[Any], threads: int, scratch: int) -> int:
        """Write records that end in a null, and return the position of the first."""
        inner = {
            k: [self.run_of(run, threads, scratch) for run in runs_in(item)]
            for k, item in enumerate(items)
        }
        start = len(self.words)
        for k, item in enumerate(items):
            if isinstance(item, Call):
                self.call(item)
            elif isinstance(item, ForeignCall):
                self.record(self.compiled[len(item.what.parameters)].address, _routine_words(item))
            elif isinstance(item, Repeated):
                steps, streams = item.repetition
                words = [steps, *inner[k], len(streams)]
                for row, array, (first, step) in streams:
                    words += [pointer_word(array, first * prod(row.shape)), step * row.nbytes]
                self.links.append(len(self.words) + 3)
                self.record(runtime().repeat, words)
            else:
                sharing = min(threads, len(item), MOST_THREADS)
                self.record(runtime().tiles, [len(item), sharing, scratch, *inner[k]])
                self.links += range(len(self.words) - len(item), len(self.words))
        self.words.append(0)
        return start


def _cycles(step: Step) -> float:
    if isinstance(step, Nest):
        return step.cycles + 10 * len(step.assignments)
    if isinstance(step, Group):
        return _WORTH_RELEASING
    if isinstance(step.what, Repetition):
        return 20 * step.what.steps
    return sum(prod(b.shape) for b in step.operands) * 10


def link(
    segments: Sequence[Sequence[Step]],
    examples: Sequence[Any],
    constants: Any,
    arena: int,
    scratch: int,
    threads: int,
) -> list[Segment]:
    """Return the native function of each run of steps. The first checks the arguments."""
    catalogue = Catalogue()
    items = [catalogue.items(iter(steps)) for steps in segments]
    flat = list(flattened(items))
    calls = [item for item in flat if isinstance(item, Call)]
    table = _Table(
        catalogue, calls, [len(i.what.parameters) for i in flat if isinstance(i, ForeignCall)]
    )
    starts = [table.run_of(run, threads, scratch) for run in items]
    words = np.array(table.words, np.int64)
    words[table.links] = words.ctypes.data + 8 * words[table.links]
    specs = [
        part
        for array in examples
        for part in (
            id(array.dtype.type),
            array.ndim,
            *np.ravel([array.shape, array.strides], "F").astype(int).tolist(),
        )
    ]
    found: list[Segment] = []
    for steps, start in zip(segments, starts, strict=True):
        releases = sum(map(_cycles, steps)) >= _WORTH_RELEASING
        header = [
            words.ctypes.data + 8 * start,
            constants.ctypes.data,
            arena,
            releases,
            0 if found else len(examples),
            id(np.ndarray),
        ]
        run = runtime().builtin(
            header + ([] if found else specs), (words, constants, table.compiled)
        )
        found.append(Segment(run, len(set(table.addresses)), len(examples)))
    return found
