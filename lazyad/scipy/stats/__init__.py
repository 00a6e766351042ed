"""scipy.stats on nodes."""

from lazyad.ops import distributions
from lazyad.ops.declare import implements

__all__ = ["distributions"]

for _owner, _methods in distributions.METHODS.items():
    for _name, _method in _methods.items():
        implements(getattr(_owner, _name), samples=(), arrays=0)(_method)
