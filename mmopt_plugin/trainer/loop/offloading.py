"""Moves the averages of a card's weights on the CPU, while the card trains on."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

_PIECE = 1 << 20  # elements that are widened to fp32 at once, and so stay in the cache
_SLABS, _SMALLEST_SLAB = 32, 1 << 12
_MOST_THREADS = 4  # more would only wait for the memory


class _Download(NamedTuple):
    """A run of one weight's elements, and its place in pinned memory."""

    weight: int
    start: int
    pinned: Tensor


class OffloadedAverages:
    """Copies the weights to pinned memory behind their step, where other threads average them."""

    def __init__(self, averages: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        self._averages, self._downloads = averages, list(_downloads(weights))
        self._threads = max(min((os.cpu_count() or 1) // torch.get_num_threads(), _MOST_THREADS), 1)
        self._pool = ThreadPoolExecutor(self._threads, thread_name_prefix="average")
        self._running: list[Future[None]] = []

    @property
    def is_busy(self) -> bool:
        return not all(job.done() for job in self._running)

    def start(self, weights: Sequence[Tensor], share: float) -> None:
        """Begin to move the averages this share of the way to the weights, once the last update has ended."""
        self.finish()
        for weight, start, pinned in self._downloads:
            pinned.copy_(weights[weight].reshape(-1)[start : start + len(pinned)], non_blocking=True)
        arrived = torch.cuda.Event(blocking=True)
        arrived.record()
        self._running = [
            self._pool.submit(self._add, self._downloads[thread :: self._threads], share, arrived)
            for thread in range(self._threads)
        ]

    def finish(self) -> None:
        while self._running:
            self._running.pop().result()

    def _add(self, downloads: list[_Download], share: float, arrived: Any) -> None:
        arrived.synchronize()
        for weight, start, pinned in downloads:
            average = self._averages[weight].view(-1)[start : start + len(pinned)]
            for old, new in zip(average.split(_PIECE), pinned.split(_PIECE), strict=True):
                old.lerp_(new.float(), share)


def _downloads(weights: Sequence[Tensor]) -> Iterator[_Download]:
    """Lay the weights end to end in pinned slabs. Their size is a power of two, as torch rounds up to one."""
    totals = Counter[torch.dtype]()
    for weight in weights:
        totals[weight.dtype] += weight.numel()
    for dtype, total in totals.items():
        size, free = 1 << max(total // _SLABS, _SMALLEST_SLAB).bit_length() - 1, torch.empty(0)
        for number, weight in enumerate(weights):
            start = 0
            while weight.dtype == dtype and start < weight.numel():
                free = free if len(free) else torch.empty(size, dtype=dtype, pin_memory=True)
                count = min(len(free), weight.numel() - start)
                yield _Download(number, start, free[:count])
                free, start = free[count:], start + count
