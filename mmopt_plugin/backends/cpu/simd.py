"""A vector of 16 lanes for Numba, which LLVM maps onto whatever registers the CPU has.

Left to itself, LLVM only vectorises a sum under ``fastmath``, and then picks the vector or the scalar loop by
how close two buffers lie. The order of additions, and so the last bit, would depend on the allocator.
Explicit vectors keep IEEE arithmetic in a fixed order: replicas and resumed runs agree to the bit.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from mmopt_plugin.backends.param_info import PITCH

LANES = PITCH

# Numba has no half-precision types, so two integer types stand for them in pointers.
FP32, BF16, FP16, INT8, UINT8 = types.float32, types.uint16, types.int16, types.int8, types.uint8
NOTHING = types.int32  # for a state that the rule lacks
INT4 = types.uint32  # an index into it counts halves of bytes, and must be even

_I32 = ir.IntType(32)
_BYTES = ir.VectorType(ir.IntType(8), LANES // 2)
_IN_MEMORY = {
    FP32: (ir.FloatType(), "f32", 4),
    BF16: (ir.IntType(16), "i16", 2),
    FP16: (ir.HalfType(), "f16", 2),
    INT8: (ir.IntType(8), "i8", 1),
    UINT8: (ir.IntType(8), "i8", 1),
}


class Vector(types.Type):
    def __init__(self, lane: Any) -> None:
        self.lane = lane
        super().__init__(name=f"Vector({lane})")


Floats, Words, Mask = Vector(types.float32), Vector(types.uint32), Vector(types.boolean)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, _of(manager.lookup(vector.lane).get_value_type()))


def _of(lane: Any) -> Any:
    return ir.VectorType(lane, LANES)


def _lanes(values: Any) -> Any:
    values = list(values)
    return ir.Constant(ir.VectorType(_I32, len(values)), values)


def _splat(builder: Any, scalar: Any) -> Any:
    blank = ir.Constant(_of(scalar.type), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(blank, scalar, _I32(0)), blank, _lanes([0] * LANES))


def _as(vector: Vector, context: Any, builder: Any, value: Any, given: Any) -> Any:
    return value if given == vector else _splat(builder, context.cast(builder, value, given, vector.lane))


def _call(builder: Any, name: str, returns: Any, *args: Any) -> Any:
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _define(
    operations: list[Any], emit: dict[Vector, Callable[..., Any]], result: Vector | None = None
) -> None:
    """Give vectors a binary operator. A scalar on either side is rounded to the lane type and broadcast."""

    def vector_among(left: Any, right: Any) -> Any:
        vector = left if isinstance(left, Vector) else right
        fits = all(side == vector or isinstance(side, types.Number) for side in (left, right))
        return vector if vector in emit and fits else None

    def typer(left, right):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202 (Numba binds this signature)
        vector = vector_among(left, right)
        return None if vector is None else result or vector

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = vector_among(*signature.args)
        sides = (_as(vector, context, builder, *side) for side in zip(args, signature.args, strict=True))
        return emit[vector](builder, *sides)

    for operation in operations:
        type_callable(operation)(lambda context: typer)
        for sides in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(operation, *sides)(lower)


_B = ir.IRBuilder
_define([operator.add, operator.iadd], {Floats: _B.fadd, Words: _B.add})
_define([operator.sub, operator.isub], {Floats: _B.fsub, Words: _B.sub})
_define([operator.mul, operator.imul], {Floats: _B.fmul, Words: _B.mul})
_define([operator.truediv], {Floats: _B.fdiv})
_define([operator.and_], {Words: _B.and_})
_define([operator.or_], {Words: _B.or_})
_define([operator.xor], {Words: _B.xor})
_define([operator.rshift], {Words: _B.lshr})
for _operation, _symbol in ((operator.lt, "<"), (operator.gt, ">"), (operator.eq, "==")):
    _define([_operation], {Floats: lambda b, x, y, s=_symbol: b.fcmp_ordered(s, x, y)}, Mask)


type_callable(operator.neg)(lambda context: lambda values: Floats if values == Floats else None)
lower_builtin(operator.neg, Vector)(lambda context, builder, signature, args: builder.fneg(args[0]))


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return Floats(value), lambda context, builder, signature, args: _as(
        Floats, context, builder, args[0], value
    )


@intrinsic
def count_from(_: Any, start: Any) -> Any:
    """``start``, ``start + 1`` and so on, modulo 2³²."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.add(_as(Words, context, builder, args[0], start), _lanes(range(LANES)))

    return Words(start), emit


@intrinsic
def where(_: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sides = (_as(Floats, context, builder, *side) for side in ((args[1], chosen), (args[2], otherwise)))
        return builder.select(args[0], *sides)

    return Floats(mask, chosen, otherwise), emit


def _unary(argument: Any, result: Any, emit: Callable[[Any, Any], Any]) -> Any:
    @intrinsic
    def function(_: Any, vector: Any) -> Any:
        return result(argument), lambda context, builder, signature, args: emit(builder, args[0])

    return function


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine the lanes in a fixed tree."""
    width = LANES
    while width := width // 2:
        halves = (_lanes(range(at, at + width)) for at in (0, width))
        vector = combine(*[builder.shuffle_vector(vector, vector, half) for half in halves])
    return builder.extract_element(vector, _I32(0))


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _smaller(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _every(builder: Any, mask: Any) -> Any:
    """Tells the compiler to expect True."""
    holds = _call(builder, f"llvm.vector.reduce.and.v{LANES}i1", ir.IntType(1), mask)
    return _call(builder, "llvm.expect.i1", holds.type, holds, holds.type(1))


def minimum(left: Any, right: Any) -> Any:
    """Lane by lane; ``right`` if either is NaN."""
    raise NotImplementedError("only compiled code has vectors")


def maximum(left: Any, right: Any) -> Any:
    """Lane by lane; ``right`` if either is NaN."""
    raise NotImplementedError("only compiled code has vectors")


_define([maximum], {Floats: _larger})
_define([minimum], {Floats: _smaller})
_FLOATS, _WORDS = _of(ir.FloatType()), _of(_I32)
sqrt = _unary(Floats, Floats, lambda b, x: _call(b, f"llvm.sqrt.v{LANES}f32", _FLOATS, x))
magnitude = _unary(Floats, Floats, lambda b, x: _call(b, f"llvm.fabs.v{LANES}f32", _FLOATS, x))
truncate = _unary(Floats, Floats, lambda b, x: b.sitofp(b.fptosi(x, _WORDS), _FLOATS))
to_floats = _unary(Words, Floats, lambda b, x: b.sitofp(x, _FLOATS))
to_words = _unary(Floats, Words, lambda b, x: b.fptosi(x, _WORDS))
bits_of = _unary(Floats, Words, lambda b, x: b.bitcast(x, _WORDS))
from_bits = _unary(Words, Floats, lambda b, x: b.bitcast(x, _FLOATS))
every = _unary(Mask, types.boolean, _every)
total = _unary(Floats, types.float32, lambda b, x: _fold(b, x, b.fadd))
largest = _unary(Floats, types.float32, lambda b, x: _fold(b, x, functools.partial(_larger, b)))
smallest = _unary(Floats, types.float32, lambda b, x: _fold(b, x, functools.partial(_smaller, b)))


@intrinsic
def pointer(_: Any, address: Any, example: Any) -> Any:
    """A pointer to elements of ``example``'s type."""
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
    """A vector of ``of`` lanes: the first ``width`` of this one, then zeros."""
    return builder.shuffle_vector(vector, vector.type(None), _lanes(min(lane, width) for lane in range(of)))


def _below(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _lanes(range(LANES)), _splat(builder, builder.trunc(count, _I32)))


def _access(
    builder: Any, array: Any, args: Any, plain: Callable[..., Any], masked: Callable[..., Any]
) -> None:
    """Branch on the count. Rows of 4 and 8, as in LoRA, avoid masks, which stall the next row's load."""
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
        masked(f"v{LANES}{suffix}.p0", address(LANES), _I32(size), _below(builder, count))


def _access_nibbles(builder: Any, args: Any, plain: Callable[..., Any], masked: Callable[..., Any]) -> None:
    """The same for 4-bit codes, of which a vector is half as many bytes."""
    address, count = builder.bitcast(_nibble_address(builder, *args[:2]), _BYTES.as_pointer()), args[2]
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, short):
        with whole:
            plain(address)
        with short:
            mask = builder.shuffle_vector(*[_below(builder, count)] * 2, _lanes(range(0, LANES, 2)))
            masked(f"v{LANES // 2}i8.p0", address, _I32(1), mask)


def _nibble_address(builder: Any, array: Any, index: Any) -> Any:
    return builder.gep(builder.bitcast(array, cgutils.voidptr_t), [builder.lshr(index, index.type(1))])


def _load_nibbles(builder: Any, args: Any) -> Any:
    """Each lane takes the word that has its code, and shifts the code to the top and back, with its sign."""
    slot = cgutils.alloca_once(builder, _BYTES)
    _access_nibbles(
        builder,
        args,
        lambda address: builder.store(builder.load(address, align=1), slot),
        lambda name, *rest: builder.store(
            _call(builder, f"llvm.masked.load.{name}", _BYTES, *rest, _BYTES(None)), slot
        ),
    )
    words = builder.bitcast(builder.load(slot), ir.VectorType(_I32, LANES // 8))
    words = builder.shuffle_vector(words, words, _lanes(lane // 8 for lane in range(LANES)))
    raised = builder.shl(words, _lanes(28 - 4 * (lane % 8) for lane in range(LANES)))
    return builder.sitofp(builder.ashr(raised, _lanes([28] * LANES)), _FLOATS)


def _store_nibbles(builder: Any, args: Any) -> None:
    """It takes each code plus 8, which is positive, so that truncating rounds it down."""
    codes = builder.fptosi(args[3], _WORDS)
    pairs = builder.bitcast(
        builder.trunc(codes, _of(ir.IntType(8))), ir.VectorType(ir.IntType(16), LANES // 2)
    )
    packed = builder.trunc(builder.or_(pairs, builder.lshr(pairs, pairs.type([4] * (LANES // 2)))), _BYTES)
    packed = builder.xor(packed, _BYTES([0x88] * (LANES // 2)))
    _access_nibbles(
        builder,
        args,
        lambda address: builder.store(packed, address, align=1),
        lambda name, *rest: _call(builder, f"llvm.masked.store.{name}", ir.VoidType(), packed, *rest),
    )


@intrinsic
def first_lanes(_: Any, values: Any, count: Any) -> Any:
    """With 0 in all but the first ``count`` lanes. A whole vector costs only a branch."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = cgutils.alloca_once_value(builder, args[0])
        with builder.if_then(builder.icmp_signed("<", args[1], args[1].type(LANES)), likely=False):
            builder.store(builder.select(_below(builder, args[1]), args[0], _FLOATS(None)), result)
        return builder.load(result)

    return Floats(Floats, types.int64), emit


@intrinsic
def load(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Up to ``count`` elements from ``index`` on, as fp32. The other lanes are 0, and are not read."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if array.dtype == NOTHING:
            return _FLOATS(None)
        if array.dtype == INT4:
            return _load_nibbles(builder, args)
        stored = _of(_IN_MEMORY[array.dtype][0])
        slot = cgutils.alloca_once(builder, stored)

        def plain(address: Any, width: int, size: int) -> None:
            builder.store(_first(builder, builder.load(address, align=size), width, of=LANES), slot)

        def masked(name: str, *operands: Any) -> None:
            builder.store(_call(builder, f"llvm.masked.load.{name}", stored, *operands, stored(None)), slot)

        _access(builder, array, args, plain, masked)
        raw = builder.load(slot)
        if array.dtype == BF16:
            return builder.bitcast(builder.shl(builder.zext(raw, _WORDS), _lanes([16] * LANES)), _FLOATS)
        if array.dtype == FP16:
            return builder.fpext(raw, _FLOATS)
        if array.dtype == UINT8:
            return builder.sitofp(builder.zext(raw, _WORDS), _FLOATS)
        return builder.sitofp(raw, _FLOATS) if array.dtype == INT8 else raw

    return Floats(array, types.int64, types.int64), emit


@intrinsic
def store(_: Any, array: Any, index: Any, count: Any, values: Any) -> Any:
    """The first ``count`` lanes. fp16 rounds to nearest; bf16 and the codes truncate. 4-bit ones come plus 8."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if array.dtype == INT4:
            _store_nibbles(builder, args)
        if array.dtype in (NOTHING, INT4):
            return context.get_dummy_value()
        raw, stored = args[3], _of(_IN_MEMORY[array.dtype][0])
        if array.dtype == BF16:
            raw = builder.trunc(builder.lshr(builder.bitcast(raw, _WORDS), _lanes([16] * LANES)), stored)
        elif array.dtype == FP16:
            raw = builder.fptrunc(raw, stored)
        elif array.dtype in (INT8, UINT8):
            raw = builder.trunc(builder.fptosi(raw, _WORDS), stored)

        def plain(address: Any, width: int, size: int) -> None:
            builder.store(_first(builder, raw, width, of=width), address, align=size)

        def masked(name: str, *operands: Any) -> None:
            _call(builder, f"llvm.masked.store.{name}", ir.VoidType(), raw, *operands)

        _access(builder, array, args, plain, masked)
        return context.get_dummy_value()

    return types.none(array, types.int64, types.int64, Floats), emit


@intrinsic
def shifted(_: Any, array: Any, index: Any) -> Any:
    """A pointer to element ``index``."""
    return array(array, types.int64), lambda context, builder, signature, args: builder.gep(
        args[0], [args[1]]
    )


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Ask for a line in the L2 cache. Any address will do: a prefetch never faults."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = _nibble_address(builder, *args) if array.dtype == INT4 else builder.gep(args[0], [args[1]])
        address = builder.bitcast(element, cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(2), _I32(1))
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
    """Row ``index`` of a table of 8-byte numbers, as a named tuple like ``example``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        table = builder.inttoptr(args[0], context.get_value_type(example).as_pointer())
        return builder.load(builder.gep(table, [args[1]]))

    return example(types.int64, types.int64, example), emit
