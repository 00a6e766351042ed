"""Prints the outside symbols of every kind of code, compiled as it would be for a Mac on arm64.

It changes what the compiler takes the host for, and so is run in a process of its own.
"""

import llvmlite.binding as llvm

from lazyad.compiler.cpu import machine

# Apple's processors have 32 vectors of 16 bytes, and macOS has no libmvec.
HERE = machine.host()
machine.host = lambda: HERE._replace(vector_bytes=16, registers=32, has_fma=True)
machine.library_function = lambda library, name: None
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
MAC = llvm.Target.from_triple("arm64-apple-macosx11.0").create_target_machine(
    "apple-m1", opt=2, jit=True
)
for_this_machine = machine.object_code


def for_both(text, here, context, **options):
    code = for_this_machine(text, MAC, context, **options)
    assert code[:8] == bytes.fromhex("cffaedfe0c000001"), "it is Mach-O for arm64"
    print(*machine.outside_symbols(code))
    return for_this_machine(text, here, context, **options)


machine.object_code = for_both

import kernel_kinds  # noqa: E402
import loop_programs  # noqa: E402
import numpy as np  # noqa: E402

import lazyad as la  # noqa: E402

for name in kernel_kinds.KINDS:
    kernel_kinds.check(name)
kernel_kinds.check_tiles()
for loss, inputs in loop_programs.PROGRAMS.values():
    la.jit(la.grad(loss))(*inputs(np.random.default_rng(0), 0.01))
