"""CAME's kernels for the CPU. A matrix takes three passes, and any other tensor two.

A matrix's sums are a scalar and then vectors over its columns, each starting on a whole SIMD vector. Its
scratch holds the column factors of ``approx(R, C)`` and of ``approx(R', C')``, and then their row factors.
Until the gradient is known to be good, the new ``R`` waits in the place of its factors.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from mmopt_plugin.backends.cpu.common import agreeing_share, count_agreement, flag_bad_gradient
from mmopt_plugin.backends.cpu.formats import (
    Block,
    Floats,
    Tile,
    block_at,
    block_scale,
    buffer_state,
    commit_block,
    ema,
    f32,
    inline,
    load_state,
    no_extremes,
    store_weight,
)
from mmopt_plugin.backends.cpu.pointers import holds_fp32, load, prefetch, store
from mmopt_plugin.backends.cpu.simd import LANES, maximum, minimum, splat, sqrt, total, where
from mmopt_plugin.backends.rule import CameKernel
from mmopt_plugin.state.codes import TINY

CAUTIOUS = LIMITED = False  # bound anew for each variant
_LOOK_AHEAD = 1024  # elements


@inline
def _vector_starts(t: Tile) -> tuple[int, int, int, int]:
    """Return where the two vectors over the columns start, and the two over the rows."""
    pitch = (t.columns + LANES - 1) // LANES * LANES
    return LANES, LANES + pitch, LANES + 2 * pitch, LANES + 2 * pitch + t.rows


@inline
def _blocks_in_row(t: Tile) -> int:
    """Count the blocks in a row. A constant lets the compiler drop that loop, which speeds up short rows."""
    return 1 if holds_fp32(t.first.values) else t.blocks_per_row


@inline
def _look_ahead(t: Tile, stream: Any, index: int) -> None:
    """Prefetch a stream and the momentum, if that is coded.

    Decoding keeps a loop too busy to run far ahead of its loads. With fp32 state, this only slows it.
    """
    if not holds_fp32(t.first.values):
        prefetch(stream, index + _LOOK_AHEAD)
        prefetch(t.first.values, index + _LOOK_AHEAD)


@inline
def _root(statistic: Floats) -> Floats:
    return sqrt(maximum(statistic, TINY))


@inline
def _clip_divisor(t: Tile, h: Any, sum_of_squares: float) -> float:
    """Return what to divide the update by, for the clip and for the second moment's bias correction."""
    return max(1 / h.v_correction, math.sqrt(sum_of_squares / t.global_numel) / h.clip_threshold)


@inline
def _moved(t: Tile, h: Any, index: int, count: int, step: Floats, is_limited: bool) -> Floats:
    if is_limited:
        most = abs(h.lr) * h.step_limit
        step = maximum(minimum(step, most), -most)
    return load(t.weight, index, count) * (1 - h.lr * h.decay - h.fixed_decay) - step


@inline
def _accumulate(t: Tile, index: int, values: Floats) -> None:
    store(t.partial, index, LANES, load(t.partial, index, LANES) + values)


def _measure_gradient(t: Tile, h: Any) -> None:
    """Compute the new ``R``, and sum ``g²`` and ``g² / R`` by column."""
    first, second, new_rows, _ = _vector_starts(t)
    row_statistic, eps1, per_column = t.small[0], f32(h.eps1), f32(1 / t.columns)
    row_total = 0.0
    for row in range(t.first_row, t.end_row):
        start, squares = row * t.columns, splat(0)
        for j in range(0, t.columns, LANES):
            g = load(t.grad, start + j, t.columns - j)
            squares += g * g
        statistic = ema(row_statistic[row], total(squares) * per_column + eps1, h.one_minus_beta2)
        t.scratch[new_rows + row] = statistic
        row_total += statistic
        inverse = f32(1) / max(statistic, f32(TINY))
        for j in range(0, t.columns, LANES):
            prefetch(t.grad, start + t.columns + j)  # this row is in the cache: keep the memory busy
            g = load(t.grad, start + j, t.columns - j)
            _accumulate(t, first + j, g * g)
            _accumulate(t, second + j, g * g * inverse)
    t.partial[0] = row_total


@inline
def _column_statistic(t: Tile, old: Any, j: int, one_minus_beta: float, eps: float) -> Floats:
    means = load(t.sums, LANES + j, LANES) / t.global_rows
    return ema(load(old, j, t.columns - j), means + eps, one_minus_beta)


@inline
def _column_factor(t: Tile, statistic: Floats) -> Floats:
    return math.sqrt(t.sums[0] / t.global_rows) / _root(statistic)


def _factor_gradient(t: Tile, h: Any) -> None:
    first, second, _, _ = _vector_starts(t)
    column_statistic = t.small[1]
    energy = splat(t.sums[0]) * 0  # a NaN or inf in any sum ends up in here
    for j in range(0, t.columns, LANES):
        factor = _column_factor(t, _column_statistic(t, column_statistic, j, h.one_minus_beta2, h.eps1))
        store(t.scratch, first + j, LANES, factor)
        norm = sqrt(load(t.sums, second + j, LANES)) * factor
        energy += norm * norm + load(t.sums, first + j, LANES) * 0
    t.outcome[0] = not math.isfinite(total(energy))
    if t.outcome[0]:
        return
    divisor = _clip_divisor(t, h, total(energy))
    for j in range(0, t.columns, LANES):
        store(t.scratch, first + j, LANES, load(t.scratch, first + j, LANES) / divisor)
        statistic = _column_statistic(t, column_statistic, j, h.one_minus_beta2, h.eps1)
        store(column_statistic, j, t.columns - j, statistic)


@inline
def _update_and_momentum(
    t: Tile, h: Any, b: Block, index: int, column: int, row_factor: float, scale: Any
) -> tuple[Floats, Floats]:
    u = load(t.grad, index, b.stop - index) * row_factor * load(t.scratch, LANES + column, LANES)
    return u, ema(load_state(t.first, b, index, scale), u, h.one_minus_beta1)


def _measure_residual(t: Tile, h: Any) -> None:
    """Advance the momentum, and sum its squared residual by row and by column.

    Coded momentum is not stored yet: the step needs it unquantised, so the last pass recomputes it.
    """
    if t.outcome[0]:
        return
    first, second, row_factors, confidences = _vector_starts(t)
    counts = splat(0), splat(0)
    row_statistic, row_residual = t.small[0], t.small[2]
    for row in range(t.first_row, t.end_row, LANES):
        statistic = load(t.scratch, row_factors + row, t.end_row - row)
        store(row_statistic, row, t.end_row - row, statistic)
        store(t.scratch, row_factors + row, t.end_row - row, 1 / _root(statistic))

    for row in range(t.first_row, t.end_row):
        row_factor, squares = t.scratch[row_factors + row], splat(0)
        for part in range(_blocks_in_row(t)):
            b = block_at(t, row, part)
            scale = block_scale(t.first, b)
            for i in range(b.start, b.stop, LANES):
                n, j = b.stop - i, i - row * t.columns
                _look_ahead(t, t.grad, i)
                u, m = _update_and_momentum(t, h, b, i, j, row_factor, scale)
                if holds_fp32(t.first.values):
                    store(t.first.values, i, n, m)
                if CAUTIOUS:
                    counts = count_agreement(counts, m, load(t.grad, i, n))
                residual = (u - m) * (u - m)
                squares += residual
                _accumulate(t, first + j, residual)
        t.scratch[confidences + row] = total(squares)

    row_totals = splat(0)
    for row in range(t.first_row, t.end_row, LANES):
        n = t.end_row - row
        means = load(t.scratch, confidences + row, n) / t.columns + h.eps2
        store(row_residual, row, n, ema(load(row_residual, row, n), means, h.one_minus_beta3))
        statistic = load(row_residual, row, n)  # 0 beyond the last row
        store(t.scratch, confidences + row, n, 1 / _root(statistic))
        row_totals += statistic
    t.partial[0] = total(row_totals)
    if CAUTIOUS:
        t.partial[second], t.partial[second + 1] = total(counts[0]), total(counts[1])


def _factor_residual(t: Tile, h: Any) -> None:
    if t.outcome[0]:
        return
    second, column_residual = _vector_starts(t)[1], t.small[3]
    for j in range(0, t.columns, LANES):
        statistic = _column_statistic(t, column_residual, j, h.one_minus_beta3, h.eps2)
        store(column_residual, j, t.columns - j, statistic)
        store(t.scratch, second + j, t.columns - j, _column_factor(t, statistic))


def _descend(t: Tile, h: Any) -> None:
    if t.outcome[0]:
        return
    _, second, row_factors, confidences = _vector_starts(t)
    lr = h.lr * h.m_correction * h.residual_correction
    if CAUTIOUS:
        lr /= agreeing_share(t, second)
    for row in range(t.first_row, t.end_row):
        row_factor, confidence = t.scratch[row_factors + row], t.scratch[confidences + row]
        for part in range(_blocks_in_row(t)):
            b = block_at(t, row, part)
            scale, extremes = block_scale(t.first, b), no_extremes()
            for i in range(b.start, b.stop, LANES):
                n, j = b.stop - i, i - row * t.columns
                _look_ahead(t, t.weight, i)
                if holds_fp32(t.first.values):
                    m = load(t.first.values, i, n)
                else:
                    _, m = _update_and_momentum(t, h, b, i, j, row_factor, scale)
                    extremes = buffer_state(t.first, b, i, m, extremes)
                if lr != 0:
                    update = m * confidence * load(t.scratch, second + j, LANES)
                    if CAUTIOUS:
                        update = where(m * load(t.grad, i, n) > 0, update, 0.0)
                    store_weight(t, i, n, _moved(t, h, i, n, lr * update, LIMITED))
            commit_block(t, t.first, b, extremes, not CAUTIOUS)


@inline
def _normalised(t: Tile, h: Any, index: int, count: int) -> tuple[Floats, Floats]:
    g = load(t.grad, index, count)
    v = ema(load(t.second.values, index, count), g * g + h.eps1, h.one_minus_beta2)
    return g / _root(v), v


def _measure_unfactored(t: Tile, h: Any) -> None:
    energy = 0.0
    for row in range(t.first_row, t.end_row):
        b, squares = block_at(t, row, 0), splat(0)
        for i in range(b.start, b.stop, LANES):
            u, v = _normalised(t, h, i, b.stop - i)
            squares += u * u + v * 0
        energy += total(squares)
    t.partial[0] = energy


def _update_unfactored(t: Tile, h: Any) -> None:
    """Advance both moments, and move the weight. A cautious step leaves that to another pass."""
    if t.outcome[0]:
        return
    lr = h.lr * h.m_correction
    clip, counts = 1 / _clip_divisor(t, h, t.sums[0]), (splat(0), splat(0))
    for row in range(t.first_row, t.end_row):
        b = block_at(t, row, 0)
        for i in range(b.start, b.stop, LANES):
            n = b.stop - i
            u, v = _normalised(t, h, i, n)
            m = ema(load(t.first.values, i, n), u * clip, h.one_minus_beta1)
            store(t.second.values, i, n, v)
            store(t.first.values, i, n, m)
            if CAUTIOUS:
                counts = count_agreement(counts, m, load(t.grad, i, n))
            elif lr != 0:
                store_weight(t, i, n, _moved(t, h, i, n, lr * m, LIMITED))
    t.partial[0], t.partial[1] = total(counts[0]), total(counts[1])


def _decide_cautious_lr(t: Tile, h: Any) -> None:
    t.scratch[0] = h.lr * h.m_correction / agreeing_share(t, 0)


def _descend_unfactored(t: Tile, h: Any) -> None:
    if t.outcome[0] or h.lr == 0:
        return
    lr = t.scratch[0]
    for row in range(t.first_row, t.end_row):
        b = block_at(t, row, 0)
        for i in range(b.start, b.stop, LANES):
            n = b.stop - i
            m = load(t.first.values, i, n)
            update = where(m * load(t.grad, i, n) > 0, m, 0.0)
            store_weight(t, i, n, _moved(t, h, i, n, lr * update, LIMITED))


def specialise(kernel: CameKernel) -> tuple[tuple[Callable[..., None], ...], dict[str, Any]]:
    """Return the kernel's passes and decisions in order, and the values of this module's constants."""
    constants = {"CAUTIOUS": kernel.cautious, "LIMITED": kernel.limited}
    if kernel.factored:
        return (_measure_gradient, _factor_gradient, _measure_residual, _factor_residual, _descend), constants
    masking = (_decide_cautious_lr, _descend_unfactored) if kernel.cautious else ()
    return (_measure_unfactored, flag_bad_gradient, _update_unfactored, *masking), constants
