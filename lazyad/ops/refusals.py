"""The NumPy functions through which no gradient is passed, each with the reason."""

from typing import Any

BY_NAME = {
    "it works on dates": "busday_count busday_offset is_busday datetime_as_string isnat",
    "it works on integers and bits": "packbits unpackbits ix_ min_scalar_type",
    "it turns numbers into text": "array2string array_repr array_str",
    "NumPy has replaced it by isin": "in1d",
    "it writes a file": "save savetxt savez savez_compressed",
    "it takes a node only as like=; use lazyad.numpy": (
        "arange array asanyarray asarray ascontiguousarray asfortranarray empty eye frombuffer "
        "fromfile fromfunction fromiter fromstring full genfromtxt identity loadtxt ones require "
        "tri zeros"
    ),
}
BY_MODULE = {
    "numpy.strings": "it works on strings",
    "numpy.char": "it works on strings",
    "numpy.lib.recfunctions": "it works on structured arrays",
}


def reason_for_refusing(function: Any) -> str | None:
    name, module = function.__name__, getattr(function, "__module__", None) or ""
    for reason, names in BY_NAME.items():
        if name in names.split():
            return reason
    return BY_MODULE.get(module)
