"""Moving nodes between devices."""

from typing import Any

from lazyad.graph.devices import Device, device_of, on_host
from lazyad.graph.handles import ArrayNode
from lazyad.graph.operators import Method
from lazyad.graph.record import apply


def to_device(x: Any, *, device: Device | None, source: Device | None) -> Any:
    return on_host(x)  # a device runs the transfers to itself


TRANSFER = Method(to_device)
TRANSFER.forward, TRANSFER.family, TRANSFER.trusted = to_device, "transfer", True
TRANSFER.rules, TRANSFER.own_rules = (lambda g, y, x, device, source: moved(g, source),), True
TRANSFER.reads = ((),)
TRANSFER.infer = lambda x, device, source: (x.shape, x.dtype)


def moved(x: Any, device: Device | None) -> Any:
    """Return a node or a plain array on a device. There, even a constant is a node."""
    source = x.node.device if isinstance(x, ArrayNode) else device_of(x)
    if source is device and (device is None or isinstance(x, ArrayNode)):
        return x
    return apply(TRANSFER, (x,), {"device": device, "source": source})
