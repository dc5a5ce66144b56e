"""The full-size temporaries of one reference step, which its weights take in turn."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from mmopt_plugin.state import rounding
from mmopt_plugin.state.rounding import LINE
from mmopt_plugin.state.spec import Shape, arithmetic_dtype

_LEAST_ROUNDED = 1 << 20


class Workspace:
    """The temporaries that the weights of a batch share.

    Reusing memory saves the CPU its page faults. Rounding weights together saves a GPU its launches.
    """

    def __init__(self, largest: int, weight_dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = arithmetic_dtype(weight_dtype), device
        if weight_dtype != self._dtype:  # so that small tensors are rounded together with a large one
            largest = max(largest + largest // 8, _LEAST_ROUNDED)
        self._lines = rounding.lines_covering(LINE - 1, largest)
        self._buffers: dict[int, Tensor] = {}
        self._views: dict[tuple[int, Shape], Tensor] = {}
        self._widened: Tensor | None = None
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._runs: list[tuple[int, int]] = []
        self._addresses: set[int] = set()
        self._used_lines = 0

    def temporary(self, number: int, shape: Shape) -> Tensor:
        """Return temporary 0 or 1. It lasts until the next weight's turn, or until ``flush``."""
        if (number, shape) not in self._views:
            if number not in self._buffers:
                self._buffers[number] = self._allocate()
            self._views[number, shape] = _view(self._buffers[number], shape, 0)
        return self._views[number, shape]

    def make_room(self, weight: Tensor) -> None:
        """Flush if this weight would not fit. Call it before the weight's turn, and so before ``widen``."""
        is_full = self._used_lines + rounding.lines_covering(LINE - 1, weight.numel()) > self._lines
        if is_full or (weight.data_ptr() in self._addresses and not weight.is_meta):
            self.flush()

    def widen(self, weight: Tensor, counter: int) -> Tensor:
        """Return an fp32 copy to update in place. ``flush`` rounds it into the weight."""
        if self._widened is None:
            self._widened = self._allocate()
        values = _view(self._widened, weight.shape, self._used_lines * LINE + counter % LINE).copy_(weight)
        self._waiting.append((weight, values))
        self._runs.append((counter, rounding.lines_covering(counter, weight.numel())))
        self._addresses.add(weight.data_ptr())
        self._used_lines += self._runs[-1][1]
        return values

    def flush(self) -> None:
        if self._widened is None:
            return
        weights, values = map(list, zip(*self._waiting, strict=True))
        shape = self._used_lines, LINE
        words, spare = (self.temporary(number, shape).view(torch.int32) for number in range(2))
        rounding.high_words(self._runs, words, spare)
        rounding.round_stochastically(_view(self._widened, shape, 0), weights[0].dtype, words, spare)
        for weight, rounded in zip(weights, values, strict=True):
            weight.copy_(rounded)
        self._widened, self._waiting, self._runs, self._addresses, self._used_lines = None, [], [], set(), 0

    def _allocate(self) -> Tensor:
        return torch.empty(self._lines * LINE, dtype=self._dtype, device=self._device)


def _view(buffer: Tensor, shape: Shape, offset: int) -> Tensor:
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return buffer.as_strided(shape, strides, offset)
