"""The value and the derivatives of a loss on Dask arrays.

Most losses are affine in their sums over rows, as a mean with a penalty is. Such a loss is the sum
of the blocks' shares, and so is each of its derivatives, which takes one pass over the data. Any
other takes a pass for each stage of folds, and as many again for its gradient. One that cannot be
followed is taken to be a plain sum, once its values have borne that out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from lazyad.dask.blocks import Blocks, in_place_of_cut
from lazyad.dask.splitting import DoesNotSplitError, NotFollowedError, Split, does_not_split
from lazyad.frontend import scoped
from lazyad.graph.subgraphs import Form
from lazyad.graph.trees import flatten, tree_map, unflatten
from lazyad.replay.graphs import value
from lazyad.transforms import grad

Function = Callable[..., Any]
Transform = Callable[[Function], Function]
# With more rows than this, something like np.ones(len(x)) is too large to make on every worker.
_MOST_ROWS_OF_A_WHOLE_ARRAY = 1 << 24
_TRIAL_ROWS, _CHECKED_ROWS = 101, 1000


@dataclass(frozen=True)
class _Loss:
    """A loss on data of so many rows. Its methods are what the workers run."""

    function: Function
    is_cut: tuple[bool, ...]
    rows: int
    blocks: int

    def split(self, params: Any, args: Sequence[Any]) -> Split:
        def on_whole(*arrays: Any) -> Any:
            return scoped(self.function, frees_dead=False)(
                params, *in_place_of_cut(args, self.is_cut, arrays)
            )

        cut = compress(args, self.is_cut)
        return Split(on_whole, [Form((self.rows, *a.shape[1:]), a.dtype) for a in cut])

    def on_block(self, params: Any, start: Any, *args: Any) -> Any:
        return scoped(self.function)(params, *args)

    def share(self, params: Any, start: Any, *args: Any) -> Any:
        """Give the loss as if every block were like this one, over the number of blocks."""
        split = self.split(params, args)
        sums = split.folds_of_block(0, {}, list(compress(args, self.is_cut)), start)
        return split.result({k: total * self.blocks for k, total in sums.items()}) / self.blocks

    def folds(self, stage: int, point: Any, start: Any, *args: Any) -> Any:
        (params, known), blocks = point, list(compress(args, self.is_cut))
        return self.split(params, args).folds_of_block(stage, known, blocks, start)

    def pullback(self, stage: int, point: Any, start: Any, *args: Any) -> Any:
        """Take the gradients at one stage's folds back to the parameters and the earlier folds."""
        params, varied, fixed, cotangents = point

        def weighted(params: Any, varied: Any) -> Any:
            folds = self.folds(stage, (params, varied | fixed), start, *args)
            return sum(np.sum(np.real(np.conj(g) * folds[k])) for k, g in cotangents.items())

        return grad.grad(weighted, (0, 1))(params, varied)


def _followed(loss: _Loss, params: Any, blocks: Blocks) -> Split:
    """Split a loss, with nodes for its parameters, so that the split tells what they affect."""
    found = []

    def follow(params: Any, loss: _Loss) -> float:
        found.append(loss.split(params, blocks.with_arrays(blocks.arrays)))
        return 0.0

    if loss.rows > _MOST_ROWS_OF_A_WHOLE_ARRAY:
        try:
            grad.grad(follow)(params, _Loss(loss.function, loss.is_cut, _TRIAL_ROWS, 1))
        except ValueError:  # it holds an array of the true length already
            pass
        else:
            if found[-1].has_whole_arrays:
                raise NotFollowedError("an array that it makes with an element for every row")
    grad.grad(follow)(params, loss)
    return found[-1]


def _check_is_a_sum(loss: _Loss, params: Any, blocks: Blocks, obstacle: Exception) -> None:
    """Raise unless the loss on some rows is the sum of the losses on two parts of them."""
    heads = blocks.head(_CHECKED_ROWS)
    third = (len(heads[0]) + 1) // 3

    def on(rows: slice) -> Any:
        return loss.function(params, *blocks.with_arrays([head[rows].copy() for head in heads]))

    with np.errstate(all="ignore"):
        whole, *parts = map(on, [slice(None), slice(third), slice(third, None)])
    if whole == 0 and blocks.rows > _CHECKED_ROWS:  # these rows show nothing
        finer = [array.rechunk({0: max(blocks.sizes) // 3 + 1}) for array in blocks.arrays]
        other = Blocks(blocks.with_arrays(finer))
        whole, *parts = (b.reduced(loss.on_block, params) for b in (blocks, other))
    is_single = any(np.result_type(x) == np.float32 for x in (whole, *heads))
    tolerance = (1e-4 if is_single else 1e-9) * sum(map(abs, parts))
    is_lost = not (np.isfinite(whole) or np.isfinite(sum(parts)))  # a step of a line search, say
    if not (is_lost or abs(whole - sum(parts)) <= tolerance):
        raise does_not_split(
            f"some rows give {whole:.9g}, and {sum(parts):.9g} when taken in parts. Nor can its "
            f"sums be told from the rest, because of {_named(obstacle)}"
        ) from obstacle


def _named(obstacle: Exception) -> str:
    if isinstance(obstacle, NotFollowedError):
        return str(obstacle)
    return "a step that needs the values of the data, such as a branch or a selection by a mask"


def _in_stages(loss: _Loss, split: Split, params: Any, blocks: Blocks, with_gradient: bool) -> Any:
    known: dict[int, Any] = {}
    for stage in range(split.passes):
        ufuncs = [fold.ufunc for fold in split.folds if fold.stage == stage]
        known |= blocks.reduced(partial(loss.folds, stage), (params, known), ufuncs)
    varied = {k: known[k] for k, fold in enumerate(split.folds) if fold.has_gradient}
    fixed = {k: total for k, total in known.items() if k not in varied}

    def result(params: Any, varied: Any) -> Any:
        return loss.split(params, blocks.with_arrays(blocks.arrays)).result(varied | fixed)

    total, (gradient, cotangents) = grad.value_and_grad(result, (0, 1))(params, varied)
    for stage in reversed(range(split.passes if with_gradient else 0)):
        own = {k: cotangents.pop(k) for k in list(cotangents) if split.folds[k].stage == stage}
        if own:
            earlier = {k: x for k, x in fixed.items() if split.folds[k].stage < stage}
            point = params, {k: known[k] for k in cotangents}, earlier, own
            more = blocks.reduced(partial(loss.pullback, stage), point)
            leaves, outline = flatten((gradient, cotangents))
            gradient, cotangents = unflatten(outline, list(map(np.add, leaves, flatten(more)[0])))
    return (total, gradient) if with_gradient else total


def over_blocks(
    loss: Function, transform: Transform | None = None, params_of: Function | None = None
) -> Function:
    """Return what `jit(transform(loss))` would be if it took Dask arrays after its first argument.

    `transform` must be linear in the loss, as a derivative is. If what it returns takes more than
    the parameters in its first argument, `params_of` picks them out.
    """

    def compute(point: Any, *args: Any) -> Any:
        point, blocks = tree_map(value, point), Blocks(args)
        params = params_of(point) if params_of else point
        whole = _Loss(loss, blocks.is_cut, blocks.rows, len(blocks.sizes))
        per_block, split = whole.on_block, None
        try:
            split = _followed(whole, params, blocks) if whole.blocks > 1 else None
        except DoesNotSplitError:
            raise
        except Exception as obstacle:  # if it is the loss's own, the check raises it again
            _check_is_a_sum(whole, params, blocks, obstacle)
        if split is None or split.is_affine:
            per_block = whole.share if split else per_block
            return blocks.reduced(transform(per_block) if transform else per_block, point)
        if transform not in (None, grad.value_and_grad):
            raise does_not_split(
                "it is a nonlinear function of sums, which has only first derivatives here (use a "
                "method that needs no Hessian)"
            )
        return _in_stages(whole, split, params, blocks, transform is not None)

    return compute


def value_and_grad(loss: Function) -> Function:
    """Return `(params, *args) -> (value, gradient in params)`, for `args` with Dask arrays.

    The result is that of `loss` on the whole arrays, which are only ever read in blocks of rows.
    The rows may meet in sums and means. A loss that combines them otherwise raises ValueError.
    """
    return over_blocks(loss, grad.value_and_grad)
