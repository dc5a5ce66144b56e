"""Tells which weights Muon takes from nothing but the order of their shapes, as ``parameters()`` gives it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from mmopt_plugin.algorithms.muon import Split, suits_muon
from mmopt_plugin.optimizers.muon_roles import RGB, Role, fused_parts, is_stack, role_of_stack
from mmopt_plugin.state.spec import Shape

_LONGEST_BLOCK = 1024  # weights; each expert may have its own
_TALLEST_TABLE = 9  # rows of a block's table of shifts, scales and gates


def roles_by_shape(weights: Sequence[Tensor]) -> dict[int, Role]:
    """Return each weight's role by its ``id``, or nothing if the shapes show no blocks.

    The layers from the first repeated block to the last are hidden. Vectors are passed over, since trainers
    often put them into a group of their own. A list without any is the user's own choice of matrices.
    """
    matrices = [weight for weight in weights if weight.dim() > 1]
    shapes = [tuple(weight.shape) for weight in matrices]
    if len(matrices) == len(weights) or not (runs := list(_repeats(shapes))):
        return {}
    # Equal layers in a row are the blocks only of a model that has no others, such as a plain ResNet.
    runs = [run for run in runs if len(set(shapes[run])) > 1] or runs
    body = matrices[min(run.start for run in runs) : max(run.stop for run in runs)]
    tallest = max(
        shape[0] for run in runs for shape in shapes[run]
    )  # a vocabulary between two stacks is more
    if all(weight.dim() == 4 for weight in body):  # a convolutional network repeats little, and all is hidden
        body, tallest = matrices[1:-1], max(shape[0] for shape in shapes)
    layers = [w for w in body if suits_muon(tuple(w.shape)) and len(w) <= tallest and w.shape[1] != RGB]
    stacks = list({weight.shape: weight for weight in body if is_stack(weight)}.values())
    roles = dict.fromkeys(map(id, weights), Role(False, 1))
    for weight, following in itertools.zip_longest(layers, layers[1:]):
        if len(weight) > _TALLEST_TABLE or (following is not None and following.shape[1] == len(weight)):
            roles[id(weight)] = Role(True, _split(weight, following))
    return roles | {id(weight): role_of_stack(weight, stacks) for weight in body if is_stack(weight)}


def _repeats(shapes: Sequence[Shape]) -> Iterator[slice]:
    """Yield each stretch in which the shapes of a block come two or more times in a row."""
    numbers = {shape: number for number, shape in enumerate(set(shapes))}
    codes, seen = np.array([numbers[shape] for shape in shapes]), set()
    for period in range(1, min(len(shapes) // 2, _LONGEST_BLOCK) + 1):
        repeats = np.concatenate([[False], codes[period:] == codes[:-period], [False]])
        edges = np.flatnonzero(repeats[1:] != repeats[:-1]).reshape(-1, 2)
        for start, end in edges[edges[:, 1] - edges[:, 0] >= period].tolist():
            if (start, stop := end + period) not in seen:  # or it is a multiple of a shorter period
                seen.add((start, stop))
                if _is_a_block(set(shapes[start : start + period])):
                    # One shape more is chance, such as a pooler that has that of the next block's queries.
                    yield slice(start, stop - ((stop - start) % period == 1))


def _is_a_block(shapes: set[Shape]) -> bool:
    """Tell a block from an embedder, which may come twice too: its two layers start from an outside width."""
    outputs = {shape[0] for shape in shapes}
    widest = max(shapes, key=lambda shape: shape[0] / shape[1])
    return len(shapes) > 2 or (widest[1] in outputs and widest[0] >= widest[1] * len(shapes))


def _split(weight: Tensor, following: Tensor | None) -> Split:
    """Split a layer that widens more than the following one narrows back."""
    rows, width = weight.shape[:2]
    if rows <= width or math.prod(weight.shape[2:]) > 1 or following is None or following.shape[1] == rows:
        return 1
    split = fused_parts(weight, following.shape[1]) if len(following) == width else None
    if isinstance(split, int) or len(split or ()) > 3:  # three unequal parts could as well be chance
        return split or 1
    return 6 if rows == 6 * width else 1  # adaLN's modulation
