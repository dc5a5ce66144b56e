"""Runs a rule's matrix function between its first two passes, in rounds, and on each matrix once.

The first pass writes each weight's update into its *work* tensor. The function replaces that by its result,
which the other passes read. Under FSDP2 a work tensor holds only a shard, so the shards travel to one rank
and back.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mmopt_plugin.backends.param_info import ParamInfo, padded
from mmopt_plugin.backends.rule import MatrixFunction, Rule
from mmopt_plugin.state.spec import Shape

# The temporaries are those of one round, and there are about this many however large the model is.
_ROUNDS = 32
# The elements that make a round worth its launches or collectives; and worth its calls on one CPU.
_LEAST_ROUND, _LEAST_CPU_ROUND = 1 << 23, 1 << 18


class Matrices(NamedTuple):
    """Equal matrices, such as those that one weight is cut into, and the function to apply to them."""

    rows: int
    columns: int
    function: MatrixFunction
    count: int  # type: ignore[assignment]

    @classmethod
    def of(cls, shape: Shape, rule: Rule) -> Matrices:
        assert rule.matrix_function is not None
        count = rule.matrix_count
        return cls(shape[0] // count, math.prod(shape[1:]), rule.matrix_function, count)

    @property
    def numel(self) -> int:
        return self.count * self.rows * self.columns

    @property
    def operations(self) -> int:
        return self.count * self.function.operations(self.rows, self.columns)


def split_into_rounds(weights: Sequence[Matrices], ranks: int, device: torch.device) -> list[list[int]]:
    """List the places of each round's weights. It goes by global shapes, so all ranks agree."""
    sizes = [weight.numel for weight in weights]
    least = _LEAST_CPU_ROUND if device.type == "cpu" and ranks == 1 else _LEAST_ROUND
    budget, filled = max(ranks * max(least, *sizes), sum(sizes) // _ROUNDS), math.inf
    rounds: list[list[int]] = []
    for place in sorted(range(len(weights)), key=weights.__getitem__):  # equal shapes side by side
        if filled + sizes[place] > budget:
            rounds.append([])
            filled = 0
        rounds[-1].append(place)
        filled += sizes[place]
    return rounds


def owners_of(weights: Sequence[Matrices], ranks: int) -> list[int]:
    """Give each weight to a rank: the costliest first, to whichever has least to do so far."""
    loads, owners = [0] * ranks, [0] * len(weights)
    for place in sorted(range(len(weights)), key=lambda place: -weights[place].operations):
        owners[place] = loads.index(min(loads))
        loads[owners[place]] += weights[place].operations
    return owners


def peak_elements(weights: Sequence[Matrices], ranks: int, device: torch.device) -> int:
    """Count the most elements of work tensors that any rank holds at once for these weights."""
    peak = 0
    for places in split_into_rounds(weights, ranks, device):
        members = [weights[place] for place in places]
        owners = owners_of(members, ranks)
        shards = sum(weight.numel for weight in members) // ranks if ranks > 1 else 0
        for rank in set(owners):
            stacks = _Stacks([weight for weight, owner in zip(members, owners, strict=True) if owner == rank])
            peak = max(peak, shards + stacks.size * min(ranks, 2) + stacks.temporaries)
    return peak


class _Stacks:
    """Whole weights in one buffer, where equal matrices lie side by side and so share their products."""

    def __init__(self, weights: Sequence[Matrices]) -> None:
        alike = defaultdict(list)
        for place, weight in enumerate(weights):
            alike[weight[:3]].append(place)
        self.spans, self.size = [slice(0)] * len(weights), 0
        self._stacks: list[tuple[slice, Matrices]] = []
        for key, places in alike.items():
            start = self.size = padded(self.size)  # the kernels count on aligned addresses
            for place in places:
                self.spans[place] = slice(self.size, self.size + weights[place].numel)
                self.size += weights[place].numel
            stack = Matrices(*key, sum(weights[place].count for place in places))
            self._stacks.append((slice(start, self.size), stack))

    @property
    def temporaries(self) -> int:
        return max(
            each.count * each.function.temporaries(each.rows, each.columns) for _, each in self._stacks
        )

    def apply_(self, buffer: Tensor) -> None:
        for span, (rows, columns, function, count) in self._stacks:
            function.apply_(buffer[span].view(count, rows, columns))


class Round:
    """Applies the matrix functions of one round's weights, which have the same device, dtype and sharding."""

    def __init__(self, infos: Sequence[ParamInfo]) -> None:
        weights = [Matrices.of(info.shard.shape, info.rule) for info in infos]
        first, self._group = infos[0], infos[0].shard.group
        self._device = first.weight.device
        self._dtype = weights[0].function.work_dtype(first.param.dtype, self._device)
        if self._group is None:
            self._stacks = _Stacks(weights)
            self._spans, self._size = self._stacks.spans, self._stacks.size
            return

        self._mesh_device = first.shard.mesh.device_type  # another than the weights', if they are offloaded
        ranks, own_rank = range(self._group.size()), self._group.rank()
        owners = owners_of(weights, len(ranks))
        owned = [[place for place, owner in enumerate(owners) if owner == rank] for rank in ranks]
        self._stacks = _Stacks([weights[place] for place in owned[own_rank]])

        # This rank's work tensors, in the order of their owners, are what it sends.
        sizes = [[math.prod(infos[place].shard.local_shape) for place in places] for places in owned]
        spans, self._sent = _laid_out(sizes)
        self._spans = [span for _, span in sorted(zip(itertools.chain(*owned), spans, strict=True))]
        self._size = sum(self._sent)

        # What it receives is each rank's rows of its own weights.
        self._places = [
            [
                _rows_of(span, infos[place].shard.shape, rank, len(ranks))
                for place, span in zip(owned[own_rank], self._stacks.spans, strict=True)
            ]
            for rank in ranks
        ]
        self._pieces, self._received = _laid_out([[s.stop - s.start for s in each] for each in self._places])

    def allocate(self) -> tuple[Tensor, list[Tensor]]:
        """Allocate one buffer, and return it with each weight's flat work tensor in it."""
        buffer = torch.empty(self._size, dtype=self._dtype, device=self._device)
        return buffer, [buffer[span] for span in self._spans]

    def run(self, buffer: Tensor) -> None:
        if self._group is None:
            self._stacks.apply_(buffer)
            return
        sent = buffer.to(self._mesh_device)
        received, whole = sent.new_empty(sum(self._received)), sent.new_empty(self._stacks.size)
        dist.all_to_all_single(received, sent, self._received, self._sent, group=self._group)
        if pieces := [received[piece] for piece in self._pieces]:  # a rank may own nothing
            places = [whole[place] for place in itertools.chain(*self._places)]
            torch._foreach_copy_(places, pieces)
            self._stacks.apply_(whole)
            torch._foreach_copy_(pieces, places)
        dist.all_to_all_single(sent, received, self._sent, self._received, group=self._group)
        buffer.copy_(sent)


def _rows_of(span: slice, shape: Shape, rank: int, ranks: int) -> slice:
    """Return the part of a whole weight's span that this rank holds under ``Shard(0)``."""
    size = -(-shape[0] // ranks) * math.prod(shape[1:])
    return slice(*(min(span.start + number * size, span.stop) for number in (rank, rank + 1)))


def _laid_out(sizes: list[list[int]]) -> tuple[list[slice], list[int]]:
    """Lay out what goes to each rank, given the sizes. Returns aligned spans, and each message's length."""
    flat = list(itertools.chain(*sizes))
    starts = itertools.accumulate(map(padded, flat), initial=0)
    spans = [slice(start, start + size) for size, start in zip(flat, starts, strict=False)]
    return spans, [sum(map(padded, each)) for each in sizes]
