"""The declaration of one state tensor, from which it is created, sized, sharded and checked."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from mmopt_plugin.state.codes import Code, HalfCode, Int4Code, Int8Code, LogCode, stored_shape

FORMAT_VERSION = 1

Shape = tuple[int, ...]


def arithmetic_dtype(weight_dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if weight_dtype == torch.float64 else torch.float32


def scale_key(name: str) -> str:
    return f"{name}_scale"


@dataclass(frozen=True)
class StateSpec:
    """The shape, format and sharding of one state tensor.

    Attributes:
        shape: the global shape. A scalar is ``(1,)``, since hosts move 0-d state to the CPU.
        code: the compact format, if any. Its scales are stored under ``scale_key(name)``.
        replicated: every rank holds all of it. Otherwise dimension 0 shards with the weight's.
        optional: a checkpoint may lack it, because a setting can turn it on in mid-run.
    """

    shape: Shape
    code: Code | None = None
    replicated: bool = False
    initial: float = 0.0
    optional: bool = False

    @property
    def format(self) -> str:
        """The name by which the kernels know how it is stored."""
        return self.code.name if self.code else "fp32"

    def nbytes(self, weight_dtype: torch.dtype) -> int:
        if self.code is None:
            return math.prod(self.shape) * arithmetic_dtype(weight_dtype).itemsize
        scales = math.prod(self.code.scale_shape(self.shape))
        return math.prod(stored_shape(self.code, self.shape)) * self.code.dtype.itemsize + 4 * scales


def stored_code(state: Mapping[str, Any], name: str, shape: Shape) -> Code | None:
    """Return the format that ``state[name]`` has now, which may differ from the declared one."""
    if scale_key(name) not in state:
        return None
    if "block_size" not in state:
        return HalfCode()
    if getattr(state[name], "dtype", None) != torch.uint8:
        return Int8Code(state["block_size"])
    has_two_scales = getattr(state[scale_key(name)], "ndim", None) == 3
    return LogCode(state["block_size"]) if has_two_scales else Int4Code(state["block_size"], shape[1:])


def takes_8_bits(shape: Shape, min_8bit_size: int) -> bool:
    return len(shape) > 1 and math.prod(shape) >= max(min_8bit_size, 1)
