"""Weights that are stepped in one call: passes over their batches, with one all-reduce between passes."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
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
from mmopt_plugin.engine.replicas import Sharing
from mmopt_plugin.engine.settings import Settings
from mmopt_plugin.engine.whole_matrices import Matrices, Round, ShardedRound, split_into_rounds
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
    """The weights that one call steps. It is kept for their next step, which then costs the host little."""

    def __init__(self, algorithm: Algorithm, infos: list[ParamInfo]) -> None:
        self.infos, self._at_step = infos, algorithm.at_step
        self.indices = [info.index for info in infos if info.batch_key]  # of those that report an outcome
        self._params = [info.param for info in infos]
        self._states = [info.state for info in infos]
        self._structures = [info.structure for info in infos]
        self._fingerprint = Fingerprint.join([info.fingerprint for info in infos])
        self._checked_settings: list[Settings] = []
        self._tabled_settings: list[Settings] = []
        self._runners: dict[Any, list[_PassRunner]] = {}  # by the processes that share the work

    def check(
        self, grads: Sequence[Any], settings: list[Settings], states: Mapping[Tensor, State]
    ) -> tuple[list[int], list[int]] | None:
        """Return the gradients' addresses and the step counts, or None if any ``ParamInfo`` is stale."""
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

    def step(
        self,
        addresses: list[int],
        steps: list[int],
        settings: list[Settings],
        lrs: list[Any],
        sharing: Sharing | None = None,
    ) -> None:
        if (runners := self._runners.get(sharing)) is None:
            with outside_inference_mode():
                runners = self._runners[sharing] = self._make_runners(
                    type(settings[0].hyperparameters), sharing
                )
        steps = [step + 1 for step in steps]
        for state, step in zip(self._states, steps, strict=True):
            state["step"] = step
        inputs = self._inputs(addresses, steps, settings, lrs)
        unfinished = None
        for each in runners:  # a round's results travel while the next runner works
            earlier, unfinished = unfinished, each.start(inputs)
            if earlier:
                earlier()
        if unfinished:
            unfinished()
        shards = list(map(sharding.local, self._params)) if any(each.shards for each in runners) else []
        _increment_versions(self._params + shards)

    def _make_runners(self, hyperparameters: Any, sharing: Sharing | None) -> list[_PassRunner]:
        """Give each round of matrices a runner, as their work tensors take turns, and all others one."""
        plain, with_function, runners = {}, defaultdict(list), []
        for row, info in enumerate(self.infos):
            if info.batch_key and info.rule.matrix_function:
                group = sharing.group if sharing and info.param in sharing.weights else info.shard.group
                key = info.weight.device, group, info.param.dtype, info.shard.mesh, info.shard.placements
                with_function[key].append(row)
            elif info.batch_key:
                plain[row] = info
        for (device, group, *_), rows in with_function.items():
            infos = [self.infos[row] for row in rows]
            weights = [Matrices.of(info.shard.shape, info.rule) for info in infos]
            for places in split_into_rounds(weights, group.size() if group else 1, device):
                members = {rows[place]: infos[place] for place in places}
                round_ = (ShardedRound if infos[0].shard.group else Round)(list(members.values()), group)
                runners.append(_PassRunner(members, hyperparameters, round_))
        return [*runners, _PassRunner(plain, hyperparameters)] if plain else runners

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


class _PassRunner:
    """Takes weights through their passes side by side. ``members`` has them by their row in the bucket."""

    def __init__(
        self, members: dict[int, ParamInfo], hyperparameters: Any, round_: Round | None = None
    ) -> None:
        rows: dict[Any, list[int]] = defaultdict(list)
        shards: dict[Any, list[ParamInfo]] = defaultdict(list)  # those whose sums travel in one message
        for row, info in members.items():
            rows[key := info.batch_key].append(row)
            if key.is_sharded:
                shards[key.device, info.sums[0].dtype, info.shard.mesh, info.shard.placements].append(info)
        self.shards, self._rows = list(shards.values()), list(members)
        self._passes = 1 + max(key.reductions for key in rows)
        self._round = round_
        self._batches: list[tuple[Batch, np.ndarray]] = []
        # The reference goes last, so that a GPU runs the fused kernels while the host issues its operations.
        for key in sorted(rows, key=lambda key: key.backend == "reference"):
            table = [members[row].row for row in rows[key]]
            batch = choice.load(key.backend).Batch(key.variant, hyperparameters, table)
            self._batches.append((batch, np.array(rows[key])))

    def start(self, inputs: Inputs) -> Callable[[], None] | None:
        """Step the weights. If their results are still travelling, return the function that does the rest."""
        work: dict[int, Tensor] = {}
        if self._round:
            buffer, tensors = self._round.allocate()
            work.update(zip(self._rows, tensors, strict=True))
        for batch, rows in self._batches:
            own = inputs.take(rows) if len(rows) < len(inputs.steps) or self._round else inputs
            batch.begin(own._replace(work=[work[row] for row in rows]) if self._round else own)
        if not self.shards and not self._round:
            for batch, _ in self._batches:
                for index in range(self._passes):
                    batch.run(index)
            return None
        self._run_pass(0)
        transfers = self._round.start(buffer) if self._round else []

        def finish() -> None:
            for transfer in transfers:
                transfer.wait()
            for index in range(1, self._passes):
                self._run_pass(index)
            work.clear()  # the kernels know the buffer only by its address, so it had to be held until now

        if transfers:
            return finish
        finish()
        return None

    def _run_pass(self, index: int) -> None:
        for batch, _ in self._batches:
            batch.run(index)
        for infos in self.shards:
            if sums := [info.sums[index] for info in infos if index < len(info.sums)]:
                sharding.all_reduce(sums, infos[0].shard, reach_replicas=index == 0)


def _increment_versions(tensors: list[Tensor]) -> None:
    try:
        torch.autograd.graph.increment_version(tensors)
    except (TypeError, RuntimeError):  # torch 2.4 takes one at a time
        for tensor in tensors:
            torch.autograd.graph.increment_version(tensor)
