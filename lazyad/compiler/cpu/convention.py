"""How the runtime calls a kernel: `i32 (ptr blocks, ptr words)`, which returns a status.

A call's words are its pointers, then the open loop's extent, then the constants that vary.
"""

from lazyad.compiler.cpu.ir import TYPES, Function, Value, bits_of, is_float
from lazyad.compiler.cpu.machine import WIDE_VECTORS
from lazyad.compiler.ir.buffers import BLOCK_BITS

#: What a record returns: done; a check failed; other arguments; a Python exception has been set.
DONE, FAILED, MISMATCH, RAISED = range(4)


def field(name: str, kind: str, base: str, offset: int) -> str:
    """Return hand-written IR that loads `%name` from so many bytes past `%base`."""
    address = f"%{name}.at = getelementptr i8, ptr %{base}, i64 {offset}"
    return f"{address}\n  %{name} = load {kind}, ptr %{name}.at"


def word_address(f: Function, position: int) -> Value:
    return f.offset(Value("%words", "ptr"), "i64", position)


def word(f: Function, position: int) -> Value:
    return f.pure(f"load i64, {word_address(f, position)}", "i64")


def from_word(f: Function, value: Value, dtype: str) -> Value:
    """Return the number whose bits a word holds."""
    element, integer = TYPES[dtype], f"i{bits_of(TYPES[dtype])}"
    value = value if integer == "i64" else f.convert("trunc", value, integer)
    return f.convert("bitcast", value, element) if is_float(element) else value


def pointer_at(f: Function, position: int) -> Value:
    packed = word(f, position)
    number = f.binary("and", packed, (1 << BLOCK_BITS) - 1)
    block = f.pure(f"load ptr, {f.offset(Value('%blocks', 'ptr'), 'ptr', number)}", "ptr")
    return f.offset(block, "i8", f.binary("ashr", packed, BLOCK_BITS))


def definition(f: Function, name: str) -> str:
    return f.text(f"i32 @{name}(ptr noalias %blocks, ptr noalias %words) {WIDE_VECTORS}")
