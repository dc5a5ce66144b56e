"""Describes the kernels that each fused back end writes by hand, because their math needs rows or columns."""

from __future__ import annotations

from dataclasses import dataclass

# Muon's running mean of each row's squares: the newest one's share, and what is added to its root.
ROW_RATE, ROW_EPS = 0.05, 1e-10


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


HandWritten = CameKernel | MuonKernel
