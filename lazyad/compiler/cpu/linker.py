"""Compiling a plan's kernels, and laying its calls out as a table for the runtime."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from lazyad.compiler.cpu.control import cycles_of, print_control
from lazyad.compiler.cpu.convention import definition, pointer_at, word, word_address
from lazyad.compiler.cpu.fallbacks import callback
from lazyad.compiler.cpu.ir import Function, literal
from lazyad.compiler.cpu.machine import Code
from lazyad.compiler.cpu.pool import MOST_THREADS
from lazyad.compiler.cpu.printer import print_kernel
from lazyad.compiler.cpu.runtime import runtime
from lazyad.compiler.cpu.templates import Template, specialised
from lazyad.compiler.ir.buffers import ARENA, pointer_word
from lazyad.compiler.ir.kernels import Kernel
from lazyad.compiler.ir.steps import Control, ForeignCall, Swap, flattened
from lazyad.compiler.listing import show
from lazyad.compiler.lowering.calls import PythonCall
from lazyad.compiler.passes.outlining import Call, Catalogue
from lazyad.compiler.pipeline import Scheduled
from lazyad.graph.internals import fortran_routine

# Giving up the GIL costs little, but getting it back from a busy thread can take milliseconds.
_WORTH_RELEASING = 20_000


class Linked(NamedTuple):
    run: Callable[..., int]
    kernel_count: int


class _Link(int):
    """A word that holds a position in the table, to be turned into an address."""


class _Record(NamedTuple):
    function: int
    words: list[int]


class _Compiled:
    """A function's address, and the code that it lies in."""

    def __init__(self, code: Code, name: str) -> None:
        self.code, self.address = code, code.address(name)


# A function that is traced again needs mostly the kernels that it had. An int is a routine's arity,
# and a str the text of a region's function.
_compiled: WeakValueDictionary[Kernel | int | str, _Compiled] = WeakValueDictionary()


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
        show("code", texts)
        code = Code("\n".join([*declarations, *texts]))
        for k, what in enumerate(missing):
            found[what] = _compiled[what] = _Compiled(code, f"k{k}")
    return found  # type: ignore[return-value]


def _routine_words(step: ForeignCall) -> list[int]:
    name, count, parameters = step.what
    address = fortran_routine(name)
    assert address, "lowering has looked for it"
    words, arrays = [address, count], iter(step.operands)
    for parameter in parameters:
        if isinstance(parameter, bytes):
            words += [0, -1, int(np.frombuffer(parameter.ljust(8, b"\0"), np.int64)[0])]
        else:
            buffer = next(arrays)
            words += [pointer_word(buffer), buffer.nbytes // count, 0]
    return words


def _outermost(items: Sequence[Any]) -> list[Control]:
    """Return the regions that have a function of their own."""
    shared = [i for i in flattened(items) if isinstance(i, Control) and i.is_shared]
    return [i for i in items if isinstance(i, Control) and not i.is_shared] + shared


class _Table:
    def __init__(
        self, catalogue: Catalogue, items: Sequence[Any], plan: Scheduled, threads: int
    ) -> None:
        self.plan, self.threads = plan, threads
        runtime()  # a region's code refers to it
        calls = [item for item in flattened(items) if isinstance(item, Call)]
        foreign = [item.what for item in flattened(items) if isinstance(item, ForeignCall)]
        arities = [len(what.parameters) for what in foreign if not isinstance(what, PythonCall)]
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
        #: What else the words hold the addresses of.
        self.referenced: list[Any] = []
        self.regions = {id(i): print_control(i, "region") for i in _outermost(items)}
        uses: dict[str, list[Template]] = defaultdict(list)
        for template, _ in self.regions.values():
            uses[template.text].append(template)
        self.functions = {text: self._function(same) for text, same in uses.items()}

    def _function(self, uses: Sequence[Template]) -> tuple[int, list[int]]:
        """Return the address of a template's function, and the parameters that are its words."""
        text, varying = specialised(uses)
        show("code", [text])
        compiled = _compiled.get(text) or _Compiled(Code(text, has_control_flow=True), "region")
        _compiled[text] = compiled
        self.referenced.append(compiled)
        return compiled.address, varying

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

    def foreign(self, step: ForeignCall) -> None:
        if isinstance(step.what, PythonCall):
            self.referenced.append(callback(step, self.plan.constants))
            self.record(runtime().python, [id(self.referenced[-1])])
        else:
            self.record(self.compiled[len(step.what.parameters)].address, _routine_words(step))

    def _nested(self, control: Control | list[list[Any]]) -> _Record:
        """Write the runs inside a region or a list of tiles, and return its own record."""
        if not isinstance(control, Control):
            sharing = min(self.threads, len(control), MOST_THREADS)
            words = [len(control), sharing, self.plan.scratch]
            return _Record(runtime().tiles, [*words, *map(self.run_of, control)])
        (text, values), runs = self.regions[id(control)]
        (address, varying), starts = self.functions[text], list(map(self.run_of, runs))

        def record(*step: int) -> _Record:
            rest, words = iter([*step, *starts]), [values[k] for k in varying]
            return _Record(address, [next(rest) if word is None else word for word in words])

        if control.is_shared:
            return self._nested([[record(step)] for step in range(control.bound)])
        return record()

    def run_of(self, items: Sequence[Any], first: Sequence[int] = ()) -> int:
        """Write records that end in a null, and return the position of the first."""
        items = [self._nested(item) if type(item) in (Control, list) else item for item in items]
        start = _Link(len(self.words))
        self.words += first
        for item in items:
            if isinstance(item, _Record):
                self.record(*item)
            elif isinstance(item, Call):
                self.call(item)
            else:
                self.foreign(item)
        self.words.append(0)
        return start


def link(plan: Scheduled, examples: Sequence[Any], threads: int) -> Linked:
    """Return the native function that checks its arguments against `examples` and runs a plan."""
    catalogue = Catalogue()
    items = catalogue.items(plan.steps, inlines=True)
    table = _Table(catalogue, items, plan, threads)
    swaps = [item for item in flattened(items) if isinstance(item, Swap)]
    homes = {k: home for swap in swaps for k, home in (swap.a.homes or {}).items()}
    settling = [
        w
        for k, home in homes.items()
        if home.block == ARENA
        for w in (runtime().settle, 2, k, home.offset)
    ]
    start = table.run_of(items, settling)
    words = np.array(table.words, np.int64)
    links = [k for k, word in enumerate(table.words) if type(word) is _Link]
    words[links] = words.ctypes.data + 8 * words[links]
    header = [
        words.ctypes.data + 8 * start,
        plan.constants.ctypes.data,
        plan.arena,
        cycles_of(items) >= _WORTH_RELEASING,
        len(examples),
        id(np.ndarray),
        len(homes),
    ]
    for array in examples:
        header += id(array.dtype.type), array.ndim
        header += np.ravel([array.shape, array.strides], "F").astype(int).tolist()
    run = runtime().builtin(header, (words, plan.constants, table.compiled, table.referenced))
    return Linked(run, len(set(table.addresses)))
