"""Type aliases for the arrays and sizes that the data modules exchange."""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Pixels = NDArray[np.uint8]
Booleans = NDArray[np.bool_]
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Size = tuple[int, int]
"""A height and a width."""
