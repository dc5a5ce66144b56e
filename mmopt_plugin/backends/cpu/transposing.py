"""Transposes small matrices in registers. Elements keep their bits, whatever their type."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mmopt_plugin.backends.cpu.simd import LANES


def _vector_at(builder: Any, array: Any, kind: Any, stride: Any, number: int) -> Any:
    element = builder.gep(array, [builder.mul(stride, stride.type(number))])
    return builder.bitcast(element, ir.VectorType(ir.IntType(kind.dtype.bitwidth), LANES).as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, picks: Iterable[int]) -> Any:
    return builder.shuffle_vector(
        first, second, ir.Constant(ir.VectorType(ir.IntType(32), LANES), list(picks))
    )


@intrinsic
def transpose(
    _: Any, source: Any, source_stride: Any, loads: Any, target: Any, target_stride: Any, stores: Any
) -> Any:
    """Load the first rows of a square with ``LANES`` on a side, and store its first columns, in order."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = []
        for number in range(LANES):
            address = _vector_at(builder, args[0], source, args[1], number)
            row = cgutils.alloca_once_value(builder, address.type.pointee(None))
            with builder.if_then(builder.icmp_signed(">", args[2], args[2].type(number))):
                builder.store(builder.load(address, align=1), row)
            rows.append(builder.load(row))
        # Swap the two off-diagonal quarters of the square, then those of each quarter, and so on.
        for width in (8, 4, 2, 1):
            picks = [lane + (LANES - width) * bool(lane & width) for lane in range(LANES)]
            for upper in (number for number in range(LANES) if not number & width):
                pair = rows[upper], rows[upper + width]
                rows[upper] = _shuffle(builder, *pair, picks)
                rows[upper + width] = _shuffle(builder, *pair, (pick + width for pick in picks))
        for number, column in enumerate(rows):
            with builder.if_then(builder.icmp_signed(">", args[5], args[5].type(number))):
                builder.store(column, _vector_at(builder, args[3], target, args[4], number), align=1)
        return context.get_dummy_value()

    return types.none(source, types.int64, types.int64, target, types.int64, types.int64), emit


def _pick_from_three(builder: Any, vectors: Sequence[Any], picks: Sequence[int]) -> Any:
    two = _shuffle(builder, vectors[0], vectors[1], (pick % (2 * LANES) for pick in picks))
    lanes = (lane if pick < 2 * LANES else pick - LANES for lane, pick in enumerate(picks))
    return _shuffle(builder, two, vectors[2], lanes)


def _interleave_threes(builder: Any, vectors: Sequence[Any]) -> list[Any]:
    picks = [place % 3 * LANES + place // 3 for place in range(3 * LANES)]
    return [
        _pick_from_three(builder, vectors[first::3], picks[start : start + LANES])
        for first in range(3)
        for start in range(0, 3 * LANES, LANES)
    ]


def _deinterleave_threes(builder: Any, vectors: Sequence[Any]) -> list[Any]:
    return [
        _pick_from_three(builder, vectors[first : first + 3], range(offset, 3 * LANES, 3))
        for offset in range(3)
        for first in range(0, 9, 3)
    ]


def _on_nine_vectors(in_threes: Callable[[Any, Sequence[Any]], list[Any]]) -> Any:
    """Nine is three times three, so two rounds do it, with half the shuffles and stores of a whole square."""

    @intrinsic
    def function(_: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vectors = [
                builder.load(_vector_at(builder, args[0], source, args[1], n), align=1) for n in range(9)
            ]
            for number, vector in enumerate(in_threes(builder, in_threes(builder, vectors))):
                builder.store(vector, _vector_at(builder, args[2], target, args[3], number), align=1)
            return context.get_dummy_value()

        return types.none(source, types.int64, target, types.int64), emit

    return function


interleave_nine = _on_nine_vectors(_interleave_threes)  # the first lanes of all nine, then the second ones
deinterleave_nine = _on_nine_vectors(_deinterleave_threes)
