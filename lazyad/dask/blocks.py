"""Running a compiled function on each block of rows, and combining the results in a tree."""

import pickle
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from itertools import accumulate, compress
from math import isnan
from typing import Any

import numpy as np

try:
    import cloudpickle
    import dask
    import dask.array
except ImportError as error:
    raise ImportError(
        'lazyad.dask needs Dask: in lazyad\'s folder, pip install ".[dask]"'
    ) from error

from lazyad.graph.trees import flatten, unflatten
from lazyad.transforms.jit import jit

Function = Callable[..., Any]
_FAN_IN = 8
_loading = threading.Lock()


class _OnWorker:
    """A function that a worker's threads share, so that each shape of block is compiled once."""

    def __init__(self, pickled: bytes) -> None:
        self.step, self.lock = jit(pickle.loads(pickled)), threading.Lock()
        self.shapes: set[Any] = set()

    def __call__(self, params: Any, *args: Any) -> Any:
        shapes = tuple(getattr(arg, "shape", None) for arg in args)
        if shapes in self.shapes:
            return self.step(params, *args)
        with self.lock:
            result = self.step(params, *args)
            self.shapes.add(shapes)
        return result


_loaded = lru_cache(maxsize=16)(_OnWorker)


def _on_block(pickled: bytes, params: Any, *args: Any) -> Any:
    with _loading:
        step = _loaded(pickled)
    return step(params, *(np.asarray(x, order="C") if type(x) is np.ndarray else x for x in args))


def _combined(ufuncs: Sequence[Any] | None, *results: Any) -> Any:
    columns = list(zip(*(flatten(result)[0] for result in results), strict=True))
    totals = map(reduce, ufuncs or [np.add] * len(columns), columns)
    return unflatten(flatten(results[0])[1], list(totals))


class Blocks:
    """A call's arguments, with the Dask arrays cut at the same rows, and nowhere else."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.args, self.is_cut = args, tuple(isinstance(arg, dask.array.Array) for arg in args)
        arrays = list(compress(args, self.is_cut))
        if not arrays or not all(array.ndim for array in arrays):
            raise ValueError("lazyad.dask needs Dask arrays with rows, to sum over")
        arrays = [a.copy().compute_chunk_sizes() if isnan(a.size) else a for a in arrays]
        if len(lengths := {len(array) for array in arrays}) > 1:
            raise ValueError(
                f"the Dask arrays must have equally many rows, but have {sorted(lengths)}"
            )
        widest = max(arrays, key=lambda array: array.nbytes)
        if any(count > 1 for count in widest.numblocks[1:]):
            widest = widest.rechunk(("auto",) + (-1,) * (widest.ndim - 1))
        #: The number of rows in each block, and in all.
        self.sizes, self.rows = tuple(filter(None, widest.chunks[0])) or (0,), len(widest)
        self.arrays = [a.rechunk((self.sizes,) + (-1,) * (a.ndim - 1)) for a in arrays]

    def with_arrays(self, arrays: Sequence[Any]) -> list[Any]:
        return in_place_of_cut(self.args, self.is_cut, arrays)

    def head(self, rows: int) -> Sequence[Any]:
        return dask.compute(*(array[:rows] for array in self.arrays))  # type: ignore[no-any-return]

    def reduced(self, function: Function, point: Any, ufuncs: Sequence[Any] | None = None) -> Any:
        """Add up `function(point, first row, *args)`, or fold each of its leaves by a ufunc."""
        pickled, count = cloudpickle.dumps(function), len(self.sizes)

        def everywhere(arg: Any) -> list[Any]:
            return [dask.delayed(arg, traverse=False)] * count

        cut = iter(array.to_delayed().ravel().tolist() for array in self.arrays)
        columns = [next(cut) if c else everywhere(arg) for arg, c in zip(self.args, self.is_cut)]
        starts = map(np.int64, accumulate(self.sizes, initial=0))
        on_block = dask.delayed(_on_block)
        parts = list(map(on_block, everywhere(pickled), everywhere(point), starts, *columns))
        while len(parts) > 1:
            groups = (parts[k : k + _FAN_IN] for k in range(0, len(parts), _FAN_IN))
            parts = [dask.delayed(_combined)(ufuncs, *group) for group in groups]
        return parts[0].compute()


def in_place_of_cut(
    args: Sequence[Any], is_cut: Sequence[bool], arrays: Sequence[Any]
) -> list[Any]:
    rest = iter(arrays)
    return [next(rest) if cut else arg for arg, cut in zip(args, is_cut, strict=True)]
