"""The step loop: passes over batches of weights, with one reduction per mesh between passes."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmopt_plugin.backends import choice
from mmopt_plugin.backends.param_info import Batch, Inputs, ParamInfo
from mmopt_plugin.engine.algorithm import Algorithm
from mmopt_plugin.engine.settings import Settings
from mmopt_plugin.state import sharding


@dataclass(frozen=True, eq=False)
class BatchKey:
    """There is one object for each set of values, so that it hashes by identity, which is fast."""

    backend: str
    variant: Hashable
    device: torch.device
    reductions: int
    is_sharded: bool


_batch_key = functools.cache(BatchKey)


class Member(NamedTuple):
    """A weight, described once for its back end, so that any subset is quickly put together."""

    info: ParamInfo
    batch_key: BatchKey
    description: Any

    @classmethod
    def of(cls, info: ParamInfo, backend: str) -> Member:
        module, is_sharded = choice.load(backend), info.shard.mesh is not None
        key = _batch_key(backend, module.variant_of(info), info.weight.device, len(info.sums), is_sharded)
        return cls(info, key, module.describe(info))


class Schedule:
    """Steps one selection of weights, as often as that selection comes up."""

    def __init__(self, algorithm: Algorithm, members: Sequence[Member | None], hyperparameters: Any) -> None:
        """A weight without elements has None."""
        self._at_step, self._hyperparameters = algorithm.at_step, hyperparameters
        self._members = members  # they own the memory that the batches point into
        self._settings: list[Settings] = []
        rows: dict[BatchKey, list[int]] = defaultdict(list)
        for row, member in enumerate(members):
            if member:
                rows[member.batch_key].append(row)
        self._batches: list[tuple[Batch, np.ndarray]] = []
        # The reference goes last, so that a GPU runs the fused kernels while the host issues its operations.
        for key in sorted(rows, key=lambda key: key.backend == "reference"):
            descriptions = [members[row].description for row in rows[key]]  # type: ignore[union-attr]
            batch = choice.load(key.backend).Batch(key.variant, hyperparameters, descriptions)
            self._batches.append((batch, np.array(rows[key])))

        self._phases = 1 + max((key.reductions for key in rows), default=0)
        self.has_shards = any(key.is_sharded for key in rows)
        pools: dict[Any, list[ParamInfo]] = defaultdict(list)
        for member in filter(None, members if self.has_shards else ()):
            if (shard := member.info.shard).mesh is not None:
                sums = member.info.sums[0]
                pools[sums.device, sums.dtype, shard.mesh, shard.placements].append(member.info)
        self._pools = list(pools.values())

    def run(
        self, addresses: list[int], steps: list[int], settings: list[Settings], lrs: list[float | Tensor]
    ) -> None:
        inputs = self._inputs(addresses, steps, settings, lrs)
        for batch, rows in self._batches:
            batch.begin(inputs.take(rows) if len(rows) < len(steps) else inputs)
        if not self.has_shards:
            for batch, _ in self._batches:
                for phase in range(self._phases):
                    batch.run(phase)
            return
        for phase in range(self._phases):
            for batch, _ in self._batches:
                batch.run(phase)
            for pool in self._pools:
                if sums := [info.sums[phase] for info in pool if phase < len(info.sums)]:
                    sharding.all_reduce(sums, pool[0].shard, reach_replicas=phase == 0)

    def _inputs(
        self, addresses: list[int], steps: list[int], settings: list[Settings], lrs: list[float | Tensor]
    ) -> Inputs:
        device_lrs: list[Tensor | None] = []
        if set(map(type, lrs)) != {float}:
            device_lrs = [lr if isinstance(lr, Tensor) else None for lr in lrs]
            lrs = [0.0 if isinstance(lr, Tensor) else lr for lr in lrs]
        counts = np.array(steps, np.int64)
        if len(steps) == 1:  # on a single row, Python's floats are ten times as fast as NumPy's arrays
            h = settings[0].hyperparameters
            table = np.array([self._at_step(h, steps[0]) if self._at_step else h], np.float64)
        else:
            if settings != self._settings:
                packed = bytearray().join([each.packed for each in settings])
                self._settings, self._table = settings, np.frombuffer(packed).reshape(len(steps), -1)
            table = self._table
            if self._at_step:
                table = np.array(self._at_step(self._hyperparameters._make(table.T), counts)).T
        table[:, 0] = lrs
        return Inputs(np.array(addresses, np.int64), counts, table, device_lrs)
