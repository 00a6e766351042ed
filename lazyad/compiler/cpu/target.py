"""The CPU, as the stages before the backend see it."""

from lazyad.compiler.cpu.cores import thread_count
from lazyad.compiler.target import NO_LIMIT, Target


def cpu_target() -> Target:
    return Target(
        threads=thread_count(),
        has_vectors=True,
        calls_scipy=True,
        generates_fourier=True,
        mixes_reductions=True,
        swaps_pointers=True,
        longest_serial_run=NO_LIMIT,
        narrowest_scatter_add=1,
        largest_factorisation=NO_LIMIT,
        largest_unrolled_stack=8,
    )
