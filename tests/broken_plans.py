"""Faults to give the compiler, with `pytest --break-plans NAME`, to see that the tests notice."""

import numpy as np


def fails(monkeypatch):
    """Every plan on the CPU reports failure."""
    from lazyad.compiler.cpu.plan import Plan
    from lazyad.compiler.cpu.runtime import FAILED

    build = Plan.__init__

    def broken(plan, *args, **kwargs):
        build(plan, *args, **kwargs)
        plan.run = lambda *arrays: FAILED

    monkeypatch.setattr(Plan, "__init__", broken)


def wrong_sum(monkeypatch):
    """Every sum of floats is too large by a thousandth."""
    from lazyad.compiler.lowering.elementwise import Symbol
    from lazyad.compiler.lowering.families import LOWERINGS

    lower = LOWERINGS["reduction"]

    def broken(lowering, node):
        total = lower(lowering, node)
        if node.operator.ufunc is np.add and node.dtype.kind == "f":
            return (Symbol(lowering.program, total) * 1.001).tensor
        return total

    monkeypatch.setitem(LOWERINGS, "reduction", broken)


def skips_guard(monkeypatch):
    """No guard is checked."""
    from lazyad.compiler.lowering.families import LOWERINGS

    monkeypatch.setitem(LOWERINGS, "guard", lambda lowering, node: None)


FAULTS = {fault.__name__: fault for fault in (fails, wrong_sum, skips_guard)}
