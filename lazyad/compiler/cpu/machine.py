"""The host's processor, and LLVM as a function from IR text to addresses."""

import ctypes
import sys
import weakref
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from lazyad.compiler.cpu.objects import outside_symbols
from lazyad.compiler.locking import compiling
from lazyad.errors import UnsupportedError, located

#: Without this attribute LLVM splits 512-bit vectors on processors that it thinks prefer 256.
WIDE_VECTORS = '"min-legal-vector-width"="512"'


class Host(NamedTuple):
    name: str
    features: str
    vector_bytes: int
    registers: int
    has_fma: bool


@cache
def host() -> Host:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    is_x86 = llvm.get_process_triple().startswith("x86")
    vector_bytes = 64 if features.get("avx512vl") else 32 if features.get("avx2") else 16
    registers = 16 if is_x86 and vector_bytes < 64 else 32
    has_fma = not is_x86 or bool(features.get("fma"))
    return Host(llvm.get_host_cpu_name(), features.flatten(), vector_bytes, registers, has_fma)


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def library_function(library: str, name: str) -> int | None:
    """Return the address of a function in a system library, if this platform has it."""
    try:
        return address_of(getattr(ctypes.CDLL(library), name))
    except (OSError, AttributeError):
        return None


def _link(name: str) -> None:
    """Make sure of an outside symbol, since LLVM would call address 0 for one that it lacks."""
    # Windows has several C runtimes, of which this is Python's. It has hypotf only as _hypotf.
    for spelling in (name, f"_{name}") if sys.platform == "win32" else ():
        if address := library_function("ucrtbase", spelling):
            llvm.add_symbol(name, address)
            return
    if not llvm.address_of_symbol(name):
        cause = f"compiled code needs the C function {name}, which this platform lacks"
        raise UnsupportedError(located(cause, "Run this without jit, and please report it."))


def object_code(text: str, machine: Any, context: Any, *, has_control_flow: bool) -> bytes:
    """Optimise a module, and return it as an object file."""
    with llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        # The printers have vectorised and unrolled already, and hoisted within kernels.
        options = llvm.create_pipeline_tuning_options(2)
        options.loop_vectorization = options.loop_unrolling = options.slp_vectorization = False
        options.loop_interleaving = False
        builder = llvm.create_pass_builder(machine, options)
        if has_control_flow:
            passes = builder.getModulePassManager()
        else:
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
        passes.run(module, builder)
        code: bytes = machine.emit_object(module)
    return code


_unused: list[tuple[Any, Any]] = []


def _dispose(engine: Any, context: Any) -> None:
    """Free code now, or with the next. The collector calls this, perhaps under any other lock."""
    _unused.append((engine, context))
    if compiling.acquire(blocking=False):
        try:
            while _unused:
                for part in _unused.pop():
                    part.close()
        finally:
            compiling.release()


class Code:
    """Machine code, which lives as long as this object."""

    def __init__(self, text: str, *, has_control_flow: bool = False) -> None:
        with compiling:
            name, features, *_ = host()
            target = llvm.Target.from_triple(llvm.get_process_triple())
            machine = target.create_target_machine(name, features, opt=2, jit=True)
            context = llvm.create_context()
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", context), machine)
            # The collector could free the context first, and the engine would then crash.
            weakref.finalize(self, _dispose, self._engine, context).atexit = False
            code = object_code(text, machine, context, has_control_flow=has_control_flow)
            for symbol in outside_symbols(code):
                _link(symbol)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))
