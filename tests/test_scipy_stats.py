"""scipy.stats on nodes, against SciPy's plain calls."""

import numpy as np
import pytest
from helpers import assert_differentiates, is_native, mix, numerical_gradient, versions
from numpy.testing import assert_allclose
from scipy import special, stats
from scipy.stats._distr_params import distcont, distdiscrete

import lazyad as la

X, Y = np.array([0.7, 1.3, 2.1]), np.array([0.9, 0.4, 3.0])
DATA = np.array([-1.0, 0.8, 1.1, 1.7, 5.0])
TAILS = ["cdf", "logcdf", "sf", "logsf"]
# Their cores are compiled, or are too slow for a test.
LEFT_OUT = """
gausshyper genhyperbolic geninvgauss ksone kstwo kstwobign landau levy_stable
ncf nct ncx2 studentized_range tukeylambda vonmises vonmises_line hypergeom
nchypergeom_fisher nchypergeom_wallenius nhypergeom poisson_binom randint zipfian""".split()  # noqa: SIM905
SHAPES = {
    name: shapes
    for name, shapes in [*distcont, *distdiscrete]
    if isinstance(name, str) and name not in LEFT_OUT
}


def assert_every_method(dist, shapes, rtol=2e-5):
    is_discrete = isinstance(dist, stats.rv_discrete)
    free = [k for k, info in enumerate(dist._shape_info()) if not info.integrality]
    point = np.array([shapes[k] for k in free] + [0.1, 1.2] * (not is_discrete), float)

    def parameters(p):
        return [p[free.index(k)] if k in free else s for k, s in enumerate(shapes)] + [
            *p[len(free) :]
        ]

    levels = np.array([0.31, 0.43 if is_discrete else 0.83])
    points = dist.ppf(levels, *parameters(point))
    for method in TAILS + (["pmf", "logpmf"] if is_discrete else ["pdf", "logpdf", "ppf", "isf"]):

        def f(p, method=method):
            x = levels if method in ("ppf", "isf") else points
            return getattr(dist, method)(x, *parameters(p)) @ [1, 2]

        value, grad = la.value_and_grad(f)(point)
        assert_allclose(value, f(point), rtol=1e-10, err_msg=method)
        assert_allclose(
            grad,
            numerical_gradient(f, point, STEPS.get(dist.name, 1e-6)),
            rtol,
            1e-6,
            err_msg=method,
        )


STEPS = {"pearson3": 1e-3}


@pytest.mark.parametrize("name", SHAPES)
def test_every_method_in_every_parameter(name):
    assert_every_method(getattr(stats, name), SHAPES[name])


@pytest.mark.parametrize("name", ["genextreme", "genpareto", "skewnorm", "pearson3"])
def test_a_shape_that_scipy_treats_apart_at_zero(name):
    dist = getattr(stats, name)
    for method in dist.logpdf, dist.logsf, dist.ppf:

        def f(c, method=method):
            return mix(method([0.3, 0.8], c))

        c, step = np.array([0, 0.2]), 2e-3
        assert_allclose(la.grad(f)(c), numerical_gradient(f, c, step), rtol=1e-3)


@pytest.mark.parametrize("method", ["pdf", "logpdf", *TAILS, "ppf", "isf"])
@pytest.mark.parametrize("name", ["norm", "gamma", "beta", "t", "lognorm", "cauchy"])
def test_one_native_plan_serves_points_inside_and_outside_the_support(name, method):
    dist = getattr(stats, name)

    def values(p, x):
        return getattr(dist, method)(x, *[p[2], 2 * p[2]][: dist.numargs], p[0], scale=p[1])

    def total(p, x):
        found = values(p, x)
        return np.sum(np.where(np.isfinite(found), found, 0)), found

    step = la.jit(la.grad(total, has_aux=True))
    edges = np.array([-np.inf, 0, 0.3, 1, np.inf, np.nan])
    for p, x in (X, np.append(DATA, 0.5)), (Y, edges), (-X, edges):
        grad, found = step(p, x)
        with np.errstate(all="ignore"):
            assert_allclose(found, values(p, x), rtol=1e-11)
            expected = numerical_gradient(lambda q, x=x: total(q, x)[0], p)
        assert_allclose(grad, expected, rtol=1e-5, atol=1e-7)
    assert len(versions(step)) == 1 and is_native(step)


class Cubic(stats.rv_continuous):
    def _cdf(self, x, c):
        return special.expit(c * x + x**3)

    def _pdf(self, x, c):
        return (c + 3 * x**2) * self._cdf(x, c) * self._sf(x, c)


CUBIC = Cubic(name="norm")


@pytest.mark.parametrize(
    "f",
    [
        lambda p: stats.norm(p[0], scale=p[1]).logpdf(DATA) + stats.gamma(p[2]).sf(DATA),
        lambda p: stats.poisson(p[1]).logpmf([0, 1, 4]) + stats.binom.pmf([0, 1, 4], 3, p[0]),
        lambda p: (
            stats.binom.cdf(k=[-1, 1.5, 3], n=3, p=p[0]) + stats.norm.cdf(x=[[1], [2]], loc=p)
        ),
        lambda p: np.hstack([stats.gamma.stats(p[2], scale=p[1]), stats.t.interval(0.9, p[2])]),
        lambda p: CUBIC.ppf([0.1, 0.6], p[0], p[1]) + CUBIC.logsf([0.1, 2], p[0], scale=p[2]),
        lambda p: stats.invgauss.ppf([0.1, 0.6], p[0]) + stats.vonmises.logpdf([0.1, 2], *p[:2]),
        lambda p: stats.multivariate_normal.logpdf(
            np.outer(DATA, X), p, np.outer(p, p) + np.eye(3)
        ),
        lambda p: stats.multivariate_normal(p, p[0] * np.eye(3)).logpdf(np.outer(DATA, X)),
        lambda p: stats.multivariate_normal.pdf(DATA, p[0], p[1], allow_singular=True),
        lambda p: stats.multivariate_t.logpdf(np.outer(DATA, X), p, p[0] * np.eye(3), p[2]),
        lambda p: stats.gaussian_kde(p**2, p[0], p)(DATA) + stats.gaussian_kde(X).logpdf(p[0]),
        lambda p: stats.gaussian_kde([DATA * p[0], DATA**2]).pdf(p[:2]),
        lambda p: stats.gamma.entropy(p[2], scale=p[1]) + stats.beta(p[0], p[1]).mean(),
        lambda p: stats.dirichlet.logpdf([0.2, 0.3, 0.5], p),
        lambda p: stats.wishart.logpdf(np.eye(3) + 0.5, 2 + p[2], np.diag(p)),
    ],
)
def test_frozen_own_and_multivariate_distributions(f):
    assert_differentiates(lambda p: mix(f(p)), X, Y)


def test_a_searched_quantile_to_second_order():
    la.check_grads(lambda q, c: CUBIC.ppf(q, c) + stats.skewnorm.isf(q, c), (0.3, 1.5), order=2)


def test_a_compiled_core_with_no_rule_is_refused():
    with pytest.raises(la.LazyadError, match="von_mises_cdf"):
        la.grad(lambda k: stats.vonmises.cdf(0.3, k))(2.0)
