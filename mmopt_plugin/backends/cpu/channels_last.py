"""Lets the sweeps see a ``channels_last`` tensor in row-major order, through a copy of one row at a time.

Each output channel of a convolution is a matrix of input channels by positions in the kernel, and
``channels_last`` stores that matrix transposed. The copy stays in the cache, and the sweeps do exactly the
arithmetic that they do on a contiguous tensor.
"""

from __future__ import annotations

from typing import Any

from mmopt_plugin.backends.cpu.formats import Pointer, Tile, inline, stage
from mmopt_plugin.backends.cpu.pointers import prefetch, shifted
from mmopt_plugin.backends.cpu.simd import LANES
from mmopt_plugin.backends.cpu.transposing import deinterleave_nine, interleave_nine, transpose


@inline
def _copy_singly(
    stored: Pointer, copy: Pointer, start: int, stop: int, channels: int, positions: int, back: bool
) -> None:
    if start < stop:
        channel, position = divmod(start, positions)
        for index in range(start, stop):
            if back:
                stored[position * channels + channel] = copy[index]
            else:
                copy[index] = stored[position * channels + channel]
            position += 1
            if position == positions:
                channel, position = channel + 1, 0


@inline
def _copy_channels(
    stored: Pointer, copy: Pointer, first: int, end: int, channels: int, positions: int, back: bool
) -> None:
    """At least ``LANES`` of them. A first or last square that would be short overlaps its neighbour instead.

    With fewer positions than lanes, each vector of the copy runs on into the next channel's place. That
    channel is written later, and going back those lanes are dropped.
    """
    height = min(positions, LANES)
    for next_channel in range(first - first % LANES, end, LANES):
        channel = min(max(next_channel, first), end - LANES)
        for next_position in range(0, positions, LANES):
            position = min(next_position, positions - height)
            there, here = position * channels + channel, channel * positions + position
            if back:
                transpose(shifted(copy, here), positions, LANES, shifted(stored, there), channels, height)
            else:
                transpose(shifted(stored, there), channels, height, shifted(copy, here), positions, LANES)


@inline
def _copy_3x3_channels(
    stored: Pointer, copy: Pointer, first: int, end: int, channels: int, back: bool
) -> None:
    for next_channel in range(first - first % LANES, end, LANES):
        channel = min(max(next_channel, first), end - LANES)
        if back:
            deinterleave_nine(shifted(copy, 9 * channel), LANES, shifted(stored, channel), channels)
        else:
            interleave_nine(shifted(stored, channel), channels, shifted(copy, 9 * channel), LANES)


@stage
def _copy(
    stored: Pointer, copy: Pointer, start: int, stop: int, channels: int, positions: int, back: bool
) -> None:
    """The elements from ``start`` to ``stop`` in row-major order, and going back no others."""
    size = channels * positions
    for base in range(start // size * size, stop, size):
        there, here = shifted(stored, base), shifted(copy, base)
        low, high = max(start - base, 0), min(stop - base, size)
        first, end = (low + positions - 1) // positions, high // positions
        if end - first >= LANES:
            _copy_singly(there, here, low, first * positions, channels, positions, back)
            if positions == 9:
                _copy_3x3_channels(there, here, first, end, channels, back)
            else:
                _copy_channels(there, here, first, end, channels, positions, back)
            low = end * positions
        _copy_singly(there, here, low, high, channels, positions, back)


@inline
def _span(t: Tile, row: int) -> tuple[int, int]:
    return row * t.columns, min((row + 1) * t.columns, t.numel)


@inline
def _open_row(t: Tile, row: int, with_weight: bool) -> Tile:
    start, stop = _span(t, row)
    weight, grad, layout = t.weight, t.grad, t.layout
    if layout.weight_is_channels_last and with_weight:
        weight = shifted(layout.weight_copy, -start)
        _copy(t.weight, weight, start, stop, layout.channels, layout.positions, False)
    if layout.grad_is_channels_last:
        grad = shifted(layout.grad_copy, -start)
        _copy(t.grad, grad, start, stop, layout.channels, layout.positions, False)
    return Tile(weight, grad, *t[2:])


@inline
def _close_row(t: Tile, row: int) -> None:
    start, stop = _span(t, row)
    if t.layout.weight_is_channels_last:
        copy = shifted(t.layout.weight_copy, -start)
        _copy(t.weight, copy, start, stop, t.layout.channels, t.layout.positions, True)


@inline
def prefetch_row(t: Tile, index: int, with_weight: bool) -> None:
    """While an open row is computed on, let the memory bring in what the next one will copy."""
    ahead = index + t.columns + t.layout.channels * t.layout.positions
    if t.layout.weight_is_channels_last and with_weight:
        prefetch(t.weight, ahead)
    if t.layout.grad_is_channels_last:
        prefetch(t.grad, ahead)


@inline
def open_row(t: Tile, row: int, with_weight: bool) -> Tile:
    """The tile, in which this row of the gradient, and perhaps of the weight, is in row-major order."""
    return t


@inline
def close_row(t: Tile, row: int) -> None:
    """Call it after writing to the weight of an open row."""


# What a variant with a channels_last tensor has in place of the last two. The others need not compile it.
BINDINGS: dict[str, Any] = {"open_row": _open_row, "close_row": _close_row}
