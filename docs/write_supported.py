"""Write supported.md from the declarations of the ops."""

import textwrap
from pathlib import Path

import numpy as np
import scipy.linalg
import scipy.special

from lazyad.frontend.origins import load_rules
from lazyad.ops import distributions, refusals
from lazyad.ops.declare import INTERCEPTS, UFUNCS

INTRODUCTION = """\
# Supported functions

`python docs/write_supported.py` generates this page, with the newest NumPy and SciPy; an older one
lacks a few of these names. ndarray's methods and operators work wherever
the function of the same name does, and so do the methods `reduce`, `accumulate`, `reduceat`,
`outer` and `at` of every ufunc.

A function or keyword that is not supported raises an error that names it, if a gradient would have
to pass through. Otherwise NumPy runs it, on a replay too.

numpy.polynomial, SciPy's sparse matrices, and the functions of SciPy that are not ufuncs see a node
only in a [scope](programs.md#the-scope). Import their modules before the scope begins.
"""
SERIES = "polynomial", "chebyshev", "legendre", "laguerre", "hermite", "hermite_e"


def supported():
    modules = {"numpy": np, "numpy.linalg": np.linalg, "numpy.fft": np.fft, "numpy.emath": np.emath}
    modules["numpy.lib.stride_tricks"] = np.lib.stride_tricks
    on_demand = [*(getattr(np.polynomial, name) for name in SERIES), scipy.special, scipy.linalg]
    for module in on_demand:
        load_rules(module.__name__)
        modules[module.__name__] = module
    declared = {id(function) for function in (*INTERCEPTS, *UFUNCS)}
    groups = {
        title: [n for n, f in vars(module).items() if id(f) in declared and not n.startswith("_")]
        for title, module in modules.items()
    }
    groups["scipy.stats: logpdf, pdf and cdf"] = list(distributions.STANDARD)
    groups["scipy.stats: logpdf and pdf"] = ["multivariate_normal"]
    groups["scipy.stats: logpmf and pmf"] = list(distributions.LOG_MASSES)
    return groups


def paragraph(names):
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 100)


if __name__ == "__main__":
    sections = [f"## {title}\n\n{paragraph(names)}\n" for title, names in supported().items()]
    rows = [
        (", ".join(f"`{n}`" for n in names.split()), why) for why, names in refusals.BY_NAME.items()
    ]
    rows += [(f"all of `{module}`", why) for module, why in refusals.BY_MODULE.items()]
    table = "".join(f"| {what} | {why} |\n" for what, why in rows)
    sections.append(f"## Refused\n\n| Function | Reason |\n|---|---|\n{table}")
    Path(__file__).with_name("supported.md").write_text("\n".join([INTRODUCTION, *sections]))
