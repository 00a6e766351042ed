"""Nothing in NumPy is overlooked, and the reference lists what is declared."""

import runpy
from pathlib import Path

import numpy as np
from numpy.testing import overrides

from lazyad.ops.declare import INTERCEPTS, UFUNCS
from lazyad.ops.refusals import reason_for_refusing

DOCS = Path(__file__).parents[1] / "docs"


def test_every_overridable_function_is_supported_or_refused_with_a_reason():
    functions = overrides.get_overridable_numpy_array_functions()
    missing = [f for f in functions if f not in INTERCEPTS and not reason_for_refusing(f)]
    assert not sorted(f"{f.__module__}.{f.__name__}" for f in missing)


def test_every_public_ufunc_is_supported_or_refused_with_a_reason():
    ufuncs = [
        u for u in overrides.get_overridable_numpy_ufuncs() if getattr(np, u.__name__, 0) is u
    ]
    assert len(ufuncs) > 80
    assert not [u for u in ufuncs if not (u in UFUNCS or u in INTERCEPTS or reason_for_refusing(u))]


def test_the_reference_lists_every_declared_function():
    listed = (DOCS / "supported.md").read_text()
    groups = runpy.run_path(str(DOCS / "write_supported.py"))["supported"]()
    assert not [name for names in groups.values() for name in names if f"`{name}`" not in listed]
