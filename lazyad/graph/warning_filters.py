"""Whether NumPy's warnings about invalid values, overflow and division by zero are exceptions."""

import warnings
from typing import Any

import numpy as np


def _current_filters() -> Any:
    # From Python 3.14 on, a context may have filters of its own.
    return getattr(warnings, "_get_filters", lambda: warnings.filters)()


_known: tuple[list[Any], bool] = ([], False)


def filters_may_raise() -> bool:
    """Tell whether some RuntimeWarning would be raised as an exception."""
    global _known
    filters, answer = _known
    if _current_filters() != filters:
        filters, answer = list(_current_filters()), False
        for action, message, category, module, line in filters:
            if issubclass(RuntimeWarning, category):
                answer = action == "error"
                if answer or not (message or module or line):
                    break
        _known = filters, answer
    return answer


def warnings_are_raised() -> bool:
    return filters_may_raise() and "warn" in map(np.geterr().get, ("divide", "over", "invalid"))
