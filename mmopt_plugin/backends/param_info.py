"""What the engine hands to a back end: weights with their rules, and one step's inputs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from mmopt_plugin.backends.rule import Kernel, Rule
from mmopt_plugin.state.sharding import Shard, local
from mmopt_plugin.state.spec import arithmetic_dtype

# Each vector of sums starts on a multiple of this many floats, so that kernels use whole SIMD registers.
PITCH = 16


def padded(size: int) -> int:
    """Round a size up to a multiple of ``PITCH``."""
    return -(-size // PITCH) * PITCH


class Variant(NamedTuple):
    """A kernel with the dtypes and layouts that it is compiled for. Weights of one variant share it."""

    kernel: Kernel
    weight_dtype: torch.dtype
    formats: tuple[str, ...] = ()  # of the full-size states
    stochastic_codes: tuple[bool, ...] = ()  # likewise
    small_states: int = 0
    channels_last: tuple[bool, bool] = (False, False)  # whether the weight and its gradient need reordering
    aligned: bool = False
    work_dtype: torch.dtype | None = None  # for a rule with a matrix function

    @property
    def is_coded(self) -> bool:
        return any(name != "fp32" for name in self.formats)


@dataclass(eq=False, slots=True)
class ParamInfo:
    """All that is known of one weight. It holds until the weight's tensors or its group's structure change.

    It refers to the parameter and its state dict, never to their storage, which the user may move or free.
    """

    param: Tensor
    state: dict[str, Any]
    shard: Shard
    rule: Rule
    rounding_key: int
    stochastic_rounding: bool
    outcome: Tensor  # 1 if the gradient was bad, and the step size of a rule that chooses its own
    sums: list[Tensor] = field(init=False)  # laid out by global shapes, so alike on all ranks and back ends

    # The engine fills in the rest, and no back end reads it.
    index: int = 0  # among all the optimizer's parameters
    structure: Hashable = None  # those of its group's settings that decide the rule and the formats
    fingerprint: Any = None
    backend: str = "reference"
    fallback_reason: str | None = None
    kernels_fail: bool = False  # the reason lies in the installation, and not in the weight
    kernels_disagree: bool = False  # with the reference, in the check at first use
    is_copied: bool = False  # the CPU's kernels step it through a contiguous copy
    batch_key: Any = None  # weights with the same key share their launches; None if it has no elements
    row: Any = None  # what its back end's `describe` gave: for the kernels, its row in their table

    def __post_init__(self) -> None:
        sizes = [sum(map(padded, vectors)) for vectors in self.rule.sums]
        room = self.outcome.new_zeros(sum(sizes), dtype=arithmetic_dtype(self.param.dtype))
        self.sums = list(room.split(sizes))

    @property
    def weight(self) -> Tensor:
        return local(self.param)

    @property
    def grad(self) -> Tensor:
        return local(self.param.grad)


class Inputs(NamedTuple):
    """What changes from step to step, with a row for each weight."""

    grad_addresses: np.ndarray
    steps: np.ndarray
    hyperparameters: np.ndarray  # float64; the first column is the lr
    device_lrs: Sequence[Tensor | None]  # those that the host would have to wait for; empty if there are none
    work: Sequence[Tensor] = ()  # flat, for a rule with a matrix function

    def take(self, rows: np.ndarray) -> Inputs:
        lrs = self.device_lrs and [self.device_lrs[row] for row in rows]
        return Inputs(self.grad_addresses[rows], self.steps[rows], self.hyperparameters[rows], lrs)


class Batch(Protocol):
    """Weights of one device and variant, which a back end steps together.

    It is made from their variant, the class of their hyperparameters, and what ``describe`` gave for each.
    No weight's result depends on the others in its batch.
    """

    def begin(self, inputs: Inputs) -> None: ...

    def run(self, pass_index: int) -> None:
        """Run a pass and the decision before it. With nothing to wait for, later passes may run early."""
