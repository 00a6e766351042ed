"""Running a plan by itself, with no eager mode to cover for it."""

import numpy as np

from lazyad.replay.regions import _Region


def compiled(function, *arrays):
    """Return a function that gives the plan's results, or None if it fails, and has the `plan`."""
    region = _Region(function, [np.asarray(array)[()] for array in arrays])

    def run(*given):
        return region(given or arrays)

    run.plan = region.plan
    return run
