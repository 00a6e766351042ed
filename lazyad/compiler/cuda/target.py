"""A CUDA GPU, as the stages before the backend see it. What it cannot do is left to CuPy."""

from lazyad.compiler.target import Target

CUDA = Target(
    threads=0,
    has_vectors=False,
    calls_scipy=False,
    generates_fourier=False,
    mixes_reductions=False,
    swaps_pointers=False,
    longest_serial_run=2048,
    narrowest_scatter_add=4,  # atomicAdd
    largest_factorisation=32,
    largest_unrolled_stack=4,
)
