"""Pointers for compiled code, and the loads and stores that convert between stored formats and vectors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mmopt_plugin.backends.cpu.simd import (
    I32,
    IR_FLOATS,
    IR_WORDS,
    LANES,
    Floats,
    call_llvm,
    constant,
    lanes_below,
    vector_of,
)

# Numba has no half-precision types, so two integer types stand for them in pointers.
FP32, BF16, FP16, INT8, UINT8 = types.float32, types.uint16, types.int16, types.int8, types.uint8
NOTHING = types.int32  # for a state that the rule lacks
INT4 = types.uint32  # an index into it counts halves of bytes, and must be even

_BYTES = ir.VectorType(ir.IntType(8), LANES // 2)
_IN_MEMORY = {
    FP32: (ir.FloatType(), "f32", 4),
    BF16: (ir.IntType(16), "i16", 2),
    FP16: (ir.HalfType(), "f16", 2),
    INT8: (ir.IntType(8), "i8", 1),
    UINT8: (ir.IntType(8), "i8", 1),
}


@intrinsic
def pointer(_: Any, address: Any, example: Any) -> Any:
    """Make a pointer to elements of ``example``'s type from an address."""
    typed = types.CPointer(example)
    return typed(address, example), lambda c, builder, _, args: builder.inttoptr(
        args[0], c.get_value_type(typed)
    )


def _holds(element: Any) -> Any:
    @intrinsic
    def holds(_: Any, array: Any) -> Any:
        return types.boolean(array), lambda context, *_: context.get_constant(
            types.boolean, array.dtype == element
        )

    return holds


holds_fp32, holds_bf16, holds_fp16 = _holds(FP32), _holds(BF16), _holds(FP16)
holds_int8, holds_uint8, holds_int4, holds_nothing = map(_holds, (INT8, UINT8, INT4, NOTHING))


def _first(builder: Any, vector: Any, width: int, *, of: int) -> Any:
    """Make a vector of ``of`` lanes: the first ``width`` of this one, then zeros."""
    return builder.shuffle_vector(vector, vector.type(None), constant(min(lane, width) for lane in range(of)))


def _access(
    builder: Any, array: Any, args: Any, plain: Callable[..., Any], masked: Callable[..., Any]
) -> None:
    """Emit a plain or a masked load or store, by the count of elements.

    Rows of 4 and 8, as in LoRA, avoid masks, which stall the next row's load.
    """
    lane, suffix, size = _IN_MEMORY[array.dtype]
    element, count = builder.gep(args[0], [args[1]]), args[2]

    def address(width: int) -> Any:
        return builder.bitcast(element, ir.VectorType(lane, width).as_pointer())

    with contextlib.ExitStack() as remaining_cases:
        for test, width in ((">=", LANES), ("==", 4), ("==", 8)):
            fits = builder.icmp_signed(test, count, count.type(width))
            then, otherwise = remaining_cases.enter_context(
                builder.if_else(fits, likely=width == LANES or None)
            )
            with then:
                plain(address(width), width, size)
            remaining_cases.enter_context(otherwise)
        masked(f"v{LANES}{suffix}.p0", address(LANES), I32(size), lanes_below(builder, count))


def _access_nibbles(builder: Any, args: Any, plain: Callable[..., Any], masked: Callable[..., Any]) -> None:
    """Emit a plain or a masked load or store of 4-bit codes, of which a vector is half as many bytes."""
    address, count = builder.bitcast(_nibble_address(builder, *args[:2]), _BYTES.as_pointer()), args[2]
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, short):
        with whole:
            plain(address)
        with short:
            mask = builder.shuffle_vector(*[lanes_below(builder, count)] * 2, constant(range(0, LANES, 2)))
            masked(f"v{LANES // 2}i8.p0", address, I32(1), mask)


def _nibble_address(builder: Any, array: Any, index: Any) -> Any:
    return builder.gep(builder.bitcast(array, cgutils.voidptr_t), [builder.lshr(index, index.type(1))])


def _load_nibbles(builder: Any, args: Any) -> Any:
    """Load 4-bit codes as fp32.

    Each lane takes the word that has its code, and shifts the code to the top and back, with its sign.
    """
    slot = cgutils.alloca_once(builder, _BYTES)
    _access_nibbles(
        builder,
        args,
        lambda address: builder.store(builder.load(address, align=1), slot),
        lambda name, *rest: builder.store(
            call_llvm(builder, f"llvm.masked.load.{name}", _BYTES, *rest, _BYTES(None)), slot
        ),
    )
    words = builder.bitcast(builder.load(slot), ir.VectorType(I32, LANES // 8))
    words = builder.shuffle_vector(words, words, constant(lane // 8 for lane in range(LANES)))
    raised = builder.shl(words, constant(28 - 4 * (lane % 8) for lane in range(LANES)))
    return builder.sitofp(builder.ashr(raised, constant([28] * LANES)), IR_FLOATS)


def _store_nibbles(builder: Any, args: Any) -> None:
    """Store 4-bit codes. Each comes plus 8, which is positive, so that truncating rounds it down."""
    codes = builder.fptosi(args[3], IR_WORDS)
    pairs = builder.bitcast(
        builder.trunc(codes, vector_of(ir.IntType(8))), ir.VectorType(ir.IntType(16), LANES // 2)
    )
    packed = builder.trunc(builder.or_(pairs, builder.lshr(pairs, pairs.type([4] * (LANES // 2)))), _BYTES)
    packed = builder.xor(packed, _BYTES([0x88] * (LANES // 2)))
    _access_nibbles(
        builder,
        args,
        lambda address: builder.store(packed, address, align=1),
        lambda name, *rest: call_llvm(builder, f"llvm.masked.store.{name}", ir.VoidType(), packed, *rest),
    )


@intrinsic
def load(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Load up to ``count`` elements from ``index`` on, as fp32. The other lanes are 0, and are not read."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if array.dtype == NOTHING:
            return IR_FLOATS(None)
        if array.dtype == INT4:
            return _load_nibbles(builder, args)
        stored = vector_of(_IN_MEMORY[array.dtype][0])
        slot = cgutils.alloca_once(builder, stored)

        def plain(address: Any, width: int, size: int) -> None:
            builder.store(_first(builder, builder.load(address, align=size), width, of=LANES), slot)

        def masked(name: str, *operands: Any) -> None:
            builder.store(
                call_llvm(builder, f"llvm.masked.load.{name}", stored, *operands, stored(None)), slot
            )

        _access(builder, array, args, plain, masked)
        raw = builder.load(slot)
        if array.dtype == BF16:
            return builder.bitcast(
                builder.shl(builder.zext(raw, IR_WORDS), constant([16] * LANES)), IR_FLOATS
            )
        if array.dtype == FP16:
            return builder.fpext(raw, IR_FLOATS)
        if array.dtype == UINT8:
            return builder.sitofp(builder.zext(raw, IR_WORDS), IR_FLOATS)
        return builder.sitofp(raw, IR_FLOATS) if array.dtype == INT8 else raw

    return Floats(array, types.int64, types.int64), emit


@intrinsic
def store(_: Any, array: Any, index: Any, count: Any, values: Any) -> Any:
    """Store the first ``count`` lanes. fp16 rounds to nearest, the rest truncate, 4-bit codes come plus 8."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if array.dtype == INT4:
            _store_nibbles(builder, args)
        if array.dtype in (NOTHING, INT4):
            return context.get_dummy_value()
        raw, stored = args[3], vector_of(_IN_MEMORY[array.dtype][0])
        if array.dtype == BF16:
            raw = builder.trunc(builder.lshr(builder.bitcast(raw, IR_WORDS), constant([16] * LANES)), stored)
        elif array.dtype == FP16:
            raw = builder.fptrunc(raw, stored)
        elif array.dtype in (INT8, UINT8):
            raw = builder.trunc(builder.fptosi(raw, IR_WORDS), stored)

        def plain(address: Any, width: int, size: int) -> None:
            builder.store(_first(builder, raw, width, of=width), address, align=size)

        def masked(name: str, *operands: Any) -> None:
            call_llvm(builder, f"llvm.masked.store.{name}", ir.VoidType(), raw, *operands)

        _access(builder, array, args, plain, masked)
        return context.get_dummy_value()

    return types.none(array, types.int64, types.int64, Floats), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Ask for a line in the L2 cache. Any address will do: a prefetch never faults."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = _nibble_address(builder, *args) if array.dtype == INT4 else builder.gep(args[0], [args[1]])
        address = builder.bitcast(element, cgutils.voidptr_t)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))
        return context.get_dummy_value()

    return types.none(array, types.int64), emit


@intrinsic
def fetch_and_increment(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place = builder.inttoptr(args[0], ir.IntType(64).as_pointer())
        return builder.atomic_rmw("add", place, ir.IntType(64)(1), "monotonic")

    return types.int64(types.int64), emit


@intrinsic
def read_record(_: Any, address: Any, index: Any, example: Any) -> Any:
    """Read row ``index`` of a table of 8-byte numbers, as a named tuple like ``example``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        table = builder.inttoptr(args[0], context.get_value_type(example).as_pointer())
        return builder.load(builder.gep(table, [args[1]]))

    return example(types.int64, types.int64, example), emit
