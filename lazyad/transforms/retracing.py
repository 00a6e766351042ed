"""Why a jitted function had to be traced, in words, for `explain`."""

from collections.abc import Sequence
from typing import Any

from lazyad.graph.arrays import same_bits


def why_traced(
    kinds: list[tuple[str, str]], versions: Sequence[Any], others: list[Any], new: Any
) -> str:
    """Compare a call with the `versions` for arguments like its own, or else with the `others`."""
    if versions:
        if (label := versions[0].watch.stale_label()) is not None:
            return f"{label} changed"
        pairs = zip(versions[0].plan.summary.guards, new.plan.summary.guards if new else ())
        for (location, was), (_, now) in pairs:
            if was is not None and now is not None and not same_bits(was, now):
                return f"Python read {now} where it had read {was}, at {location}"
        return "a guard failed, a static argument changed, or other arguments are one array"
    if not others:
        return "first call"
    before = others[0].kinds
    if [name for name, _ in before] != [name for name, _ in kinds]:
        return "the arguments are nested differently"
    changes = [
        f"{name} is {now}, and was {was}"
        for (name, now), (_, was) in zip(kinds, before)
        if now != was
    ]
    return "; ".join(changes[:3]) or "an argument is another object, or has other strides"
