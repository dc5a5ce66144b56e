"""Tells a lack of memory from other failures."""

from __future__ import annotations

import errno
import os

import torch

# torch has an exception class for CUDA's allocator alone. The CPU's, mmap and cuBLAS raise RuntimeError.
_WORDS = (
    os.strerror(errno.ENOMEM),
    "DefaultCPUAllocator",
    "bad_alloc",
    "out of memory",
    "_STATUS_ALLOC_FAILED",
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether an error, or one that led to it, is a lack of memory on a device or on the host."""
    while error is not None:
        if isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)):
            return True
        if isinstance(error, (OSError, RuntimeError)) and any(words in str(error) for words in _WORDS):
            return True
        error = error.__cause__ or error.__context__
    return False
