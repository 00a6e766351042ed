"""Reading which outside symbols an object file needs, for 64-bit little-endian ELF and Mach-O."""

from collections.abc import Iterator
from struct import iter_unpack, unpack_from

_ELF_SYMTAB, _MACH_SYMTAB, _MACH_UNDEFINED = 2, 2, 1
# The loader makes the first itself, and the second is only a mark that nothing refers to.
_NOT_NEEDED = {"", "_GLOBAL_OFFSET_TABLE_", "_fltused"}


def _name(code: bytes, start: int) -> str:
    return code[start : code.index(0, start)].decode()


def _of_elf(code: bytes) -> Iterator[str]:
    start, count = unpack_from("<40xQ12xH", code)
    sections = list(iter_unpack("<4xI16xQQI20x", code[start : start + 64 * count]))
    for kind, offset, size, link in sections:
        if kind == _ELF_SYMTAB:
            symbols = iter_unpack("<I2xH16x", code[offset : offset + size])
            yield from (_name(code, sections[link][1] + at) for at, home in symbols if not home)


def _of_mach(code: bytes) -> Iterator[str]:
    position = 32
    for _ in range(*unpack_from("<16xI", code)):
        kind, size = unpack_from("<II", code, position)
        if kind == _MACH_SYMTAB:
            offset, count, names = unpack_from("<8xIII", code, position)
            for at, flags in iter_unpack("<IB11x", code[offset : offset + 16 * count]):
                if flags == _MACH_UNDEFINED:
                    yield _name(code, names + at).removeprefix("_")
        position += size


def outside_symbols(code: bytes) -> set[str]:
    """Return the C names of all that an object file uses and does not define."""
    return set((_of_elf if code.startswith(b"\x7fELF") else _of_mach)(code)) - _NOT_NEEDED
