"""Decorators that JIT-compile per-pixel loops with numba.

numba invalidates its cache only when a compiled function's source file changes. After editing a helper or a constant
that it imports, delete the `__pycache__` next to it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])

# No reassociation: reordered sums would round the shared edge of adjacent polygons differently.
_NJIT_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "arcp", "nsz", "nnan"}}


def compile_jit(function: F) -> F:
    """Compile `function`, with a disk cache if a cache directory is writable."""
    try:
        return cast(F, numba.njit(cache=True, **_NJIT_OPTIONS)(function))
    except RuntimeError:  # numba found no writable directory
        return cast(F, numba.njit(**_NJIT_OPTIONS)(function))


def compile_inline(function: F) -> F:
    """Compile `function` for inlining into its callers, which avoids the overhead of passing arrays."""
    return cast(F, numba.njit(forceinline=True, **_NJIT_OPTIONS)(function))
