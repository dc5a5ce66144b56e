"""Runs a function on several threads.

Numba's own pool is avoided: it resets torch's thread count, and does not survive ``fork``.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait


@functools.cache
def _pool() -> ThreadPoolExecutor:
    # Threads start on demand, so the limit only has to be out of the way.
    return ThreadPoolExecutor(max_workers=1024, thread_name_prefix="mmopt_plugin")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run_on_threads(work: Callable[[int], None], count: int) -> None:
    """Call ``work(0)`` to ``work(count - 1)`` at once, and return when all have ended."""
    helpers = [_pool().submit(work, thread) for thread in range(1, count)]
    try:
        work(0)
    finally:
        # Even on Ctrl-C: the helpers hold addresses of tensors that the caller may free.
        if helpers:
            wait(helpers)
    for helper in helpers:
        helper.result()
