"""CAME's kernels in Triton. A matrix takes three passes, and any other tensor two.

Sums are laid out as in the CPU kernels. A matrix's scratch holds the column factors of ``approx(R, C)``
and of ``approx(R', C')``, and then the new ``R``. Its small states are ``R``, ``C``, ``R'`` and ``C'``.
"""

import triton
import triton.language as tl

from mmopt_plugin.backends.rule import CameKernel
from mmopt_plugin.backends.triton.common import agreeing_share, count_agreement, flag_bad_gradient
from mmopt_plugin.backends.triton.formats import (
    FULL_WIDTH,
    PITCH,
    TINY,
    Chunk,
    Launch,
    Tile,
    block_scales,
    chunk_at,
    chunk_of_zeros,
    ema,
    folded,
    is_finite,
    load,
    load_grad,
    load_state,
    load_weight,
    masked_unless,
    steps,
    store_weight,
)
from mmopt_plugin.backends.triton.last_pass import rewrite_tile

TALLEST = 8  # the greatest height of a pass


@triton.jit
def _pitch(t: Tile) -> tl.tensor:
    return (t.columns + PITCH - 1) // PITCH * PITCH


@triton.jit
def _rsqrt(statistic: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.maximum(statistic, TINY))


@triton.jit
def _clip_divisor(t: Tile, h: tl.tuple, sum_of_squares: tl.tensor) -> tl.tensor:
    """Return what to divide the update by, for the clip and for the second moment's bias correction."""
    return tl.maximum(tl.sqrt(sum_of_squares / t.global_numel) / h.clip_threshold, 1 / h.v_correction)


@triton.jit
def _moved(t: Tile, h: tl.tuple, c: Chunk, step: tl.tensor) -> tl.tensor:
    most, decay_factor = tl.abs(h.lr) * h.step_limit, 1 - h.lr * h.decay - h.fixed_decay
    return load_weight(t, c) * decay_factor - tl.maximum(tl.minimum(step, most), -most)


@triton.jit
def _add_to_columns(t: Tile, sums: tl.tensor, row: tl.tensor, c: Chunk, values: tl.tensor) -> None:
    so_far = tl.load(sums + c.columns, masked_unless(row > t.first_row, c.has_column), other=0.0)
    added = so_far + tl.sum(values, axis=0)
    if values.shape[1] < FULL_WIDTH:
        tl.debug_barrier()
    tl.store(sums + c.columns, added, c.has_column)


@triton.jit
def _row_terms(values: tl.tensor) -> tl.tensor:
    """Return terms of the rows' sums. In a tall and wide chunk, each thread adds up its four neighbours."""
    if values.shape[0] >= 4 and values.shape[1] >= FULL_WIDTH:
        values = tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 4, 4)), axis=2)
    return values


@triton.jit
def _row_statistic(
    t: Tile, old: tl.tensor, row: tl.tensor, squares: tl.tensor, one_minus_beta: tl.tensor, eps: tl.tensor
) -> tl.tensor:
    """Advance the running mean of each row's squares. It is 0 beyond the tile's last row."""
    rows = row + t.row_lanes
    means = tl.sum(squares, axis=1) / t.columns + eps
    return tl.where(
        rows < t.end_row, ema(tl.load(old + rows, rows < t.end_row, other=0.0), means, one_minus_beta), 0.0
    )


@triton.jit
def _column_statistic(
    t: Tile, old: tl.tensor, columns: tl.tensor, one_minus_beta: tl.tensor, eps: tl.tensor
) -> tl.tuple:
    """Advance the running mean of each column's squares, and return it with its factor in ``approx``."""
    means = tl.load(t.sums + PITCH + columns, columns < t.columns, other=0.0) / t.global_rows + eps
    statistic = ema(tl.load(old + columns, columns < t.columns, other=0.0), means, one_minus_beta)
    return statistic, tl.sqrt(tl.load(t.sums) / t.global_rows) * _rsqrt(statistic)


@triton.jit
def _measure_gradient(t: Tile, h: tl.tuple, CAUTIOUS: tl.constexpr) -> None:
    one_minus_beta2, eps1, pitch = h.one_minus_beta2, h.eps1, _pitch(t)
    row_totals = tl.full(t.row_lanes.shape, 0.0, tl.float32)
    for row in steps(t.first_row, t.end_row, t.row_lanes.shape[0]):
        squares = chunk_of_zeros(t)
        for column in steps(0, t.columns, t.column_lanes.shape[0]):
            g = load_grad(t, chunk_at(t, row, column, t.columns))
            squares += g * g
        statistic = _row_statistic(t, t.small_0, row, squares, one_minus_beta2, eps1)
        tl.store(t.scratch + PITCH + 2 * pitch + row + t.row_lanes, statistic, row + t.row_lanes < t.end_row)
        row_totals += statistic
        inverse = 1 / tl.maximum(statistic, TINY)
        for column in steps(0, t.columns, t.column_lanes.shape[0]):
            c = chunk_at(t, row, column, t.columns)
            g = load_grad(t, c)
            _add_to_columns(t, t.partial + PITCH, row, c, g * g)
            _add_to_columns(t, t.partial + PITCH + pitch, row, c, g * g * inverse[:, None])
        tl.debug_barrier()
    tl.store(t.partial, tl.sum(row_totals))


@triton.jit
def _factor_gradient(t: Tile, h: tl.tuple, CAUTIOUS: tl.constexpr) -> None:
    one_minus_beta2, eps1 = h.one_minus_beta2, h.eps1
    energies = tl.full(t.column_lanes.shape, 0.0, tl.float32)
    for column in steps(0, t.columns, t.column_lanes.shape[0]):
        columns = column + t.column_lanes
        statistic, factor = _column_statistic(t, t.small_1, columns, one_minus_beta2, eps1)
        norm = tl.sqrt(tl.load(t.sums + PITCH + _pitch(t) + columns, columns < t.columns, other=0.0)) * factor
        energies += norm * norm + statistic * 0  # a NaN or inf in any sum ends up in here
    energy = tl.sum(energies)
    tl.store(t.outcome, tl.where(is_finite(energy), 0.0, 1.0))
    if is_finite(energy):
        divisor = _clip_divisor(t, h, energy)
        for column in steps(0, t.columns, t.column_lanes.shape[0]):
            columns = column + t.column_lanes
            statistic, factor = _column_statistic(t, t.small_1, columns, one_minus_beta2, eps1)
            tl.debug_barrier()
            tl.store(t.small_1 + columns, statistic, columns < t.columns)
            tl.store(t.scratch + PITCH + columns, factor / divisor, columns < t.columns)


@triton.jit
def _update_and_momentum(t: Tile, c: Chunk, scales: tl.tuple, one_minus_beta1: tl.tensor) -> tl.tuple:
    row_factor = _rsqrt(tl.load(t.scratch + PITCH + 2 * _pitch(t) + c.rows, c.has_row, other=1.0))
    column_factor = tl.load(t.scratch + PITCH + c.columns, c.has_column, other=0.0)
    u = load_grad(t, c) * row_factor[:, None] * column_factor[None, :]
    return u, ema(load_state(t, t.state_0, c, scales), u, one_minus_beta1)


@triton.jit
def _measure_residual(t: Tile, h: tl.tuple, CAUTIOUS: tl.constexpr) -> None:
    """Advance the momentum, and sum its squared residual by row and by column.

    8-bit momentum is not stored yet: the step needs it unquantised, so the last pass recomputes it.
    """
    if tl.load(t.outcome) == 0:
        one_minus_beta1, one_minus_beta3, eps2 = h.one_minus_beta1, h.one_minus_beta3, h.eps2
        counts = folded(chunk_of_zeros(t)), folded(chunk_of_zeros(t))
        row_totals = tl.full(t.row_lanes.shape, 0.0, tl.float32)
        for row in steps(t.first_row, t.end_row, t.row_lanes.shape[0]):
            squares = _row_terms(chunk_of_zeros(t))
            for start in steps(0, t.columns, t.block):
                stop = tl.minimum(start + t.block, t.columns)
                scales = block_scales(t, t.state_0, t.scales_0, row, start)
                for column in steps(start, stop, t.column_lanes.shape[0]):
                    c = chunk_at(t, row, column, stop)
                    u, m = _update_and_momentum(t, c, scales, one_minus_beta1)
                    if t.state_0.dtype.element_ty == tl.float32:
                        tl.store(t.state_0 + c.base + c.offset, m, c.mask)
                    if CAUTIOUS:
                        counts = count_agreement(counts, m, load_grad(t, c))
                    squares += _row_terms((u - m) * (u - m))
                    _add_to_columns(t, t.partial + PITCH, row, c, (u - m) * (u - m))
            statistic = _row_statistic(t, t.small_2, row, squares, one_minus_beta3, eps2)
            row_totals += statistic
            rows = row + t.row_lanes
            new_rows = tl.load(t.scratch + PITCH + 2 * _pitch(t) + rows, rows < t.end_row)
            tl.debug_barrier()
            tl.store(t.small_0 + rows, new_rows, rows < t.end_row)
            tl.store(t.small_2 + rows, statistic, rows < t.end_row)
        tl.store(t.partial, tl.sum(row_totals))
        if CAUTIOUS:
            tl.store(t.partial + PITCH + _pitch(t), tl.sum(counts[0]))
            tl.store(t.partial + PITCH + _pitch(t) + 1, tl.sum(counts[1]))


@triton.jit
def _factor_residual(t: Tile, h: tl.tuple, CAUTIOUS: tl.constexpr) -> None:
    if tl.load(t.outcome) == 0:
        one_minus_beta3, eps2 = h.one_minus_beta3, h.eps2
        for column in steps(0, t.columns, t.column_lanes.shape[0]):
            columns = column + t.column_lanes
            statistic, factor = _column_statistic(t, t.small_3, columns, one_minus_beta3, eps2)
            tl.debug_barrier()
            tl.store(t.small_3 + columns, statistic, columns < t.columns)
            tl.store(t.scratch + PITCH + _pitch(t) + columns, factor, columns < t.columns)


@triton.jit
def _advance(t: Tile, context: tl.tuple, c: Chunk, scales: tl.tuple, CAUTIOUS: tl.constexpr) -> tl.tuple:
    h, lr = context
    if t.state_0.dtype.element_ty == tl.float32:
        m = load(t.state_0, c)
    else:
        m = _update_and_momentum(t, c, scales[0], h.one_minus_beta1)[1]
    row_factor = _rsqrt(tl.load(t.small_2 + c.rows, c.has_row, other=1.0))
    column_factor = tl.load(t.scratch + PITCH + _pitch(t) + c.columns, c.has_column, other=0.0)
    update = m * row_factor[:, None] * column_factor[None, :]
    if CAUTIOUS:
        update = tl.where(m * load_grad(t, c) > 0, update, 0.0)
    return m, m, _moved(t, h, c, lr * update), 0.0


@triton.jit
def _descend(t: Tile, h: tl.tuple, CAUTIOUS: tl.constexpr) -> None:
    if tl.load(t.outcome) == 0:
        lr = h.lr * h.m_correction * h.residual_correction
        if CAUTIOUS:
            lr /= agreeing_share(t.sums + PITCH + _pitch(t))
        rewrite_tile(t, (h, lr), _advance, CAUTIOUS, lr != 0, False, not CAUTIOUS)


@triton.jit
def _normalised(t: Tile, h: tl.tuple, c: Chunk) -> tl.tuple:
    g = load_grad(t, c)
    v = ema(load(t.state_1, c), g * g + h.eps1, h.one_minus_beta2)
    return g * _rsqrt(v), v


@triton.jit
def _measure_unfactored(t: Tile, h: tl.tuple, CAUTIOUS: tl.constexpr) -> None:
    squares = chunk_of_zeros(t)
    for row in steps(t.first_row, t.end_row, t.row_lanes.shape[0]):
        for column in steps(0, t.columns, t.column_lanes.shape[0]):
            u, v = _normalised(t, h, chunk_at(t, row, column, t.columns))
            squares += u * u + v * 0
    tl.store(t.partial, tl.sum(squares))


@triton.jit
def _decide_clip(t: Tile, h: tl.tuple, CAUTIOUS: tl.constexpr) -> None:
    flag_bad_gradient(t, h, False)
    tl.store(t.scratch, 1 / _clip_divisor(t, h, tl.load(t.sums)))


@triton.jit
def _update_unfactored(t: Tile, h: tl.tuple, CAUTIOUS: tl.constexpr) -> None:
    """Advance both moments, and move the weight. A cautious step leaves that to another pass."""
    if tl.load(t.outcome) == 0:
        lr, clip = h.lr * h.m_correction, tl.load(t.scratch)
        counts = folded(chunk_of_zeros(t)), folded(chunk_of_zeros(t))
        for row in steps(t.first_row, t.end_row, t.row_lanes.shape[0]):
            for column in steps(0, t.columns, t.column_lanes.shape[0]):
                c = chunk_at(t, row, column, t.columns)
                u, v = _normalised(t, h, c)
                m = ema(load(t.state_0, c), u * clip, h.one_minus_beta1)
                if CAUTIOUS:  # before any store, so that the compiler reuses the gradient that it has loaded
                    counts = count_agreement(counts, m, load_grad(t, c))
                else:
                    store_weight(t, c, _moved(t, h, c, lr * m), lr != 0)
                tl.store(t.state_1 + c.base + c.offset, v, c.mask)
                tl.store(t.state_0 + c.base + c.offset, m, c.mask)
        if CAUTIOUS:
            tl.store(t.partial, tl.sum(counts[0]))
            tl.store(t.partial + 1, tl.sum(counts[1]))


@triton.jit
def _decide_cautious_lr(t: Tile, h: tl.tuple, CAUTIOUS: tl.constexpr) -> None:
    tl.store(t.scratch, h.lr * h.m_correction / agreeing_share(t.sums))


@triton.jit
def _descend_unfactored(t: Tile, h: tl.tuple, CAUTIOUS: tl.constexpr) -> None:
    if tl.load(t.outcome) == 0:
        lr = tl.load(t.scratch)
        for row in steps(t.first_row, t.end_row, t.row_lanes.shape[0]):
            for column in steps(0, t.columns, t.column_lanes.shape[0]):
                c = chunk_at(t, row, column, t.columns)
                m = load(t.state_0, c)
                update = tl.where(m * load_grad(t, c) > 0, m, 0.0)
                store_weight(t, c, _moved(t, h, c, lr * update), h.lr != 0)


def launches(kernel: CameKernel, is_coded: bool) -> list[Launch]:
    """Return the passes and decisions in order. Those that ignore ``CAUTIOUS`` get False, to compile once."""
    cautious = kernel.cautious
    if not kernel.factored:
        plain = [Launch(_measure_unfactored), Launch(_decide_clip), Launch(_update_unfactored, cautious)]
        return [*plain, Launch(_decide_cautious_lr), Launch(_descend_unfactored)] if cautious else plain
    # Column sums go through memory once for each chunk, so taller ones save trips.
    return [
        Launch(_measure_gradient, height=TALLEST),
        Launch(_factor_gradient),
        Launch(_measure_residual, cautious, height=4),
        Launch(_factor_residual),
        Launch(_descend, cautious, height=1 if is_coded else 2),
    ]
