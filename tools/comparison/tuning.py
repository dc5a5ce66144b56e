"""The searches for an optimizer's best lr and weight decay, and for the steps that it needs to a loss."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

LENGTH_RATIO = 1.5
_MOST_LRS, _MOST_SHORTENINGS = 10, 4


def search_lr(loss_at: Callable[[float], float], start: float) -> dict[float, float]:
    """The loss by lr, on a grid of factors of 2 that grows until its best has a worse one on each side."""
    grid = {start: loss_at(start)}
    while len(grid) < _MOST_LRS:
        best = best_of(grid)
        if min(grid) < best < max(grid):
            return dict(sorted(grid.items()))
        lr = best / 2 if best == min(grid) else best * 2
        grid[lr] = loss_at(lr)
    raise RuntimeError(f"The best lr is still at the edge of these, with their losses: {grid}")


def search_decay(loss_at: Callable[[float], float], start: float) -> dict[float, float]:
    """The loss by weight decay: none, ``start``, and then factors of 3 for as long as that helps."""
    grid, decay = {0.0: loss_at(0.0)}, start
    while best_of(grid) == max(grid) and len(grid) < _MOST_LRS:
        grid[decay], decay = loss_at(decay), float(f"{3 * decay:g}")
    return grid


def best_of(grid: dict[float, float]) -> float:
    """Of equal losses, as when all diverged, the lowest setting."""
    return min(sorted(grid), key=grid.__getitem__)


def search_length(
    loss_after: Callable[[int], float], steps: int, targets: Collection[float]
) -> dict[int, float]:
    """The loss by the run's length: shorter runs until one misses every target, and perhaps one longer."""
    losses = {steps: loss_after(steps)}
    if losses[steps] > min(targets):
        longer = round(steps * LENGTH_RATIO)
        losses[longer] = loss_after(longer)
    for power in range(1, _MOST_SHORTENINGS + 1):
        if losses[min(losses)] <= max(targets):
            shorter = round(steps / LENGTH_RATIO**power)
            losses[shorter] = loss_after(shorter)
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
