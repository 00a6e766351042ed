"""The host's processor, and LLVM as a function from IR text to addresses."""

import ctypes
import importlib
import threading
import weakref
from functools import cache
from string import digits
from typing import Any, NamedTuple

import llvmlite.binding as llvm

_lock = threading.Lock()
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


@cache
def scipy_function(module: str, name: str, signature: str = "") -> int:
    """Return the address of a function of SciPy's Cython API, in its variant for a signature."""
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )
    open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    (capsule,) = (
        capsule
        for key, capsule in importlib.import_module(f"scipy.{module}").__pyx_capi__.items()
        if key.removeprefix("__pyx_fuse_").lstrip(digits) == name
        and name_of(capsule).decode().startswith(signature)
    )
    return int(open_capsule(capsule, name_of(capsule)))


def _dispose(engine: Any, context: Any) -> None:
    engine.close()
    context.close()


class Code:
    """Machine code, which lives as long as this object."""

    def __init__(self, text: str, *, has_control_flow: bool = False) -> None:
        with _lock:
            host()
            target = llvm.Target.from_triple(llvm.get_process_triple())
            machine = target.create_target_machine(host().name, host().features, opt=2, jit=True)
            context = llvm.create_context()
            module = llvm.parse_assembly(text, context)
            module.triple, module.data_layout = target.triple, str(machine.target_data)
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
            self._engine = llvm.create_mcjit_compiler(module, machine)
            self._engine.finalize_object()
        # The collector could free the context first, and the engine would then crash.
        weakref.finalize(self, _dispose, self._engine, context).atexit = False

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))
