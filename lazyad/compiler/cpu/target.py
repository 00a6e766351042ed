"""The CPU, as the stages before the backend see it."""

import os

from lazyad.compiler.target import NO_LIMIT, Target


def thread_count() -> int:
    """Return how many threads a plan may use: LAZYAD_NUM_THREADS, or else one per core."""
    setting = os.environ.get("LAZYAD_NUM_THREADS")
    if setting is None:
        cores = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))(0)
        return len(cores)
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"LAZYAD_NUM_THREADS must be a positive integer, not {setting!r}")
    return int(setting)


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
