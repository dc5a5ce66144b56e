"""A vector of 16 lanes for Numba, which LLVM maps onto whatever registers the CPU has.

Left to itself, LLVM only vectorises a sum under ``fastmath``, and then picks the vector or the scalar loop by
how close two buffers lie. The order of additions, and so the last bit, would depend on the allocator.
Explicit vectors keep IEEE arithmetic in a fixed order: replicas and resumed runs agree to the bit.
"""

from __future__ import annotations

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

I32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, lane: Any) -> None:
        self.lane = lane
        super().__init__(name=f"Vector({lane})")


Floats, Words, Mask = Vector(types.float32), Vector(types.uint32), Vector(types.boolean)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector_of(manager.lookup(vector.lane).get_value_type()))


def vector_of(lane: Any) -> Any:
    return ir.VectorType(lane, LANES)


def constant(values: Any) -> Any:
    values = list(values)
    return ir.Constant(ir.VectorType(I32, len(values)), values)


def _splat(builder: Any, scalar: Any) -> Any:
    blank = ir.Constant(vector_of(scalar.type), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(blank, scalar, I32(0)), blank, constant([0] * LANES))


def _as(vector: Vector, context: Any, builder: Any, value: Any, given: Any) -> Any:
    return value if given == vector else _splat(builder, context.cast(builder, value, given, vector.lane))


def call_llvm(builder: Any, name: str, returns: Any, *args: Any) -> Any:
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
    """Make the vector ``start``, ``start + 1`` and so on, modulo 2³²."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.add(_as(Words, context, builder, args[0], start), constant(range(LANES)))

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
        halves = (constant(range(at, at + width)) for at in (0, width))
        vector = combine(*[builder.shuffle_vector(vector, vector, half) for half in halves])
    return builder.extract_element(vector, I32(0))


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _smaller(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _every(builder: Any, mask: Any) -> Any:
    """Tell whether all lanes are true, which the compiler is told to expect."""
    holds = call_llvm(builder, f"llvm.vector.reduce.and.v{LANES}i1", ir.IntType(1), mask)
    return call_llvm(builder, "llvm.expect.i1", holds.type, holds, holds.type(1))


def minimum(left: Any, right: Any) -> Any:
    """Take the smaller value in each lane, or ``right`` if either is NaN."""
    raise NotImplementedError("only compiled code has vectors")


def maximum(left: Any, right: Any) -> Any:
    """Take the larger value in each lane, or ``right`` if either is NaN."""
    raise NotImplementedError("only compiled code has vectors")


_define([maximum], {Floats: _larger})
_define([minimum], {Floats: _smaller})
IR_FLOATS, IR_WORDS = vector_of(ir.FloatType()), vector_of(I32)
sqrt = _unary(Floats, Floats, lambda b, x: call_llvm(b, f"llvm.sqrt.v{LANES}f32", IR_FLOATS, x))
magnitude = _unary(Floats, Floats, lambda b, x: call_llvm(b, f"llvm.fabs.v{LANES}f32", IR_FLOATS, x))
truncate = _unary(Floats, Floats, lambda b, x: b.sitofp(b.fptosi(x, IR_WORDS), IR_FLOATS))
to_floats = _unary(Words, Floats, lambda b, x: b.sitofp(x, IR_FLOATS))
to_words = _unary(Floats, Words, lambda b, x: b.fptosi(x, IR_WORDS))
bits_of = _unary(Floats, Words, lambda b, x: b.bitcast(x, IR_WORDS))
from_bits = _unary(Words, Floats, lambda b, x: b.bitcast(x, IR_FLOATS))
every = _unary(Mask, types.boolean, _every)
total = _unary(Floats, types.float32, lambda b, x: _fold(b, x, b.fadd))
largest = _unary(Floats, types.float32, lambda b, x: _fold(b, x, functools.partial(_larger, b)))
smallest = _unary(Floats, types.float32, lambda b, x: _fold(b, x, functools.partial(_smaller, b)))


def lanes_below(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", constant(range(LANES)), _splat(builder, builder.trunc(count, I32)))


@intrinsic
def first_lanes(_: Any, values: Any, count: Any) -> Any:
    """Put 0 into all but the first ``count`` lanes. A whole vector costs only a branch."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = cgutils.alloca_once_value(builder, args[0])
        with builder.if_then(builder.icmp_signed("<", args[1], args[1].type(LANES)), likely=False):
            builder.store(builder.select(lanes_below(builder, args[1]), args[0], IR_FLOATS(None)), result)
        return builder.load(result)

    return Floats(Floats, types.int64), emit
