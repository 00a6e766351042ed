"""BLAS's gemm as a CUDA function, since CuPy lets no call to cuBLAS into a CUDA graph.

A tile of the result is one group of threads, and each thread has a few columns of one row. A block
holds several groups if the matrices are small.
"""

from math import ceil

from lazyad.compiler.cuda.schedule import BLOCK

_SIDE, _EACH = 32, 4
_DEEPEST_BYTES, _SHARED_BYTES = 256, 24 * 1024

_GEMM = """
const int member = threadIdx.x / THREADS, own = threadIdx.x % THREADS;
const long long tile = (long long)blockIdx.x * GROUP + member, matrix = tile / (DOWN * ACROSS);
const int top = tile % DOWN * ROWS, left = tile / DOWN % ACROSS * COLUMNS;
const int row = own % ROWS, column = own / ROWS * EACH;
const bool is_real = matrix < COUNT;
T total[EACH] = {};
for (int start = 0; start < K; start += DEPTH) {
  if (start) __syncthreads();
  LOAD_BOTH
  __syncthreads();
#pragma unroll
  for (int k = 0; k < DEPTH; k++)
#pragma unroll
    for (int j = 0; j < EACH; j++) total[j] = fma(FROM_A, FROM_B, total[j]);
}
T* const c = POINTER(T, w2) + (matrix * N + left + column) * M + top + row;
#pragma unroll
for (int j = 0; j < EACH; j++)
  if (is_real && top + row < M && left + column + j < N) c[(long long)j * M] = total[j];
"""
_Axis = tuple[str, str, str]  # its length in the matrix, its length in a tile, and the tile's start


def _loaded(name: str, word: str, axes: tuple[_Axis, ...], padding: str) -> str:
    """Copy a tile to shared memory as it lies, with zeros beyond the matrix."""
    (rows, height, top), (columns, width, left) = axes
    return f"""
  __shared__ __align__(16) T {name}[GROUP][{height}][{width} {padding}];
#pragma unroll
  for (int first = 0; first < {height} * {width}; first += THREADS) {{
    const int i = (first + own) / {width}, j = (first + own) % {width};
    const bool is_inside = is_real && {top} + i < {rows} && {left} + j < {columns};
    const long long position = (matrix * {rows} + {top} + i) * {columns} + {left} + j;
    if (i < {height}) {name}[member][i][j] = is_inside ? POINTER(T, {word})[position] : T(0);
  }}"""


def gemm(flags: list[bytes], sizes: list[int], count: int, itemsize: int) -> tuple[str, int, int]:
    """Return the function's body, its number of blocks, and their number of threads."""
    m, n, k = sizes
    rows, columns = min(m, _SIDE), min(ceil(n / _EACH) * _EACH, _SIDE)
    depth, threads = min(k, _DEEPEST_BYTES // itemsize), rows * columns // _EACH
    room = ((rows + 1) * (depth + 1) + columns * depth) * itemsize
    group = max(1, min(BLOCK // threads, _SHARED_BYTES // room))
    down, across = ceil(m / rows), ceil(n / columns)
    inner, a_way, b_way = ("K", "DEPTH", "start"), *(-1 if x == b"T" else 1 for x in flags)
    # Threads read different rows of `a` at once, so an odd length spreads those over the banks.
    loads = _loaded("a", "w0", (inner, ("M", "ROWS", "top"))[::a_way], padding="| 1")
    loads += _loaded("b", "w1", (("N", "COLUMNS", "left"), inner)[::b_way], padding="")
    body = _GEMM.replace("LOAD_BOTH", loads)
    body = body.replace("FROM_A", "a[member][{}][{}]".format(*("k", "row")[::a_way]))
    body = body.replace("FROM_B", "b[member][{}][{}]".format(*("column + j", "k")[::b_way]))
    names = (
        f"const int M = {m}, N = {n}, K = {k}, ROWS = {rows}, COLUMNS = {columns}, DEPTH = {depth},"
        f" DOWN = {down}, ACROSS = {across}, EACH = {_EACH}, THREADS = {threads}, GROUP = {group};"
    )
    return names + body, ceil(count * down * across / group), group * threads
