"""Whether NumPy's warnings about invalid values, overflow and division by zero are exceptions."""

from typing import Any

import numpy as np

from lazyad.graph.internals import warning_filters

_known: tuple[list[Any], bool] = ([], False)


def filters_may_raise() -> bool:
    """Tell whether some RuntimeWarning would be raised as an exception."""
    global _known
    filters, answer = _known
    if warning_filters() != filters:
        filters, answer = list(warning_filters()), False
        for action, message, category, module, line in filters:
            if issubclass(RuntimeWarning, category):
                answer = action == "error"
                if answer or not (message or module or line):
                    break
        _known = filters, answer
    return answer


def warnings_are_raised() -> bool:
    return filters_may_raise() and "warn" in map(np.geterr().get, ("divide", "over", "invalid"))
