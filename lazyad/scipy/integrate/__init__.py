"""SciPy's integrals and differential equations, with the derivatives of their solutions."""

from lazyad.scipy.integrate import initial_values, quadrature  # noqa: F401
