"""What the stages before a backend have to know of the machine that a plan will run on."""

from typing import NamedTuple

NO_LIMIT = 1 << 62


class Target(NamedTuple):
    """Each backend describes its own, in its `target.py`."""

    #: How many threads share out tiles. With 0 nothing is tiled: the backend shares out points.
    threads: int
    #: Loops are run on vectors along one axis, so that layouts and caches decide the speed.
    has_vectors: bool
    #: Its code can call SciPy's C functions: the special functions, and all of LAPACK.
    calls_scipy: bool
    #: Fourier transforms are best generated, and not left to the array library.
    generates_fourier: bool
    #: One kernel may hold reductions over different loops.
    mixes_reductions: bool
    #: Two arrays can trade places by trading addresses, and not their contents.
    swaps_pointers: bool
    #: The most steps that a kernel should take one after another, as a scan does.
    longest_serial_run: int
    #: In bytes: the smallest number that can be added to at a computed position.
    narrowest_scatter_add: int
    #: The largest order of a matrix that a plan factorises itself.
    largest_factorisation: int
    #: The largest order that is eliminated entry by entry in a tall stack of matrices.
    largest_unrolled_stack: int
