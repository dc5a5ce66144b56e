"""How one weight is updated, in the terms that every back end understands."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from mmopt_plugin.state.codes import BlockCode, Code
from mmopt_plugin.state.spec import StateSpec

# Muon's running mean of each row's squares: the newest one's share, and what is added to its root.
ROW_RATE, ROW_EPS = 0.05, 1e-10
# A reference step yields its local sums between passes, and is sent them back added over all shards.
Passes = Generator[Sequence[Tensor], Sequence[Tensor], None]
# A cautious step is divided by the share of elements that it moves, or by this if that is less. When a
# gradient changes sign, only a few elements agree with it, and they must not take the whole tensor's step.
LEAST_AGREEMENT = 0.25


@dataclass(frozen=True)
class CameKernel:
    """CAME's kernel, with the options that it is compiled for."""

    factored: bool  # it keeps statistics of rows and columns, in place of one for each element
    cautious: bool
    limited: bool  # by `step_limit`

    def __str__(self) -> str:
        options = "limited_" * self.limited + "cautious_" * self.cautious
        return f"{options}came_{'matrix' if self.factored else 'unfactored'}"


@dataclass(frozen=True)
class MuonKernel:
    """Muon's passes around Newton-Schulz. Its switches are hyperparameters, so it has no options."""

    def __str__(self) -> str:
        return "muon"


@dataclass(frozen=True, eq=False)
class Elementwise:
    """An update in which each element needs only itself and a few sums over its tensor.

    The functions are written in ``vocabulary``'s words and Python's operators, and every back end runs this
    one text. ``state`` is a tuple of the full-size states, and ``scalars`` of the one-element ones as they
    were before the step. The driver ends with ``p ← p·(1 − h.lr·h.decay) − rate · direction``.

    Attributes:
        advance: ``(h, g, p, state, scalars, rate)`` to the direction and the new state.
        measure: ``(h, g, p, state, scalars)`` to three terms to add up over the tensor. If a sum is not
            finite, the tensor is skipped, so let ``g * g`` be one of them. Without ``measure``, elements
            are skipped singly.
        decide: ``(h, sums, scalars)`` to the factor in ``rate = h.lr · factor``, and the new scalars.
        reads_weight: otherwise the reference passes None for ``p``, which saves widening a bf16 weight.
    """

    advance: Callable[..., Any]
    measure: Callable[..., Any] | None = None
    decide: Callable[..., Any] | None = None
    reads_weight: bool = False

    def __post_init__(self) -> None:
        if (self.measure is None) != (self.decide is None):
            raise ValueError("measure and decide come together: the one makes the sums that the other reads")

    @property
    def functions(self) -> list[Callable[..., Any]]:
        return [function for function in (self.advance, self.measure, self.decide) if function]

    def __str__(self) -> str:
        return f"{self.advance.__module__.rpartition('.')[2]}_{self.advance.__name__.strip('_')}"


# Each fused back end writes CAME's and Muon's by hand, because their math needs rows or columns.
Kernel = Elementwise | CameKernel | MuonKernel


class MatrixFunction(Protocol):
    """A function of whole matrices, which runs on a weight's work tensor between its first two passes.

    It must hash and sort, so that matrices with equal functions can be stacked in one order on all ranks.
    """

    def work_dtype(self, weight_dtype: torch.dtype, device: torch.device) -> torch.dtype:
        """Return the dtype of the work tensor."""

    def operations(self, rows: int, columns: int, device: torch.device) -> int:
        """Count the multiplications and additions for one matrix."""

    def temporaries(self, rows: int, columns: int) -> int:
        """Count the elements that it needs for one matrix, besides that matrix."""

    def apply_(self, stack: Tensor) -> None:
        """Replace each matrix of a stack by its result."""


def fits_kernels(kernel: Kernel, full_states: int, small_states: int) -> bool:
    """Tell whether a row of the kernels' table has room for this many states."""
    return full_states <= 2 and small_states <= (2 if isinstance(kernel, Elementwise) else 4)


@dataclass(frozen=True)
class Rule:
    """One weight's update: the state that it keeps, its equations in plain torch, and its kernel.

    Attributes:
        reference: the update in plain torch, given a ``View`` and the hyperparameters.
        state: all that the weight keeps, by key.
        sums: for each ``yield`` of the reference, the sizes of its vectors. Kernels produce the same.
        kernel: elementwise math, or a hand-written kernel; or None, for ``unfused_because``.
        full_state: the kernels' states of the weight's size, at most two. Each has its own format, but
            those that are coded share their blocks.
        small_state: their other states, in fp32: at most four, or two scalars for elementwise math.
        by_matrix: the kernels need the weight's rows and columns, even if its state has no blocks.
        matrix_function: if there is one, the passes get a work tensor of the weight's size.
        matrix_rows: the heights of the matrices that the weight's rows are cut into for that function.
        row_dims: the leading dimensions that count as rows: two in a stack of matrices.
    """

    reference: Callable[[Any, Any], Passes]
    state: dict[str, StateSpec]
    sums: tuple[tuple[int, ...], ...]
    kernel: Kernel | None = None
    full_state: tuple[str, ...] = ()
    small_state: tuple[str, ...] = ()
    by_matrix: bool = False
    unfused_because: str | None = None
    matrix_function: MatrixFunction | None = None
    matrix_rows: tuple[int, ...] = ()
    row_dims: int = 1

    def __post_init__(self) -> None:
        codes = [spec.code for spec in self.state.values() if spec.code]
        # A checkpoint records one block size for a weight, and a kernel walks one kind of block.
        if len({code.block_size if isinstance(code, BlockCode) else code for code in codes}) > 1:
            raise ValueError(f"the coded states of a weight must share their blocks, and {codes} do not")
        full = [self.state[name] for name in self.full_state]
        if any(spec.replicated or spec.shape != full[0].shape for spec in full):
            raise ValueError(f"the states {self.full_state} must have the weight's shape, and shard with it")
        if any(self.state[name].code for name in self.small_state):
            raise ValueError(f"the small states {self.small_state} cannot be coded")
        if self.kernel and not fits_kernels(self.kernel, len(full), len(self.small_state)):
            raise ValueError(f"the kernels have no room for all of {self.full_state + self.small_state}")

    @property
    def codes(self) -> list[Code | None]:
        return [self.state[name].code for name in self.full_state]
