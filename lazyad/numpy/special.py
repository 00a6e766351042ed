"""scipy.special, whose functions here take nodes outside a scope too."""

from typing import Any

from lazyad.dispatch.libraries import stand_ins


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    ((module, found),) = stand_ins("scipy.special").items()
    return found.get(name) or getattr(module, name)
