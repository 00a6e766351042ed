"""NumPy, with a scope's reach and nothing swapped: `import lazyad.numpy as np`.

It is also the array API namespace of nodes. Its constructors always give nodes.
"""

import numpy

from lazyad.numpy import fft, linalg, special
from lazyad.numpy._names import names_of

__array_api_version__ = numpy.__array_api_version__
__getattr__, __dir__ = names_of(numpy)
__all__ = ["fft", "linalg", "special"]
