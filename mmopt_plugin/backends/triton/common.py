"""The formulas that several of the Triton kernels share."""

import triton
import triton.language as tl

from mmopt_plugin.backends.triton.formats import LEAST_AGREEMENT, Tile, folded, is_finite


@triton.jit
def flag_bad_gradient(t: Tile, h: tl.tuple, UNUSED: tl.constexpr) -> None:
    """Decide that the gradient is bad if the first sum is not finite."""
    tl.store(t.outcome, tl.where(is_finite(tl.load(t.sums)), 0.0, 1.0))


@triton.jit
def count_agreement(counts: tl.tuple, update: tl.tensor, g: tl.tensor) -> tl.tuple:
    """Add to the counts of the elements whose update agrees with their gradient, and that have a gradient."""
    agreeing, nonzero = folded(tl.where(update * g > 0, 1.0, 0.0)), folded(tl.where(g != 0, 1.0, 0.0))
    return counts[0] + agreeing, counts[1] + nonzero


@triton.jit
def agreeing_share(counts: tl.tensor) -> tl.tensor:
    """Return what a cautious step is divided by, from the address of the totals of those two counts."""
    return tl.maximum(tl.load(counts) / tl.maximum(tl.load(counts + 1), 1.0), LEAST_AGREEMENT)
