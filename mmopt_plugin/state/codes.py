"""The two compact formats. Both scale within rows (dimension 0), so they shard like the weight."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

TINY = torch.finfo(torch.float32).tiny
TOP_CODE = 127
TOP_HALF = 65503.0


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[0], math.prod(tensor.shape[1:]))


@dataclass(frozen=True)
class Int8Code:
    """``value = scale · code · |code| / 127²``, where ``scale`` is the block's largest magnitude.

    Squaring spends the codes on small values, where most of a momentum's entries lie.
    """

    block_size: int
    stochastic: bool = False
    dtype: ClassVar[torch.dtype] = torch.int8

    def blocks_per_row(self, shape: Sequence[int]) -> int:
        return -(-math.prod(shape[1:]) // self.block_size)

    def encode(self, values: Tensor, words: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Codes and scales: rounded to the nearest code, or without bias if random ``words`` are given."""
        magnitude = _as_rows(values).abs().float()
        columns = magnitude.shape[1]
        block, blocks = min(self.block_size, columns), self.blocks_per_row(values.shape)
        padded = torch.nn.functional.pad(magnitude, (0, blocks * block - columns))
        scales = padded.reshape(len(padded), blocks, block).amax(-1)
        inverse = torch.where(scales >= TINY, scales.reciprocal(), 0.0)
        level = magnitude * self._per_element(inverse, columns) * TOP_CODE**2
        if words is None:
            codes = (level.sqrt() + 0.5).floor()
        else:
            below = level.sqrt().floor()
            threshold = ((_as_rows(words) & 0xFFFF).float() + 0.5) / 65536
            codes = below + (level - below * below > threshold * (2 * below + 1))
        return codes.clamp_max(TOP_CODE).reshape(values.shape).copysign(values).to(torch.int8), scales

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        rows = _as_rows(codes).float()
        values = rows * rows.abs() * (1 / TOP_CODE**2) * self._per_element(scales, rows.shape[1])
        return values.reshape(codes.shape)

    def _per_element(self, per_block: Tensor, columns: int) -> Tensor:
        if per_block.shape[1] == 1:
            return per_block
        return per_block[:, :, None].expand(-1, -1, self.block_size).flatten(1)[:, :columns]


@dataclass(frozen=True)
class HalfCode:
    """``value = scale · fp16``, with one scale per row that puts its largest magnitude at fp16's top."""

    eps: float = 0.0
    stochastic: ClassVar[bool] = False
    dtype: ClassVar[torch.dtype] = torch.float16

    def blocks_per_row(self, shape: Sequence[int]) -> int:
        return 1

    def encode(self, values: Tensor, words: Tensor | None = None) -> tuple[Tensor, Tensor]:
        rows = _as_rows(values).float()
        scales = (rows.abs().amax(1, keepdim=True) / TOP_HALF + self.eps).clamp_min(TINY)
        return (rows * scales.reciprocal()).to(torch.float16).reshape(values.shape), scales

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        return (_as_rows(codes).float() * scales).reshape(codes.shape)


Code = Int8Code | HalfCode
