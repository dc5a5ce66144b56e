"""The formulas that several of the CPU's kernels share."""

from __future__ import annotations

import math
from typing import Any

from mmopt_plugin.backends.cpu.formats import Floats, Tile, inline
from mmopt_plugin.backends.cpu.simd import where
from mmopt_plugin.backends.rule import LEAST_AGREEMENT


def flag_bad_gradient(t: Tile, h: Any) -> None:
    """Decide that the gradient is bad if the first sum is not finite."""
    t.outcome[0] = not math.isfinite(t.sums[0])


@inline
def count_agreement(counts: tuple[Floats, Floats], update: Floats, g: Floats) -> tuple[Floats, Floats]:
    """Add to the counts of the elements whose update agrees with their gradient, and that have a gradient."""
    return where(update * g > 0, counts[0] + 1, counts[0]), where(g == 0, counts[1], counts[1] + 1)


@inline
def agreeing_share(t: Tile, counts_at: int) -> float:
    """Return what a cautious step is divided by, from the totals of those two counts."""
    return max(t.sums[counts_at] / max(t.sums[counts_at + 1], 1), LEAST_AGREEMENT)
