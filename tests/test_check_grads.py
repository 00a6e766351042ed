"""check_grads sees a function that differs from itself when it is differentiated."""

import numpy as np
import pytest

import lazyad as la

X = np.array([0.7, -1.3, 2.1])


@pytest.mark.parametrize("other", [lambda x: 2 * x, lambda x: x[:2], lambda x: (x, x)])
def test_a_value_that_is_not_a_plain_calls_is_reported(other):
    def f(x):
        return other(x) if isinstance(x, la.AbstractNode) else x

    with pytest.raises(la.GradientMismatchError, match="plain call"):
        la.check_grads(f, (X,))


def test_the_plain_call_leaves_the_point_alone():
    def f(x):
        x *= x
        return np.log(x), x > 1

    la.check_grads(f, (x := X.copy(),))
    assert (x == X).all()
