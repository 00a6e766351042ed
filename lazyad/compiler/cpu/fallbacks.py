"""The Python side of an op that has no lowering, which native code calls amid a plan."""

from collections.abc import Callable
from ctypes import c_size_t
from typing import Any

import numpy as np

from lazyad.compiler.cpu.convention import DONE, FAILED
from lazyad.compiler.ir.buffers import ARENA, CONSTANTS, FIRST_ARGUMENT, Buffer
from lazyad.compiler.ir.steps import ForeignCall
from lazyad.graph.arrays import Shape


def callback(step: ForeignCall, constants: Any) -> Callable[..., int]:
    """Return a function of the address of a plan's blocks, and of that plan's own arguments."""
    call, operands, results = step

    def run(blocks: int, workspace: Any, *arrays: Any) -> int:
        def address(block: int) -> int:
            return c_size_t.from_address(blocks + 8 * block).value

        def array_of(buffer: Buffer, shape: Shape, dtype: Any) -> Any:
            if buffer.homes:
                return np.ndarray(shape, dtype, workspace, address(buffer.block) - address(ARENA))
            if buffer.block < FIRST_ARGUMENT:
                memory = constants if buffer.block == CONSTANTS else workspace
                return np.ndarray(shape, dtype, memory, buffer.offset)
            given = arrays[buffer.block - FIRST_ARGUMENT]
            is_same = given.dtype == dtype and given.shape == shape
            return given if is_same else given.reshape(-1).view(dtype).reshape(shape)

        parts = call.run(operands, lambda b, x: x.as_seen(array_of(b, x.shape, x.dtype)))
        if parts is None:
            return FAILED
        try:
            for buffer, form, part in zip(results, call.results, parts, strict=True):
                array_of(buffer, *form)[...] = part
        except OverflowError:  # a Python int has outgrown int64
            return FAILED
        return DONE

    return run
