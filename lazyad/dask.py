"""Losses on data that outgrows one machine. Dask does the scheduling and the retries."""

import pickle
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import compress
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

from lazyad.graph.trees import flatten, tree_map, unflatten
from lazyad.replay.graphs import value
from lazyad.transforms import grad
from lazyad.transforms.jit import jit

__all__ = ["value_and_grad"]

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


def _total(*results: Any) -> Any:
    columns = zip(*(flatten(result)[0] for result in results), strict=True)
    return unflatten(flatten(results[0])[1], [sum(rest, first) for first, *rest in columns])


def _in_row_blocks(args: Sequence[Any]) -> tuple[list[bool], list[Any]]:
    """Tell which arguments are Dask arrays, and cut those at the same rows, and nowhere else."""
    is_cut = [isinstance(arg, dask.array.Array) for arg in args]
    arrays = list(compress(args, is_cut))
    if not arrays or not all(array.ndim for array in arrays):
        raise ValueError("lazyad.dask needs Dask arrays with rows, to sum over")
    arrays = [a.copy().compute_chunk_sizes() if isnan(a.size) else a for a in arrays]
    if len(lengths := {len(array) for array in arrays}) > 1:
        raise ValueError(f"the Dask arrays must have equally many rows, but have {sorted(lengths)}")
    widest = max(arrays, key=lambda array: array.nbytes)
    is_by_rows = all(count == 1 for count in widest.numblocks[1:])
    model = widest if is_by_rows else widest.rechunk(("auto",) + (-1,) * (widest.ndim - 1))
    rows = tuple(filter(None, model.chunks[0])) or (0,)
    return is_cut, [a.rechunk((rows,) + (-1,) * (a.ndim - 1)) for a in arrays]


def check_is_a_sum(loss: Function, params: Any, args: Sequence[Any]) -> None:
    """Raise unless the loss on a few rows is the sum of the losses on their halves."""
    is_cut, arrays = _in_row_blocks(args)
    heads = dask.compute(*(array[:4] for array in arrays))
    if (middle := len(heads[0]) // 2) == 0:
        return

    def on(rows: slice) -> Any:
        parts = (head[rows].copy() for head in heads)
        return loss(params, *(next(parts) if cut else arg for arg, cut in zip(args, is_cut)))

    with np.errstate(all="ignore"):
        whole, *halves = map(on, [slice(None), slice(middle), slice(middle, None)])
    is_single = any(np.result_type(x) == np.float32 for x in (whole, *heads))
    if abs(whole - sum(halves)) > (1e-4 if is_single else 1e-6) * sum(map(abs, halves)):
        raise ValueError(
            f"on Dask arrays the loss must be a sum over rows, but {len(heads[0])} rows give "
            f"{whole:.9g} and their halves {sum(halves):.9g}. Write a mean as a sum divided by the "
            "number of all rows, and weigh a penalty by the block's share of them."
        )


def summed(function: Function) -> Function:
    """Return a function that sums `function(params, *args)`, compiled, over blocks of rows."""

    def over_blocks(params: Any, *args: Any) -> Any:
        pickled, params = cloudpickle.dumps(function), tree_map(value, params)
        is_cut, arrays = _in_row_blocks(args)
        blocks = [array.to_delayed().ravel().tolist() for array in arrays]
        count, rest = len(blocks[0]), iter(blocks)
        columns = [
            next(rest) if cut else [dask.delayed(arg, traverse=False)] * count
            for arg, cut in zip((pickled, params, *args), (False, False, *is_cut))
        ]
        parts = list(map(dask.delayed(_on_block), *columns))
        while len(parts) > 1:
            groups = (parts[k : k + _FAN_IN] for k in range(0, len(parts), _FAN_IN))
            parts = [dask.delayed(_total)(*group) for group in groups]
        return parts[0].compute()

    return over_blocks


def value_and_grad(loss: Function) -> Function:
    """Return `(params, *args) -> (value, gradient in params)`, summed over blocks of rows.

    Each block is given its rows of every Dask array among `args`, and the other arguments whole. So
    `loss` has to be a sum over rows: a mean or a penalty would be counted once per block.
    """
    return summed(grad.value_and_grad(loss))
