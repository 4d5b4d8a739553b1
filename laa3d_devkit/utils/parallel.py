"""Process rows in cache-sized blocks and in thread pools."""

from __future__ import annotations

import gc
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

T = TypeVar("T")
R = TypeVar("R")

_THREAD_NAME_PREFIX = "laa3d-worker"  # nested calls run serially
BLOCK_ROWS = 16_384  # temporary arrays with this many rows fit in the CPU cache


def make_block_slices(row_count: int, block_size: int = BLOCK_ROWS) -> list[slice]:
    """Split `row_count` rows into slices of `block_size`. Zero rows give one empty slice, to preserve shapes."""
    return [slice(start, min(start + block_size, row_count)) for start in range(0, max(row_count, 1), block_size)]


def map_in_threads(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Apply `function` to `items` in a thread pool, preserving order. NumPy and Arrow release the GIL."""
    item_list = list(items)
    # Freeing one large block raises glibc's mmap threshold, so smaller temporaries are reused without page faults.
    np.empty(30 << 20, np.uint8)
    worker_count = min(len(item_list), os.cpu_count() or 1, 8)
    if worker_count < 2 or threading.current_thread().name.startswith(_THREAD_NAME_PREFIX):
        return [function(item) for item in item_list]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(worker_count, _THREAD_NAME_PREFIX) as pool:
        return list(pool.map(function, item_list))


def prefetch_map(function: Callable[[T], R], items: Iterable[T], thread_count: int, prefetch_count: int) -> Iterator[R]:
    """Yield `function(item)` for `items` in order, computing `prefetch_count` in advance on `thread_count` threads."""
    from concurrent.futures import Future, ThreadPoolExecutor

    with ThreadPoolExecutor(thread_count) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def disable_gc() -> Iterator[None]:
    """Disable the garbage collector, which would repeatedly traverse millions of newly created containers."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
