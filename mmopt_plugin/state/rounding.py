"""Stochastic rounding, from random bits that every back end and every rank can compute alike."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# MurmurHash3's 32-bit finaliser: x ^= x >> 16; x *= MIX_1; x ^= x >> 13; x *= MIX_2; x ^= x >> 16.
MIX_1 = 0x85EBCA6B
MIX_2 = 0xC2B2AE35
FP16_SMALLEST_NORMAL = 2.0**-14
LINE = 1024  # counters come in aligned lines of this many, which share the hash's first shift and xor
_WORD = 0xFFFFFFFF


def _mix(word: Any) -> Any:
    """Hash a Python int or an int64 array to 32 bits. An array's products wrap, which keeps the low word."""
    word = word & _WORD
    word = ((word ^ (word >> 16)) * MIX_1) & _WORD
    word = ((word ^ (word >> 13)) * MIX_2) & _WORD
    return word ^ (word >> 16)


def parameter_key(seed: int, parameter_index: int) -> int:
    return _mix(_mix(_mix(seed >> 32) + seed + MIX_1) + parameter_index)


def first_counter(key: Any, step: Any, first_element: Any) -> Any:
    """Return the counter of a shard's first element in this step. Each further element adds one."""
    return (_mix(key + _mix(step)) + first_element) & _WORD


def lines_covering(counter: int, count: int) -> int:
    return -(-(counter % LINE + count) // LINE)


def _signed(word: int) -> int:
    return ((word + (1 << 31)) & _WORD) - (1 << 31)


def _shift_right(words: Tensor, bits: int, out: Tensor | None) -> Tensor:
    """Shift unsigned words by 8 bits or more. torch shifts only signed ones, so the sign is masked off."""
    if words.is_mps:
        # Apple's GPUs have no shift in torch 2.4. The bits that stay fit into an fp32, so this is exact.
        shifted = (words & -(1 << bits)).float().mul_(2.0**-bits).int()
        return torch.bitwise_and(shifted, _WORD >> bits, out=out)
    return torch.bitwise_right_shift(words, bits, out=out).bitwise_and_(_WORD >> bits)


def _fold(words: Tensor, bits: int, spare: Tensor | None = None) -> Tensor:
    """Compute ``x ^= x >> bits`` in place."""
    return words.bitwise_xor_(_shift_right(words, bits, spare))


def high_words(runs: Sequence[tuple[int, int]], words: Tensor, spare: Tensor) -> Tensor:
    """Hash the counters of several tensors at once, without the last xor, which spares the high 16 bits.

    Each run is a first counter and a number of lines. ``words`` and ``spare`` are int32, a row per line.
    """
    lengths = [lines for _, lines in runs]
    firsts = itertools.accumulate(lengths, initial=0)
    offsets = [_signed((counter // LINE - first) * LINE) for (counter, _), first in zip(runs, firsts)]  # noqa: B905
    heads = torch.arange(len(words), dtype=torch.int32, device=words.device).mul_(LINE).unsqueeze_(1)
    torch._foreach_add_(heads.split(lengths), offsets)
    torch.bitwise_xor(_fold(heads, 16), torch.arange(LINE, dtype=torch.int32, device=words.device), out=words)
    return _fold(words.mul_(_signed(MIX_1)), 13, spare).mul_(_signed(MIX_2))


def random_words(counter: int, like: Tensor) -> Tensor:
    """Make 32 random bits per element, in row-major order. Weights use the high half, and codes the low."""
    lines = lines_covering(counter, like.numel())
    words, spare = (like.new_empty(lines, LINE, dtype=torch.int32) for _ in range(2))
    _fold(high_words([(counter, lines)], words, spare), 16, spare)
    return words.view(-1).narrow(0, counter % LINE, like.numel()).view(like.shape)


def round_stochastically(values: Tensor, dtype: torch.dtype, words: Tensor, spare: Tensor) -> None:
    """Move fp32 ``values`` to one of their two neighbours in bf16 or fp16, so that the mean is exact."""
    if dtype == torch.bfloat16:
        _truncate_with_noise(values, words, dropped_bits=16)
        return
    # fp16's subnormals are spaced like its smallest normal numbers, so round them there.
    lift = torch.abs(values, out=spare.view(torch.float32)).lt_(FP16_SMALLEST_NORMAL)
    lift.mul_(FP16_SMALLEST_NORMAL).copysign_(values)
    _truncate_with_noise(values.add_(lift), words, dropped_bits=13)
    values.sub_(lift).copysign_(lift)


def _truncate_with_noise(values: Tensor, words: Tensor, dropped_bits: int) -> None:
    noise = _shift_right(words, 32 - dropped_bits, words)
    bits = values.view(torch.int32)
    if not values.is_cpu or dropped_bits < 16:
        # A NaN from a GPU or from fp16 is all ones, and would carry into the sign.
        bits.clamp_max_(0x7FFF0000)
    bits.add_(noise).bitwise_and_(-(1 << dropped_bits))
