"""The arrays of a plan, and accesses to them."""

from math import prod
from typing import Any, NamedTuple

from lazyad.compiler.ir.affine import Index
from lazyad.graph.arrays import Shape

#: A plan's memory is a list of blocks: these three, its arguments, its results, and then one for
#: each buffer that trades addresses with others.
ARENA, SCRATCH, CONSTANTS, FIRST_ARGUMENT = range(4)

#: A pointer's word holds a block's number in these low bits, and above them an offset in bytes.
BLOCK_BITS = 20

_CACHE_LINE = 64
ALIASING_BYTES = 1024


class Buffer:
    __slots__ = (
        "block",
        "data",
        "dtype",
        "homes",
        "is_loaded",
        "offset",
        "order",
        "shape",
        "steps",
        "tile_axis",
    )

    def __init__(self, shape: Shape, dtype: Any, order: tuple[int, ...] | None = None) -> None:
        self.shape, self.dtype = shape, dtype
        #: The axes from outermost to innermost; None for C order with no gaps.
        self.order = order
        self.block = ARENA
        #: In bytes, from the start of the block.
        self.offset = 0
        self.data: Any = None
        #: Something reads it from memory, so stores to it have to be made.
        self.is_loaded = False
        #: In scratch space: the axis of which it holds one tile.
        self.tile_axis = 0
        self.steps: tuple[int, ...] | None = None
        #: If it trades addresses: by block, where in the arena it and its partners start out.
        self.homes: dict[int, Buffer] | None = None

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides in elements. Once asked for, the layout is final."""
        if self.steps is None:
            strides, step = [0] * len(self.shape), 1
            for axis in reversed(self.order or range(len(self.shape))):
                # Rows a large power of two apart would compete for the same few cache sets.
                if self.order and step * self.dtype.itemsize % ALIASING_BYTES == 0:
                    step += _CACHE_LINE // self.dtype.itemsize
                strides[axis], step = step, step * self.shape[axis]
            self.steps = tuple(strides)
        return self.steps

    @property
    def nbytes(self) -> int:
        if self.order is None:
            return int(prod(self.shape) * self.dtype.itemsize)
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return int((last + 1) * self.dtype.itemsize)

    def axes_outermost_first(self) -> tuple[int, ...]:
        axes = range(len(self.shape))
        if self.steps is not None:
            return tuple(sorted(axes, key=lambda axis: -abs(self.strides[axis])))
        return self.order or tuple(axes)


def pointer_word(buffer: Buffer, elements: int = 0) -> int:
    return int((buffer.offset + elements * buffer.dtype.itemsize) << BLOCK_BITS | buffer.block)


class Access(NamedTuple):
    buffer: Buffer
    index: Index  # type: ignore[assignment]
    #: On this many leading axes the index is all there is to know; on the rest a computed
    #: position or a reshape may lead anywhere.
    exact: int
    #: The axes that have a computed position, if that is the only reason.
    computed: tuple[int, ...] = ()
