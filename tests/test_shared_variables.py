"""A loop is captured even if it calls a function that reads the variables which it assigns."""

import numpy as np
import pytest

import lazyad as la

STEPS = 400


def reads_what_is_carried(x):
    u, v = x, 2 * x

    def rate(f):
        return np.sin(u * f) - v

    for _ in range(STEPS):
        u = u + 0.01 * rate(v)
        v = v + 0.01 * rate(u)
    return u + rate(v)


def reads_what_is_not_yet_bound(x):
    def term():
        return np.cos(w * k)

    for k in range(STEPS):  # noqa: B007
        w = x / STEPS
        x = x + 0.01 * term()
    return x + term()


def reader_of(u):
    return lambda: u


def reads_a_namesake(x):
    """The other function's `u` is the same object at first, but another variable."""
    u = x
    other, own = reader_of(u), lambda: u
    for _ in range(STEPS):
        u = u + 0.01 * np.sin(other() - 2 * own())
    return u


@pytest.mark.parametrize(
    "f", [reads_what_is_carried, reads_what_is_not_yet_bound, reads_a_namesake]
)
def test_it_gives_what_a_plain_call_does(f, capsys):
    compiled = la.jit(f)
    for x in np.random.default_rng(0).random((2, 5)):
        np.testing.assert_allclose(compiled(x), f(x), rtol=1e-10)
    la.explain(compiled)
    report = capsys.readouterr().out
    assert "has 1 plan" in report and "written out" not in report
    slopes = (f(x + 1e-6) - f(x - 1e-6)) / 2e-6
    np.testing.assert_allclose(la.jit(la.jacobian(f))(x), np.diag(slopes), atol=1e-6)
