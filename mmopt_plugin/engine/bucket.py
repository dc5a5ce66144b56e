"""Weights that are stepped in one call: passes over their batches, with one all-reduce between passes."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from operator import is_, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmopt_plugin.backends import choice
from mmopt_plugin.backends.param_info import Batch, Inputs, ParamInfo
from mmopt_plugin.engine.algorithm import Algorithm, State
from mmopt_plugin.engine.fingerprint import Fingerprint
from mmopt_plugin.engine.history import outside_inference_mode
from mmopt_plugin.engine.settings import Settings
from mmopt_plugin.state import sharding

_STEP = itemgetter("step")


@functools.cache  # with one object for each set of values, a key can hash by its identity, which is fast
@dataclass(frozen=True, eq=False)
class _BatchKey:
    backend: str
    variant: Hashable
    device: torch.device
    reductions: int
    is_sharded: bool


def assign_backend(info: ParamInfo, backend: str, algorithm: Algorithm) -> None:
    """Describe a weight once for its back end, so that any bucket with it is quickly put together."""
    info.backend = backend
    if info.param.numel():
        module, is_sharded = choice.load(backend), info.shard.mesh is not None
        variant, device = module.variant_of(info), info.weight.device
        info.batch_key = _BatchKey(backend, variant, device, len(info.sums), is_sharded)
        info.row = module.describe(info)
    is_ours = [key in algorithm.own_keys and isinstance(value, Tensor) for key, value in info.state.items()]
    fingerprint, _ = Fingerprint.take([info.param], [info.param.grad], [info.state], is_ours)
    info.fingerprint = fingerprint.transposed()


class Bucket:
    """It is kept for the next step of the same weights, which then costs the host little."""

    def __init__(self, algorithm: Algorithm, infos: list[ParamInfo]) -> None:
        self.infos, self._at_step = infos, algorithm.at_step
        self.indices = [info.index for info in infos if info.batch_key]  # of those that report an outcome
        self._params = [info.param for info in infos]
        self._states = [info.state for info in infos]
        self._structures = [info.structure for info in infos]
        self._fingerprint = Fingerprint.join([info.fingerprint for info in infos])
        self._checked_settings: list[Settings] = []
        self._tabled_settings: list[Settings] = []
        self._batches: list[tuple[Batch, np.ndarray]] | None = None

    def check(
        self, grads: Sequence[Any], settings: list[Settings], states: Mapping[Tensor, State]
    ) -> tuple[list[int], list[int]] | None:
        """The gradients' addresses and the step counts, or None if any weight's ``ParamInfo`` is stale."""
        if settings != self._checked_settings and [each.structure for each in settings] != self._structures:
            return None
        self._checked_settings = settings
        if not all(map(is_, map(states.get, self._params), self._states)):
            return None
        try:
            found, addresses = Fingerprint.take(self._params, grads, self._states, self._fingerprint.is_ours)
            steps = list(map(_STEP, self._states))
        except (KeyError, TypeError, RuntimeError):  # state is gone or is no tensor; or a gradient is sparse
            return None
        return (addresses, steps) if found == self._fingerprint and set(map(type, steps)) == {int} else None

    def step(self, addresses: list[int], steps: list[int], settings: list[Settings], lrs: list[Any]) -> None:
        if (batches := self._batches) is None:
            with outside_inference_mode():
                batches = self._batches = self._sort_into_batches(type(settings[0].hyperparameters))
        steps = [step + 1 for step in steps]
        for state, step in zip(self._states, steps, strict=True):
            state["step"] = step
        inputs = self._inputs(addresses, steps, settings, lrs)
        for batch, rows in batches:
            batch.begin(inputs.take(rows) if len(rows) < len(steps) else inputs)
        if not self._shards:
            for batch, _ in batches:
                for phase in range(self._phases):
                    batch.run(phase)
            _increment_versions(self._params)
            return
        for phase in range(self._phases):
            for batch, _ in batches:
                batch.run(phase)
            for infos in self._shards:
                if sums := [info.sums[phase] for info in infos if phase < len(info.sums)]:
                    sharding.all_reduce(sums, infos[0].shard, reach_replicas=phase == 0)
        _increment_versions(self._params + list(map(sharding.local, self._params)))

    def _sort_into_batches(self, hyperparameters: Any) -> list[tuple[Batch, np.ndarray]]:
        """Each batch with its weights' places in the bucket."""
        rows: dict[Any, list[int]] = defaultdict(list)
        shards: dict[Any, list[ParamInfo]] = defaultdict(list)  # those whose sums travel in one message
        for row, info in enumerate(self.infos):
            if key := info.batch_key:
                rows[key].append(row)
                if key.is_sharded:
                    shards[key.device, info.sums[0].dtype, info.shard.mesh, info.shard.placements].append(
                        info
                    )
        self._shards, self._phases = list(shards.values()), 1 + max((k.reductions for k in rows), default=0)
        batches = []
        # The reference goes last, so that a GPU runs the fused kernels while the host issues its operations.
        for key in sorted(rows, key=lambda key: key.backend == "reference"):
            table = [self.infos[row].row for row in rows[key]]
            batch = choice.load(key.backend).Batch(key.variant, hyperparameters, table)
            batches.append((batch, np.array(rows[key])))
        return batches

    def _inputs(
        self, addresses: list[int], steps: list[int], settings: list[Settings], lrs: list[float | Tensor]
    ) -> Inputs:
        device_lrs: list[Tensor | None] = []
        if set(map(type, lrs)) != {float}:
            device_lrs = [lr if isinstance(lr, Tensor) else None for lr in lrs]
            lrs = [0.0 if isinstance(lr, Tensor) else lr for lr in lrs]
        counts, first = np.array(steps, np.int64), settings[0].hyperparameters
        if len(steps) == 1:  # on a single row, Python's floats are ten times as fast as NumPy's arrays
            table = np.array([self._at_step(first, steps[0]) if self._at_step else first], np.float64)
        else:
            if settings != self._tabled_settings:
                packed = bytearray().join([each.packed for each in settings])
                self._tabled_settings, self._table = settings, np.frombuffer(packed).reshape(len(steps), -1)
            table = self._table
            if self._at_step:
                table = np.array(self._at_step(first._make(table.T), counts)).T
        table[:, 0] = lrs
        return Inputs(np.array(addresses, np.int64), counts, table, device_lrs)


def _increment_versions(tensors: list[Tensor]) -> None:
    try:
        torch.autograd.graph.increment_version(tensors)
    except (TypeError, RuntimeError):  # torch 2.4 takes one at a time
        for tensor in tensors:
            torch.autograd.graph.increment_version(tensor)
