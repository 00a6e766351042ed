"""Loading and storing vectors whose lanes lie any distance apart. No masked lane is touched."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from lazyad.compiler.cpu.ir import Function, Value, bits_of, literal, suffix, type_of, vector

#: Up to this stride, one wide access and shuffles beat an access per lane.
WIDEST_GROUP = 16


class Lanes(NamedTuple):
    """Which lanes are in use: the first `used` of `width`, and of those the ones in `mask`."""

    width: int
    used: int
    mask: Value | None = None

    @property
    def is_full(self) -> bool:
        return self.used == self.width and self.mask is None

    def as_mask(self, f: Function) -> Value:
        first = vector([k < self.used for k in range(self.width)], "i1")
        if self.mask is None:
            return first
        return (
            f.splat(self.mask, self.width)
            if self.used == self.width
            else f.binary("and", first, self.mask)
        )

    def within(self, f: Function, mask: Value) -> "Lanes":
        return self._replace(mask=mask if self.mask is None else f.binary("and", self.mask, mask))


SCALAR = Lanes(0, 0)


def _each_lane(
    f: Function, pointer: Value, element: str, stride: int, offsets: Value | None, lanes: Lanes
) -> Iterator[Value]:
    """Yield a variable per lane; one that is masked out leads to a spare cell."""
    if lanes.mask is not None:
        spare = f.variable(element)
        f.set(spare, literal(0, element))
    for k in range(max(lanes.used, 1)):
        cell = f.offset(pointer, element, k * stride)
        if offsets is not None:
            cell = f.offset(cell, element, f.lane(offsets, k))
        if lanes.mask is not None:
            cell = f.select(f.lane(lanes.mask, k), cell, Value(spare.name, "ptr"))
        yield Value(cell.name, element)


def _load_run(f: Function, pointer: Value, element: str, lanes: Lanes) -> Value:
    kind, align = type_of(element, lanes.width), bits_of(element) // 8
    if lanes.is_full:
        return f.effect(f"load {kind}, {pointer}, align {align}", element, lanes.width)
    args = (
        pointer,
        literal(align, "i32"),
        lanes.as_mask(f),
        Value("zeroinitializer", element, lanes.width),
    )
    return f.effect(
        f.call(f"llvm.masked.load.{suffix(element, lanes.width)}.p0", kind, *args),
        element,
        lanes.width,
    )


def _store_run(f: Function, pointer: Value, value: Value, lanes: Lanes) -> None:
    align = bits_of(value.element) // 8
    if lanes.is_full:
        f.lines.append(f"store {value}, {pointer}, align {align}")
    else:
        name = f"llvm.masked.store.{suffix(value.element, value.lanes)}.p0"
        f.lines.append(
            f.call(name, "void", value, pointer, literal(align, "i32"), lanes.as_mask(f))
        )


def _backwards(f: Function, pointer: Value, element: str, lanes: Lanes) -> tuple[Value, Lanes]:
    if not lanes.is_full:
        lanes = Lanes(
            lanes.width, lanes.width, f.shuffle(lanes.as_mask(f), range(lanes.width)[::-1])
        )
    return f.offset(pointer, element, 1 - lanes.width), lanes


def load(
    f: Function, pointer: Value, element: str, stride: int, offsets: Value | None, lanes: Lanes
) -> Value:
    if lanes.width and offsets is None and stride == 1:
        return _load_run(f, pointer, element, lanes)
    if lanes.width and offsets is None and stride == -1:
        pointer, lanes = _backwards(f, pointer, element, lanes)
        return f.shuffle(_load_run(f, pointer, element, lanes), range(lanes.width)[::-1])
    parts = [f.get(cell) for cell in _each_lane(f, pointer, element, stride, offsets, lanes)]
    return f.gathered(parts, lanes.width) if lanes.width else parts[0]


def store(
    f: Function,
    pointer: Value,
    value: Value,
    stride: int,
    offsets: Value | None,
    lanes: Lanes,
    fold: Callable[[Value, Value], Value] | None = None,
) -> None:
    """Store lane after lane, or fold each into what is there."""
    value = f.splat(value, lanes.width)
    if lanes.width and offsets is None and abs(stride) == 1:
        if fold:
            value = fold(load(f, pointer, value.element, stride, None, lanes), value)
        if stride == -1:
            pointer, lanes = _backwards(f, pointer, value.element, lanes)
            value = f.shuffle(value, range(lanes.width)[::-1])
        return _store_run(f, pointer, value, lanes)
    for k, cell in enumerate(_each_lane(f, pointer, value.element, stride, offsets, lanes)):
        f.set(cell, fold(f.get(cell), f.lane(value, k)) if fold else f.lane(value, k))
    return None


def load_group(
    f: Function, pointer: Value, element: str, stride: int, span: int, lanes: Lanes
) -> Value:
    """Load the `span` leading elements of each lane's group of `stride`, and all between them."""
    return _load_run(
        f, pointer, element, Lanes(stride * lanes.width, stride * (lanes.used - 1) + span)
    )


def store_group(f: Function, pointer: Value, values: Sequence[Value], lanes: Lanes) -> None:
    """Store one vector per element of the groups, interleaved."""
    joined = f.joined([f.splat(value, lanes.width) for value in values])
    picks = [
        member * lanes.width + lane for lane in range(lanes.width) for member in range(len(values))
    ]
    _store_run(f, pointer, f.shuffle(joined, picks), Lanes(len(picks), lanes.used * len(values)))
