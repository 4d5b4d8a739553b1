"""Operations on arrays whose last axis is a short vector."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from laa3d_devkit.errors import LAA3DError
from laa3d_devkit.utils.arrays import tensor_to_numpy
from laa3d_devkit.utils.typing import FloatArray


def as_vectors(values: ArrayLike, width: int, name: str) -> FloatArray:
    """Convert `values` to float64 of shape (..., `width`). Error messages start with `name`."""
    try:
        array = np.asarray(tensor_to_numpy(values), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise LAA3DError(f"{name} must be numbers of shape (..., {width}): {error}") from error
    if array.shape == (0,):
        return array.reshape(0, width)
    if array.shape[-1:] != (width,):
        raise LAA3DError(f"{name} must have the shape (..., {width}), not {array.shape}.")
    return array


def split_components(vectors: FloatArray) -> list[FloatArray]:
    """Split `vectors` (..., k) into k arrays of shape (...)."""
    return [vectors[..., i] for i in range(vectors.shape[-1])]


def stack_components(*components: ArrayLike) -> FloatArray:
    """Broadcast k `components` and stack them into vectors (..., k). The inverse of `split_components`."""
    vectors = np.empty((*np.broadcast(*components).shape, len(components)))
    for i, component in enumerate(components):
        vectors[..., i] = component
    return vectors


def norm(vectors: FloatArray) -> FloatArray:
    """Compute the Euclidean norm of `vectors` (..., k). Faster than `np.linalg.norm`."""
    lengths: FloatArray = np.sqrt(np.einsum("...i,...i->...", vectors, vectors))
    return lengths


def copy_read_only(array: FloatArray) -> FloatArray:
    """Return a read-only copy of `array`."""
    copy = np.array(array)
    copy.flags.writeable = False
    return copy
