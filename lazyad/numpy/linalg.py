"""numpy.linalg, whose functions here also take lists of nodes."""

import numpy

from lazyad.numpy._names import names_of

__getattr__, __dir__ = names_of(numpy.linalg)
