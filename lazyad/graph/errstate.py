"""Whether np.errstate asks for more than a warning, which only NumPy itself can honour."""

from typing import Any

import numpy as np

from lazyad.graph.internals import errstate_variable

_variable = errstate_variable()
#: Returns an object that is replaced whenever the settings change; np.geterr is too slow to poll.
current_settings = _variable.get
set_settings, reset_settings = _variable.set, _variable.reset
with np.errstate(all="ignore"):
    #: The settings under which rules run: they may meet 0/0 in a branch that is then discarded.
    IGNORING = current_settings()

_known: tuple[Any, bool] = (None, False)


def errors_are_raised() -> bool:
    """Tell whether a floating-point error would raise, or call the user's handler."""
    global _known
    settings, answer = _known
    if current_settings() is not settings:
        answer = not {"ignore", "warn"}.issuperset(np.geterr().values())
        _known = current_settings(), answer
    return answer
