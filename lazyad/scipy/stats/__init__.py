"""scipy.stats. SciPy's own Python runs on nodes, over the cores in `lazyad.scipy.special`."""

from lazyad.scipy import linalg, special
from lazyad.scipy.stats import multivariate, univariate

__all__ = ["linalg", "multivariate", "special", "univariate"]
