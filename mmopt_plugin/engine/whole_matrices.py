"""Runs a rule's matrix function between its first two passes, in rounds, and on each matrix once.

The first pass writes each weight's update into its *work* tensor. The function replaces that by its result,
which the other passes read. On several processes, each weight has one *owner*, which applies the function.
Under DDP it sends the result to the others. Under FSDP2 a work tensor holds only a shard, so the shards
travel to the owner and back.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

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
    """The matrices that one weight is cut into, and the function to apply to them."""

    heights: tuple[int, ...]
    columns: int
    function: MatrixFunction

    @classmethod
    def of(cls, shape: Shape, rule: Rule) -> Matrices:
        assert rule.matrix_function is not None
        return cls(rule.matrix_rows, math.prod(shape[rule.row_dims :]), rule.matrix_function)

    @property
    def numel(self) -> int:
        return sum(self.heights) * self.columns

    def operations(self, device: torch.device) -> int:
        counts = Counter(self.heights).items()
        return sum(count * self.function.operations(rows, self.columns, device) for rows, count in counts)


def split_into_rounds(weights: Sequence[Matrices], ranks: int, device: torch.device) -> list[list[int]]:
    """List the places of each round's weights. It goes by global shapes, so all ranks agree."""
    sizes = [weight.numel for weight in weights]
    least = _LEAST_CPU_ROUND if device.type == "cpu" and ranks == 1 else _LEAST_ROUND
    budget, filled = max(ranks * max(least, *sizes), sum(sizes) // _ROUNDS), math.inf
    rounds: list[list[int]] = []
    for place in _by_shape(weights, range(len(weights))):
        if filled + sizes[place] > budget:
            rounds.append([])
            filled = 0
        rounds[-1].append(place)
        filled += sizes[place]
    return rounds


def _by_shape(weights: Sequence[Matrices], places: Iterable[int]) -> list[int]:
    """Sort places so that equal matrices come side by side, however many of them a weight has."""
    return sorted(places, key=lambda place: (weights[place].heights[0], *weights[place][1:]))


def share_out(weights: Sequence[Matrices], ranks: int, device: torch.device) -> list[list[int]]:
    """List the places that each rank owns. The costliest weight goes first, to whichever has least to do."""
    costs, loads = [weight.operations(device) for weight in weights], [0] * ranks
    owned: list[list[int]] = [[] for _ in loads]
    for place in sorted(range(len(weights)), key=lambda place: -costs[place]):
        owned[owner := loads.index(min(loads))].append(place)
        loads[owner] += costs[place]
    return [_by_shape(weights, places) for places in owned]


def _plan(weights: Sequence[Matrices], ranks: int, device: torch.device) -> Iterator[list[list[Matrices]]]:
    """Yield each round, as the weights of each owner."""
    for places in split_into_rounds(weights, ranks, device):
        members = [weights[place] for place in places]
        yield [[members[place] for place in owned] for owned in share_out(members, ranks, device)]


def operations_per_rank(weights: Sequence[Matrices], ranks: int, device: torch.device) -> int:
    """Count the operations that a step waits for: in each round, those of the busiest owner."""
    plan = _plan(weights, ranks, device)
    return sum(max(sum(each.operations(device) for each in owned) for owned in owners) for owners in plan)


def peak_elements(weights: Sequence[Matrices], ranks: int, device: torch.device, *, is_sharded: bool) -> int:
    """Count the most elements of work tensors that any rank holds at once for these weights."""
    peak = in_flight = 0
    for owners in _plan(weights, ranks, device):
        size = sum(weight.numel for owned in owners for weight in owned)
        for stacks in map(_Stacks, filter(None, owners)):
            held = size // ranks + 2 * stacks.size if is_sharded and ranks > 1 else size + in_flight
            peak = max(peak, held + stacks.temporaries)
        in_flight = size * (ranks > 1)
    return peak


class _Stacks:
    """Whole weights in one buffer, in the order given. Equal matrices in a row share their products."""

    def __init__(self, weights: Sequence[Matrices]) -> None:
        self.spans: list[slice] = []
        self.size = 0
        self._stacks: list[list[Any]] = []  # each one's start and count, and its rows, columns and function
        for heights, columns, function in weights:
            if not self._is_last(heights[0], columns, function):
                self.size = padded(self.size)  # the kernels count on aligned addresses
            start = self.size
            for rows in heights:
                if not self._is_last(rows, columns, function):
                    self._stacks.append([self.size, 0, rows, columns, function])
                self._stacks[-1][1] += 1
                self.size += rows * columns
            self.spans.append(slice(start, self.size))

    def _is_last(self, *kind: Any) -> bool:
        return bool(self._stacks) and self._stacks[-1][2:] == list(kind)

    @property
    def temporaries(self) -> int:
        return max(count * function.temporaries(*shape) for _, count, *shape, function in self._stacks)

    def apply_(self, buffer: Tensor) -> None:
        for start, count, rows, columns, function in self._stacks:
            function.apply_(buffer[start : start + count * rows * columns].view(count, rows, columns))


class Round:
    """Applies the matrix functions of weights that have one device and dtype, and are whole on each rank.

    The ranks of ``group`` hold equal copies, and share the work. Without one, this process does it all.
    """

    def __init__(self, infos: Sequence[ParamInfo], group: Any) -> None:
        weights = [Matrices.of(info.shard.shape, info.rule) for info in infos]
        self._group, self._device = group, infos[0].weight.device
        self._rank: int = group.rank() if group else 0
        self._dtype = weights[0].function.work_dtype(infos[0].param.dtype, self._device)
        owned = share_out(weights, group.size() if group else 1, self._device)
        self._stacks = [_Stacks([weights[place] for place in places]) for places in owned]
        spans, self._sizes = self._lay_out(infos, owned)
        self._spans = [span for _, span in sorted(zip(itertools.chain(*owned), spans, strict=True))]

    def _lay_out(self, infos: Sequence[ParamInfo], owned: list[list[int]]) -> tuple[list[slice], list[int]]:
        """Return the work tensors' spans in the order of their owners, and the size of each owner's part."""
        sizes = [padded(stacks.size) for stacks in self._stacks]
        starts = zip(itertools.accumulate(sizes, initial=0), self._stacks, strict=False)
        return [slice(at + s.start, at + s.stop) for at, stacks in starts for s in stacks.spans], sizes

    def allocate(self) -> tuple[Tensor, list[Tensor]]:
        """Allocate one buffer, and return it with each weight's flat work tensor in it."""
        buffer = torch.empty(sum(self._sizes), dtype=self._dtype, device=self._device)
        return buffer, [buffer[span] for span in self._spans]

    def start(self, buffer: Tensor) -> list[Any]:
        """Apply the functions, and return the transfers to wait for before the buffer is read."""
        parts = buffer.split(self._sizes)
        self._stacks[self._rank].apply_(parts[self._rank])
        return [
            dist.broadcast(part, dist.get_global_rank(self._group, owner), self._group, async_op=True)
            for owner, part in enumerate(parts)
            if self._group and len(part)
        ]


class ShardedRound(Round):
    """A round of weights whose rows are spread over the ranks of ``group``."""

    def _lay_out(self, infos: Sequence[ParamInfo], owned: list[list[int]]) -> tuple[list[slice], list[int]]:
        self._mesh_device = infos[0].shard.mesh.device_type  # not the weights', if they are offloaded
        # What this rank receives is each rank's rows of its own weights.
        own = list(zip(owned[self._rank], self._stacks[self._rank].spans, strict=True))
        self._places = [
            [_rows_of(span, infos[place].shard.shape, rank, len(owned)) for place, span in own]
            for rank in range(len(owned))
        ]
        self._pieces, self._received = _laid_out([[s.stop - s.start for s in each] for each in self._places])
        return _laid_out([[math.prod(infos[place].shard.local_shape) for place in each] for each in owned])

    def start(self, buffer: Tensor) -> list[Any]:
        sent, stacks = buffer.to(self._mesh_device), self._stacks[self._rank]
        received, whole = sent.new_empty(sum(self._received)), sent.new_empty(stacks.size)
        dist.all_to_all_single(received, sent, self._received, self._sizes, group=self._group)
        if pieces := [received[piece] for piece in self._pieces]:  # a rank may own nothing
            places = [whole[place] for place in itertools.chain(*self._places)]
            torch._foreach_copy_(places, pieces)
            stacks.apply_(whole)
            torch._foreach_copy_(pieces, places)
        dist.all_to_all_single(sent, received, self._sizes, self._received, group=self._group)
        buffer.copy_(sent)
        return []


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
