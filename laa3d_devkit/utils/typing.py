"""Type aliases for arrays and paths."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.signedinteger[Any]]
BoolArray = NDArray[np.bool_]
AnyArray = NDArray[Any]


PathLike = str | os.PathLike[str]
