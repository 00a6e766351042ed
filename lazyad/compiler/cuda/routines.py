"""LAPACK's routines for stacks of small matrices, as CUDA functions.

A block holds several matrices in shared memory, with a thread for each row or column. The arrays
are laid out as Fortran has them, and a routine's words are its pointers.
"""

from math import ceil
from typing import NamedTuple

import numpy as np

from lazyad.compiler.cuda.printer import header
from lazyad.compiler.cuda.products import gemm
from lazyad.compiler.lowering.linear_algebra import Routine

_THREADS = 128

# Each matrix's columns are padded to an odd length, which spreads them over the memory banks.
_LOAD = """
__shared__ T all[GROUP][N][N | 1];
const int member = threadIdx.x / N, own = threadIdx.x % N;
const long long first = (long long)blockIdx.x * GROUP, matrix = first + member;
const bool is_real = matrix < COUNT;
T* const given = POINTER(T, w0) + first * (N * N);
const int size = (COUNT - first < GROUP ? COUNT - first : GROUP) * (N * N);
for (int e = threadIdx.x; e < GROUP * N * N; e += GROUP * N)
  all[e / (N * N)][e / N % N][e % N] = e < size ? given[e] : T(1);
T (&a)[N][N | 1] = all[member];  // a[column][row]
__syncthreads();
"""
_STORE = """
for (int e = threadIdx.x; e < size; e += GROUP * N) given[e] = all[e / (N * N)][e / N % N][e % N];
"""
_GETRF = f"""{_LOAD}
int status = 0;
for (int k = 0; k < N; k++) {{
  int best = k;
  for (int i = k + 1; i < N; i++) if (fabs(a[k][i]) > fabs(a[k][best])) best = i;
  const T pivot = a[k][best];
  if (pivot == 0 && !status) status = k + 1;
  if (is_real && own == k) POINTER(int, w1)[matrix * N + k] = best + 1;
  __syncthreads();
  const T swapped = a[own][best];
  a[own][best] = a[own][k];
  a[own][k] = swapped;
  __syncthreads();
  if (own > k && pivot != 0) {{
    const T factor = a[k][own] /= pivot;
    for (int j = k + 1; j < N; j++) a[j][own] -= factor * a[j][k];
  }}
  __syncthreads();
}}
if (is_real && own == 0) POINTER(int, w2)[matrix] = status;
{_STORE}"""
# The upper factor, with a thread for each column.
_POTRF = f"""{_LOAD}
int status = 0;
for (int k = 0; k < N; k++) {{
  const T square = a[k][k], root = sqrt(square);
  if (!(square > 0) && !status) status = k + 1;
  __syncthreads();
  if (own >= k) a[own][k] = own == k ? root : a[own][k] / root;
  __syncthreads();
  if (own > k) for (int i = k + 1; i <= own; i++) a[own][i] -= a[i][k] * a[own][k];
  __syncthreads();
}}
if (is_real && own == 0) POINTER(int, w1)[matrix] = status;
{_STORE}"""


def _substitution(*, is_lower: bool, is_transposed: bool, is_unit: bool) -> str:
    """Solve with one triangle for the column `x`, which stays in registers."""
    entry = "a[i][k]" if is_transposed else "a[k][i]"
    outer, inner = "k = 0; k < N; k++", "i = k + 1; i < N; i++"
    if is_lower == is_transposed:
        outer, inner = "k = N - 1; k >= 0; k--", "i = 0; i < k; i++"
    divide = "" if is_unit else "x[k] /= a[k][k];"
    return (
        f"#pragma unroll\nfor (int {outer}) {{ {divide}\n"
        f"#pragma unroll\nfor (int {inner}) x[i] -= {entry} * x[k]; }}\n"
    )


def _for_each_column(right: str, steps: str, gather: str = "i", scatter: str = "i") -> str:
    return f"""
for (int column = own; is_real && column < COLUMNS; column += N) {{
  T* const b = POINTER(T, {right}) + (matrix * COLUMNS + column) * N;
  T x[N];
#pragma unroll
  for (int i = 0; i < N; i++) x[i] = b[{gather}];
{steps}
#pragma unroll
  for (int i = 0; i < N; i++) b[{scatter}] = x[i];
}}"""


def _getrs(transposed: bytes) -> str:
    # Each thread follows one row through the swaps, last to first, to where it came from.
    order = """
__shared__ int orders[GROUP][N];
int source = own;
for (int k = N - 1; is_real && k >= 0; k--) {
  const int other = POINTER(int, w1)[matrix * N + k] - 1;
  source = source == k ? other : source == other ? k : source;
}
orders[member][own] = source;
__syncthreads();"""
    is_transposed = transposed == b"T"
    halves = [
        _substitution(is_lower=x, is_transposed=is_transposed, is_unit=x) for x in (True, False)
    ]
    permuted = {"scatter" if is_transposed else "gather": "orders[member][i]"}
    return (
        _LOAD
        + order
        + _for_each_column("w2", "".join(halves[:: -1 if is_transposed else 1]), **permuted)
    )


def _trtrs(triangle: bytes, transposed: bytes) -> str:
    status = """
if (is_real && own == 0) {
  int status = 0;
  for (int k = N - 1; k >= 0; k--) if (a[k][k] == 0) status = k + 1;
  POINTER(int, w2)[matrix] = status;
}"""
    steps = _substitution(
        is_lower=triangle == b"L", is_transposed=transposed == b"T", is_unit=False
    )
    return _LOAD + status + _for_each_column("w1", steps)


def _lapack(name: str, flags: list[bytes], sizes: list[int], count: int) -> tuple[str, int, int]:
    """Return the function's body, its number of blocks, and their number of threads."""
    n, columns, *_ = sizes
    group = max(1, min(_THREADS // n, count))
    body = {
        "getrf": lambda: _GETRF,
        "potrf": lambda: _POTRF,
        "getrs": lambda: _getrs(*flags),
        "trtrs": lambda: _trtrs(*flags[:2]),
    }[name]()
    names = f"const int N = {n}, COLUMNS = {columns}, GROUP = {group};"
    return names + body, ceil(count / group), group * n


class Printed(NamedTuple):
    text: str
    grid: tuple[int, int]
    block: int


def print_routine(routine: Routine, name: str) -> Printed:
    settings = [p for p in routine.parameters if isinstance(p, bytes)]
    flags = [p for p in settings if len(p) == 1]
    sizes = [int(np.frombuffer(p, np.intc)[0]) for p in settings if len(p) > 1]
    kind, itemsize = ("float", 4) if routine.name[0] == "s" else ("double", 8)
    if routine.name[1:] == "gemm":
        body, blocks, threads = gemm(flags, sizes[:3], routine.repeats, itemsize)
    else:
        body, blocks, threads = _lapack(routine.name[1:], flags, sizes, routine.repeats)
    lines = [
        header(name, len(routine.parameters) - len(settings)),
        f"typedef {kind} T;",
        f"const long long COUNT = {routine.repeats};",
        body,
        "}",
    ]
    return Printed("\n".join(lines), (blocks, 1), threads)
