"""Running the primitives on a device's arrays. Rules and composites need nothing of their own."""

from typing import Any

from array_api_compat import is_cupy_array

from lazyad.graph.devices import FINDERS, Device


def _find_gpu(array_or_name: Any) -> Device | None:
    is_name = isinstance(array_or_name, str)
    if is_name and array_or_name.partition(":")[0] != "cuda":
        return None
    if not is_name and not is_cupy_array(array_or_name):
        return None
    from lazyad.devices import cuda

    return cuda.named(array_or_name) if is_name else cuda.numbered(array_or_name.device.id)


FINDERS.append(_find_gpu)
