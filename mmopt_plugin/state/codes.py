"""The compact formats. All scale within rows (dimension 0), so they shard like the weight."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

TINY = torch.finfo(torch.float32).tiny
TOP_CODE = 127
TOP_NIBBLE = 7
TOP_HALF = 65503.0
LOG_STEPS = 254  # between the codes 1 and 255
LOG_RANGE = 20 << 23  # twenty octaves, as a difference of fp32 bit patterns
DITHER_STRIDE, DITHER_PERIOD = 2531, 4096  # their ratio is near the golden one, which spreads values evenly


def dither(step: int) -> float:
    """Return a fraction that covers (0, 1) evenly over the steps. Added before truncating, it has no bias."""
    return (step * DITHER_STRIDE % DITHER_PERIOD + 0.5) / DITHER_PERIOD


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(tensor.shape[0], math.prod(tensor.shape[1:]))


def _blocks(block_size: int, tensors: Sequence[Tensor], scales: Tensor) -> Iterator[Sequence[Tensor]]:
    """Yield the rows' whole blocks, then their short last ones, as views that broadcast with their scales."""
    tensors = [_as_rows(tensor) for tensor in tensors]
    whole, rest = divmod(tensors[0].shape[1], block_size)
    if whole + bool(rest) == 1:
        yield *tensors, scales
        return
    edge = whole * block_size
    yield *(t[:, :edge].unflatten(1, (whole, block_size)) for t in tensors), scales[:, :whole, None]
    if rest:
        yield *(t[:, edge:] for t in tensors), scales[:, whole:]


def _fractions(words: Tensor) -> Tensor:
    return (words & 0xFFFF).float().add_(0.5).div_(65536)


def _floats(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _scale_shape(shape: Sequence[int], block_size: int) -> tuple[int, ...]:
    return shape[0], -(-math.prod(shape[1:]) // block_size)


def _shares_of_peaks(values: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """Divide each magnitude by the largest in its block, and return those largest ones too."""
    shares = values.abs().float().contiguous()
    scales = shares.new_empty(_scale_shape(values.shape, block_size))
    for block, scale in _blocks(block_size, [shares], scales):
        peak = scale.copy_(block.amax(-1, keepdim=True))
        block.mul_(peak.reciprocal().masked_fill_(peak < TINY, 0.0))
    return shares, scales


def _scaled(values: Tensor, scales: Tensor, block_size: int) -> Tensor:
    for block, scale in _blocks(block_size, [values], scales):
        block.mul_(scale)
    return values


@dataclass(frozen=True)
class Int8Code:
    """Signed values in 8 bits, with a scale for each block.

    ``value = scale · code · |code| / 127²``, where ``scale`` is the block's largest magnitude.

    Squaring spends the codes on small values, where most of a momentum's entries lie.

    Rounding to the nearest code would hold a decaying momentum on a small code for good. So an element
    whose gradient is 0, and whose code would stay, is rounded by the step's ``dither``, and reaches 0.
    """

    block_size: int
    stochastic: bool = False
    name: ClassVar[str] = "int8"
    dtype: ClassVar[torch.dtype] = torch.int8

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return _scale_shape(shape, self.block_size)

    def encode(
        self, values: Tensor, words: Tensor | None = None, *, idle: Tensor | None = None, step: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Return codes and scales, rounded to the nearest code, or without bias if ``words`` are given.

        ``idle`` has the old code's magnitude for each element whose gradient is 0, and −1 for the others.
        It is overwritten.
        """
        level, scales = _shares_of_peaks(values, self.block_size)
        level.mul_(TOP_CODE**2)
        if words is None:
            codes = level.sqrt_().add_(0.5)
            if idle is not None:
                codes.add_(idle.eq_(codes.to(torch.int8)), alpha=dither(step) - 0.5)
        else:
            below = level.sqrt().floor_()
            rises = level.sub_(below * below).gt_(_fractions(words).mul_(2 * below + 1))
            codes = below.add_(rises).clamp_max_(TOP_CODE)
        return codes.copysign_(values).to(torch.int8), scales  # which rounds toward zero

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        values = _floats(codes)
        return _scaled(values.mul_(values.abs()).mul_(1 / TOP_CODE**2), scales, self.block_size)


@dataclass(frozen=True)
class Int4Code:
    """Signed values in 4 bits, with a scale for each block.

    ``value = scale · code / 7``, rounded stochastically, with two codes of a row in each byte.

    A code is four bits in two's complement, and the low ones come first. Each row starts on a new byte, and
    so does each block, since ``block_size`` is even.
    """

    block_size: int
    row_shape: tuple[int, ...]  # the bytes do not tell it
    stochastic: ClassVar[bool] = True
    name: ClassVar[str] = "int4"
    dtype: ClassVar[torch.dtype] = torch.uint8

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return _scale_shape(shape, self.block_size)

    def encode(self, values: Tensor, words: Tensor | None = None) -> tuple[Tensor, Tensor]:
        level, scales = _shares_of_peaks(values, self.block_size)
        level.copysign_(values).mul_(TOP_NIBBLE).add_(0.5 if words is None else _fractions(words))
        codes = _as_rows(level.floor_().to(torch.int8)).view(torch.uint8)
        codes = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))
        return (codes[:, ::2] & 0x0F).add_(codes[:, 1::2], alpha=16), scales

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        # In the high half of a signed byte, a code reads as 16 times itself.
        halves = torch.stack([codes * 16, codes & 0xF0], dim=2).view(torch.int8).flatten(1)
        values = _floats(halves[:, : math.prod(self.row_shape)]).mul_(1 / (16 * TOP_NIBBLE))
        return _scaled(values, scales, self.block_size).view(len(codes), *self.row_shape)


@dataclass(frozen=True)
class LogCode:
    """Values of one sign and any size in 8 bits: 255 levels from a block's smallest to its largest, and 0.

    The levels are evenly spaced fp32 bit patterns, which is close to a logarithm and alike on every device.
    A block's two scales are its largest and its smallest value. A value under 2⁻²⁰ of the largest is raised
    to that. Rounding is stochastic, or a value that drifts slowly would stay on its level for good.
    """

    block_size: int
    stochastic: ClassVar[bool] = True
    name: ClassVar[str] = "log8"
    dtype: ClassVar[torch.dtype] = torch.uint8

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return *_scale_shape(shape, self.block_size), 2

    def encode(self, values: Tensor, words: Tensor | None = None) -> tuple[Tensor, Tensor]:
        values = values.float().contiguous()
        depths = torch.full_like(values, 0.5) if words is None else _fractions(words)
        scales = values.new_empty(self.scale_shape(values.shape))
        for block, depth, scale in _blocks(self.block_size, [values, depths], scales):
            peak = scale[..., 0].copy_(block.amax(-1, keepdim=True))
            scale[..., 1].copy_(block.where(block > 0, peak).amin(-1, keepdim=True))
            top, spacing = self._levels(scale)
            depth.add_((top - block.view(torch.int32)) * spacing.reciprocal())
        codes = (LOG_STEPS + 1) - depths.clamp_max_(LOG_STEPS).to(torch.uint8)
        return codes.mul_(values > 0), scales

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        values = _floats((LOG_STEPS + 1) - codes)
        for block, scale in _blocks(self.block_size, [values], scales):
            top, spacing = self._levels(scale)
            block.copy_((top - (block * spacing).int()).view(torch.float32))
        return values.masked_fill_(codes == 0, 0.0)

    @staticmethod
    def _levels(scale: Tensor) -> tuple[Tensor, Tensor]:
        top, bottom = scale.view(torch.int32).unbind(-1)
        return top, (top - bottom).float().clamp_(1, LOG_RANGE) * (1 / LOG_STEPS)


@dataclass(frozen=True)
class HalfCode:
    """Signed values in fp16, with a scale for each row.

    ``value = scale · fp16``, with one scale per row that puts its largest magnitude at fp16's top.
    """

    eps: float = 0.0
    stochastic: ClassVar[bool] = False
    name: ClassVar[str] = "fp16"
    dtype: ClassVar[torch.dtype] = torch.float16

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return shape[0], 1

    def encode(self, values: Tensor, words: Tensor | None = None) -> tuple[Tensor, Tensor]:
        rows = _as_rows(values).float()
        scales = (rows.abs().amax(1, keepdim=True) / TOP_HALF + self.eps).clamp_min(TINY)
        return (rows * scales.reciprocal()).to(torch.float16).reshape(values.shape), scales

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        return _as_rows(codes).float().mul_(scales).reshape(codes.shape)


BlockCode = Int8Code | Int4Code | LogCode
Code = BlockCode | HalfCode


def stored_shape(code: Code | None, shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of the tensor that holds values of this shape in this format."""
    return (shape[0], -(-math.prod(shape[1:]) // 2)) if isinstance(code, Int4Code) else tuple(shape)
