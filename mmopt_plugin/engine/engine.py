"""Keeps a ``ParamInfo`` for each weight, and steps whichever of the weights it is asked to.

On a GPU the host's time adds to the kernels'. So the usual step works on whole lists, and looks at single
weights only when something has changed.
"""

from __future__ import annotations

import threading
from collections.abc import MutableMapping, Sequence
from contextlib import nullcontext
from itertools import chain, compress
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from mmopt_plugin import log
from mmopt_plugin.backends import choice, table
from mmopt_plugin.backends.param_info import ParamInfo
from mmopt_plugin.engine import notices
from mmopt_plugin.engine.algorithm import Algorithm, Group, describe_parameter, role_of
from mmopt_plugin.engine.bucket import Bucket, assign_backend
from mmopt_plugin.engine.first_use import kernel_failure
from mmopt_plugin.engine.flattening import Flattening
from mmopt_plugin.engine.history import History, outside_inference_mode
from mmopt_plugin.engine.replicas import Replicas
from mmopt_plugin.engine.settings import Settings, SettingsReader
from mmopt_plugin.engine.signals import HeldSignals
from mmopt_plugin.state.rounding import parameter_key
from mmopt_plugin.state.sharding import Shard, local
from mmopt_plugin.state.storage import convert_state, with_memory

_ONE_TILE = 1 << 17  # elements that the CPU back end steps in one call, which no Python handler can interrupt
_COPIES = (
    "steps channels_last weights on the CPU through contiguous copies, one weight at a time. The result is "
    "the same, but the step takes a few times as long as on contiguous weights."
)

States = MutableMapping[Tensor, dict[str, Any]]


class Engine:
    """Steps an optimizer's weights by its algorithm, each on the best back end for it.

    A weight's result depends on nothing but its own tensors, settings, index and step count.
    """

    def __init__(self, algorithm: Algorithm, name: str, history: History, flattening: Flattening) -> None:
        self.algorithm, self.history, self.flattening, self._name = algorithm, history, flattening, name
        self._reader = SettingsReader(algorithm, name)
        self._lock = threading.RLock()  # autograd runs the hooks of each device on a thread of its own

        # The groups as they were last seen. A parameter that is listed twice is here once, and steps once.
        self._layout: tuple[list[int], list[int]] = [], []
        self._params: list[Tensor] = []
        self._ids: list[int] = []
        self._group_numbers: list[int] = []
        self._places: dict[int, tuple[int, int, int]] = {}  # by id, as `place_of` gives them
        self._trained = 0

        self._infos: dict[int, ParamInfo] = {}  # by the parameter's id
        self._buckets: dict[ParamInfo | None, Bucket] = {}  # by their first weight, the stalest first
        self._owners: dict[int, Tensor] = {}  # by the weight's address

    def info_of(self, param: Tensor) -> ParamInfo | None:
        """Return what is known of a weight, or None before its first step."""
        return self._infos.get(id(param))

    def step(self, groups: Sequence[Group], states: States, replicas: Replicas | None = None) -> None:
        """Step every parameter that has a gradient. ``replicas`` may share the work on whole matrices."""
        self._refuse_graph_capture()
        with self._lock, HeldSignals(), torch.no_grad():
            self.history.record_step(self._name)
            self._follow(groups)
            params, ids, numbers = self._params, self._ids, self._group_numbers
            grads = [param.grad for param in params]
            if NoneType in map(type, grads):
                has_grad = [grad is not None for grad in grads]
                params, grads = list(compress(params, has_grad)), list(compress(grads, has_grad))
                ids, numbers = list(compress(ids, has_grad)), list(compress(numbers, has_grad))
            if params:
                settings, lrs = self._reader.read_all(groups)
                settings, lrs = [settings[n] for n in numbers], [lrs[n] for n in numbers]
                infos = list(map(self._infos.get, ids))
                self._step(params, infos, grads, settings, lrs, groups, states, replicas)
                self.history.record_step(self._name)

    def step_some(self, params: list[Tensor], groups: Sequence[Group], states: States) -> None:
        """Step these parameters, which have gradients, without looking at the others."""
        self._refuse_graph_capture()
        # Holding signals takes a third as long as stepping one small weight, which needs no holding.
        info = self._infos.get(id(params[0])) if len(params) == 1 else None
        is_direct = info and info.backend == "cpu" and info.shard.mesh is None and not info.is_copied
        is_one_call = is_direct and params[0].numel() <= _ONE_TILE
        with self._lock, nullcontext() if is_one_call else HeldSignals(), torch.no_grad():
            infos, grads, settings, lrs = [], [], [], []
            for param in params:
                number, _, index = self.place_of(param, groups)
                if index in self.history.stepped:  # so the next step has begun
                    self.history.record_step(self._name)
                current, lr = self._reader.read(groups[number], number)
                infos.append(self._infos.get(id(param)))
                grads.append(param.grad)
                settings.append(current)
                lrs.append(lr)
            self._step(params, infos, grads, settings, lrs, groups, states)
            if len(self.history.stepped) >= self._trained:  # counted again, since some may have been unfrozen
                trained = sum(param.requires_grad and param.numel() > 0 for param in self._params)
                self._trained = trained or len(self._params)
                if len(self.history.stepped) >= self._trained:
                    self.history.record_step(self._name)

    def place_of(self, param: Tensor, groups: Sequence[Group]) -> tuple[int, int, int]:
        """Return a weight's group's number, its position in that group, and its index among all weights."""
        try:
            place = self._places[id(param)]
            if groups[place[0]]["params"][place[1]] is param:
                return place
        except (KeyError, IndexError):
            pass
        self._follow(groups)
        if id(param) not in self._places:
            raise ValueError(f"{self._name} does not hold this parameter, of shape {tuple(param.shape)}.")
        return self._places[id(param)]

    def current_history(self) -> History:
        with self._lock:
            self.history.record_step(self._name)
        return self.history

    def _refuse_graph_capture(self) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{self._name}'s step cannot be captured in a CUDA graph: each replay would use the same "
                "step count, lr and random bits. Capture only forward and backward, and step after them."
            )

    def _follow(self, groups: Sequence[Group]) -> None:
        """Catch up with parameters that other code has added, removed or reordered."""
        members = [group["params"] for group in groups]
        if (layout := (list(map(len, members)), list(map(id, chain.from_iterable(members))))) == self._layout:
            return
        self.flattening.check(groups)
        self._layout, self._params, self._places, self._trained = layout, [], {}, 0
        places = ((p, number, at) for number, held in enumerate(members) for at, p in enumerate(held))
        for index, (param, number, position) in enumerate(places):
            if id(param) not in self._places:
                self._params.append(param)
                self._places[id(param)] = number, position, index
        self._ids, self._group_numbers = list(self._places), [place[0] for place in self._places.values()]
        indices = {key: place[2] for key, place in self._places.items()}  # which key the random bits
        self._infos = {key: info for key, info in self._infos.items() if indices.get(key) == info.index}
        self._owners = {address: param for address, param in self._owners.items() if id(param) in indices}
        self._buckets = {}

    def _step(
        self,
        params: list[Tensor],
        infos: list[Any],
        grads: list[Any],
        settings: list[Settings],
        lrs: list[Any],
        groups: Sequence[Group],
        states: States,
        replicas: Replicas | None = None,
    ) -> None:
        bucket = self._buckets.get(infos[0])
        if bucket is None or bucket.infos != infos:
            bucket = Bucket(self.algorithm, infos) if all(infos) else None
        if bucket is None or (inputs := bucket.check(grads, settings, states)) is None:
            bucket = Bucket(self.algorithm, self._current_infos(params, settings, groups, states))
            inputs = bucket.check(grads, settings, states)
            assert inputs is not None
        self._keep(bucket)
        bucket.step(*inputs, settings, lrs, replicas.meet(bucket.infos) if replicas else None)
        self.history.stepped.update(bucket.indices)

    def _keep(self, bucket: Bucket) -> None:
        """Keep a bucket for its next step, and drop the stalest: a changing set of experts makes new ones."""
        is_new = self._buckets.pop(bucket.infos[0], None) is not bucket
        self._buckets[bucket.infos[0]] = bucket
        if is_new and len(bucket.infos) > 1:
            held = sum(len(each.infos) for each in self._buckets.values())
            while held > 2 * len(self._params):
                held -= len(self._buckets.pop(next(iter(self._buckets))).infos)

    def _current_infos(
        self, params: list[Tensor], settings: list[Settings], groups: Sequence[Group], states: States
    ) -> list[ParamInfo]:
        """Return these weights' ``ParamInfo``, made anew where it is missing or stale.

        Nothing has moved yet, so a refusal leaves no half step.
        """
        new = {}
        for param, current in zip(params, settings, strict=True):
            if info := self._infos.get(id(param)):
                if Bucket(self.algorithm, [info]).check([param.grad], [current], states):
                    continue
                del self._infos[id(param)]
                self._buckets.clear()  # or they would keep the old state alive
            number, position, index = self._places[id(param)]
            name = self.history.names[index] = describe_parameter(groups[number], position, index)
            if param.grad.layout is not torch.strided:  # type: ignore[union-attr]
                raise RuntimeError(f"{self._name} does not support sparse gradients, which {name} has.")
            if param.is_complex() or param.grad.is_complex():  # type: ignore[union-attr]
                raise RuntimeError(f"{self._name} does not support complex parameters or gradients: {name}.")
            try:
                with outside_inference_mode():
                    role = role_of(groups[number], position)
                    self._infos[id(param)] = new[name] = self._make_info(param, index, current, role, states)
            except ValueError as error:
                raise ValueError(f"{self._name} cannot step {name}: {error}.") from error
        notices.announce_slower_paths(self._name, new, groups, self.history)
        infos = [self._infos[id(param)] for param in params]
        if len(self._params) == 1:
            notices.notice_lone_parameter(self._name, infos[0], settings[0].group["seed"])
        return infos

    def _make_info(self, param: Any, index: int, settings: Settings, role: Any, states: States) -> ParamInfo:
        """Choose a weight's rule and back end, and bring its state into the declared form.

        Keys that other code put into the state stay.
        """
        algorithm, state = self.algorithm, states.get(param, {})
        shard = Shard.of(with_memory(param, "the weight"))
        if Shard.of(with_memory(param.grad, "its gradient")) != shard:
            raise ValueError("its gradient has another shape or other placements")
        resumed = algorithm.resume(param, state)
        group = algorithm.for_weight(param, settings.group, resumed, role)
        rule = algorithm.rule(shard.shape, group, resumed)
        backend, reason = "reference", None
        if param.numel():
            backend, reason = choice.choose(group["backend"], rule, local(param), local(param.grad))
            if self._shares_memory(param) and backend != "reference":
                backend, reason = "reference", "two parameters share their memory"
        row_major = backend != "reference" and table.needs_row_major(rule, param)
        declared = convert_state(
            resumed, rule.state, param, algorithm.packing, copy=False, contiguous=row_major
        )
        for key in (state.keys() & algorithm.own_keys) - declared.keys():
            del state[key]
        state.update(declared)

        rounding = parameter_key(group["seed"], index), group["stochastic_rounding"]
        info = ParamInfo(param, state, shard, rule, *rounding, self.history.outcome_of(index, param.device))
        info.index, info.structure, info.fallback_reason = index, settings.structure, reason
        if backend == "triton" and (failure := kernel_failure(algorithm, info, group)):
            backend, info.fallback_reason = "reference", failure.reason
            info.kernels_fail, info.kernels_disagree = True, failure.disagrees
        elif reason and (native := choice.BY_DEVICE.get(param.device.type)):
            info.kernels_fail = choice.import_failure(native) is not None
        assign_backend(info, backend, algorithm)
        info.is_copied = backend == "cpu" and any(info.batch_key.variant.channels_last)
        if info.is_copied and self.history.is_first_mention(_COPIES):
            log.logger.warning(f"{self._name} {_COPIES}")
        states[param] = state
        return info

    def _shares_memory(self, param: Tensor) -> bool:
        """Tell whether an earlier weight has the same address. The kernels would step both at once."""
        if not local(param).numel() or not (address := local(param).data_ptr()):
            return False
        owner = self._owners.get(address, param)
        if owner is not param and local(owner).data_ptr() == address:
            return True
        if len(self._owners) > 2 * len(self._params):  # offloading moves weights at every step
            self._owners = {local(held).data_ptr(): held for held in self._owners.values()}
        self._owners[address] = param
        return False
