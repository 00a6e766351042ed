"""How the runtime calls a kernel: `i32 (ptr blocks, ptr words)`, which returns 1 if a check fails.

A call's words are its pointers, then the open loop's extent, then the constants that vary.
"""

from lazyad.compiler.cpu.ir import TYPES, Function, Value, bits_of, is_float
from lazyad.compiler.cpu.machine import WIDE_VECTORS
from lazyad.compiler.ir.buffers import BLOCK_BITS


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
