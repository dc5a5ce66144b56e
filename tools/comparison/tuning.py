"""The two searches: for an optimizer's best lr, and for the steps that it needs to reach a loss."""

from __future__ import annotations

import math
from collections.abc import Callable

LENGTH_RATIO = 1.5
_MOST_LRS, _MOST_SHORTENINGS = 10, 4


def search_lr(loss_at: Callable[[float], float], start: float) -> dict[float, float]:
    """The loss by lr, on a grid of factors of 2 that grows until its best has a worse one on each side."""
    grid = {start: loss_at(start)}
    while len(grid) < _MOST_LRS:
        best = best_lr(grid)
        if min(grid) < best < max(grid):
            return dict(sorted(grid.items()))
        lr = best / 2 if best == min(grid) else best * 2
        grid[lr] = loss_at(lr)
    raise RuntimeError(f"The best lr is still at the edge of these, with their losses: {grid}")


def best_lr(grid: dict[float, float]) -> float:
    """Of equal losses, as when all diverged, the lowest lr."""
    return min(sorted(grid), key=grid.__getitem__)


def search_length(loss_after: Callable[[int], float], steps: int, target: float) -> dict[int, float]:
    """The loss by the length of the run: shorter ones until one misses the target, or else one longer."""
    losses = {steps: loss_after(steps)}
    for power in range(-1, -_MOST_SHORTENINGS - 1, -1) if losses[steps] <= target else [1]:
        length = round(steps * LENGTH_RATIO**power)
        losses[length] = loss_after(length)
        if losses[length] > target:
            break
    return dict(sorted(losses.items()))


def steps_to_reach(losses: dict[int, float], target: float) -> float:
    """Interpolated in the logarithm of the steps, and infinite if no run reached the target.

    The loss falls ever more slowly, so a straight line between two runs errs towards too many steps.
    """
    missed = None
    for steps, loss in losses.items():
        if loss <= target:
            if missed is None or math.isinf(losses[missed]):
                return steps
            return missed * (steps / missed) ** ((losses[missed] - target) / (losses[missed] - loss))
        missed = steps
    return math.inf
