"""Stochastic rounding, from random bits that every back end and every rank can compute alike."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

# MurmurHash3's 32-bit finaliser: x ^= x >> 16; x *= MIX_1; x ^= x >> 13; x *= MIX_2; x ^= x >> 16.
MIX_1 = 0x85EBCA6B
MIX_2 = 0xC2B2AE35
FP16_SMALLEST_NORMAL = 2.0**-14
_WORD = 0xFFFFFFFF


def _mix(word: Any) -> Any:
    """Takes a Python int, or an int64 array or tensor: their products wrap, which keeps the low word."""
    word = word & _WORD
    word = ((word ^ (word >> 16)) * MIX_1) & _WORD
    word = ((word ^ (word >> 13)) * MIX_2) & _WORD
    return word ^ (word >> 16)


def parameter_key(seed: int, parameter_index: int) -> int:
    return _mix(_mix(_mix(seed >> 32) + seed + MIX_1) + parameter_index)


def first_counter(key: Any, step: Any, first_element: Any) -> Any:
    """The counter of a shard's first element in this step. Each further element adds one."""
    return (_mix(key + _mix(step)) + first_element) & _WORD


def random_words(counter: int, like: Tensor) -> Tensor:
    """32 random bits per element, in row-major order. Weights use the high half, 8-bit codes the low."""
    return _mix(torch.arange(counter, counter + like.numel(), device=like.device)).view(like.shape)


def round_stochastically(values: Tensor, dtype: torch.dtype, words: Tensor) -> Tensor:
    """Round fp32 to one of its two neighbours in bf16 or fp16, so that the expected result is exact."""
    magnitude = values.abs()
    if dtype == torch.bfloat16:
        rounded = _truncate_with_noise(magnitude, words, dropped_bits=16)
    else:
        # fp16's subnormals are spaced like its smallest normal numbers, so round them there.
        lift = (magnitude < FP16_SMALLEST_NORMAL).to(values.dtype) * FP16_SMALLEST_NORMAL
        rounded = _truncate_with_noise(magnitude + lift, words, dropped_bits=13) - lift
    return torch.where(values.isnan(), values, rounded.copysign(values)).to(dtype)


def _truncate_with_noise(magnitude: Tensor, words: Tensor, dropped_bits: int) -> Tensor:
    noise = (words >> (32 - dropped_bits)).to(torch.int32)
    return ((magnitude.view(torch.int32) + noise) & -(1 << dropped_bits)).view(torch.float32)
