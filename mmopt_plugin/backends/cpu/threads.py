"""Runs a C function on several threads.

torch's OpenMP threads spin for milliseconds after each operation, so other threads would have to share the
cores with them. The work therefore goes to those very threads, or to a pool where they are out of reach.
Numba's own pool is avoided: it resets torch's thread count, and does not survive ``fork``.
"""

from __future__ import annotations

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch


def _find_openmp() -> Any:
    """Find ``GOMP_parallel`` in the runtime that torch is linked to. GNU's, LLVM's and Intel's have it."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes, parallel.restype = (
        (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint),
        None,
    )
    return parallel


_openmp = _find_openmp()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=1024, thread_name_prefix="mmopt_plugin")  # they start on demand


def _after_fork() -> None:
    """Forget the parent's threads. A child has none of them, and OpenMP would wait for them forever."""
    global _openmp
    _openmp = None
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def run_on_threads(function: Any, argument: int, count: int) -> None:
    """Call a C function on at least ``count`` threads at once. No Python runs, so nothing can raise."""
    if count == 1:
        function(argument)
    elif _openmp is not None:
        _openmp(function, argument, torch.get_num_threads(), 0)  # another team size would restart threads
    else:
        helpers = [_pool().submit(function, argument) for _ in range(1, count)]
        try:
            function(argument)
        finally:  # they hold addresses of tensors that the caller may free
            wait(helpers)
