"""Finds the processes that hold equal copies of the weights, so that they can share the work on matrices.

A collective hangs if one process stays away, as when a model trains on one rank alone, or after DDP's
``join``. So before each step the processes *meet* in their group's store, where waiting has a limit. All get
the same verdict, and unless all have come, each does the whole work itself, which gives the same result.
"""

from __future__ import annotations

import contextlib
import datetime
import os
import socket
import weakref
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mmopt_plugin import log
from mmopt_plugin.backends.param_info import ParamInfo

_PATIENCE = datetime.timedelta(seconds=10)
_MOST_MISSES = 3  # in a row. One alone may be a process that is still compiling or saving.
_COMPARED_WEIGHTS, _COMPARED_ELEMENTS = 8, 256  # in each step. The first step compares every weight.
_COUNT_BITS = 20

known_ddps: weakref.WeakSet[Any] = weakref.WeakSet()  # `building/ddp.py` adds each as it wraps its model
_first_meetings = Counter[tuple[str, str]]()  # of all optimizers, by the group's name and their subject


def note_ddps(model: nn.Module) -> None:
    """Remember a model's DDP wrappers, which may be older than the import of this package."""
    known_ddps.update(module for module in model.modules() if isinstance(module, DistributedDataParallel))


def averaging_ddps() -> list[Any]:
    """Return the DDPs that average gradients. Some subclasses only hold other DDPs."""
    return [ddp for ddp in known_ddps if hasattr(ddp, "reducer")]


@dataclass(frozen=True, eq=False)
class Sharing:
    """The processes that share the work, and the weights of which they hold equal copies."""

    group: Any
    weights: frozenset[Tensor]
    name: str  # of their meetings


class Replicas:
    """Decides for each step whether other processes share its work on whole matrices.

    Args:
        name: the optimizer's, for messages.
        are_copies: True if all processes hold copies of every weight, and None to go by DDP.
        across_machines: share with all of them, and not only with those on this machine.
    """

    def __init__(self, name: str, are_copies: bool | None, across_machines: bool) -> None:
        self._name, self._are_copies, self._across_machines = name, are_copies, across_machines
        self._sharing: Sharing | None = None
        self._misses = self._meetings = 0
        self._is_over = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._name, self._are_copies, self._across_machines)

    def meet(self, infos: Sequence[ParamInfo]) -> Sharing | None:
        """Return who shares this step's work, if any do. Unequal copies raise, before any weight moves."""
        if self._is_over or not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
            return None
        infos = [info for info in infos if info.rule.matrix_function and info.shard.mesh is None]
        if infos and self._sharing is None:
            self._sharing = self._find_partners(infos)
        if not (sharing := self._sharing) or not (infos := [i for i in infos if i.param in sharing.weights]):
            return None
        number, self._meetings = self._meetings, self._meetings + 1
        compared = infos
        if number:
            compared = [
                infos[(number * _COMPARED_WEIGHTS + i) % len(infos)] for i in range(_COMPARED_WEIGHTS)
            ]
        layout = [(info.index, info.rule.matrix_rows, info.rule.matrix_function) for info in infos]
        digest = zlib.crc32(_samples(compared), zlib.crc32(repr(layout).encode()))
        verdict = self._verdict(
            sharing.group, f"{sharing.name}/{number}", digest, f"{sharing.name}/{number - 1}"
        )
        if verdict == "unequal":
            raise RuntimeError(
                f"{self._name} shares its work among processes that should hold equal copies of the weights, "
                "but their weights, gradients or momentum differ. Call the model through its DDP wrapper, "
                "and load checkpoints on every process. If the copies are meant to differ, set "
                "share_work=False."
            )
        return sharing if verdict == "equal" else None

    def _find_partners(self, infos: Sequence[ParamInfo]) -> Sharing | None:
        """Meet all processes that may hold copies, and keep those that this one is to share with."""
        group, names = _copies_under_ddp({info.param for info in infos})
        subject = "ddp"
        if group is None and self._are_copies:
            group, names = dist.group.WORLD, {info.param: str(info.shard.shape) for info in infos}
            subject = str(zlib.crc32(repr(list(names.values())).encode()))
        if group is None:
            return self._give_up("no DDP wraps its weights. If all hold copies of them, set share_work=True")
        _first_meetings[group.group_name, subject] += 1
        name = f"mmopt_plugin/{subject}/{_first_meetings[group.group_name, subject]}"
        store, ranks = _store_of(group), dist.get_process_group_ranks(group)
        machine = "" if self._across_machines else f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}"
        store.set(f"{name}/rank {dist.get_rank()}", machine)
        stepped = [names[info.param] for info in infos if info.param in names]
        if (verdict := self._verdict(group, name, zlib.crc32(repr(stepped).encode()))) != "equal":
            self._is_over |= verdict == "unequal"  # as under ZeRO, where each steps other weights
            return None
        machines = defaultdict(list)
        for rank, where in zip(
            ranks, store.multi_get([f"{name}/rank {rank}" for rank in ranks]), strict=True
        ):
            machines[bytes(where)].append(rank)
        if len(machines) > 1 and len(ranks) < dist.get_world_size():  # all would have to make the new groups
            return self._give_up(
                "its DDP group spans machines. To share there, set share_across_machines=True"
            )
        if len(machines) > 1:
            group, _ = dist.new_subgroups_by_enumeration(list(machines.values()))
        if group.size() == 1:
            return self._give_up("no other is on this machine. For more, set share_across_machines=True")
        log.logger.info(f"{self._name} shares its Newton-Schulz iteration among {group.size()} processes.")
        return Sharing(group, frozenset(names), name)

    def _verdict(self, group: Any, name: str, digest: int, previous: str | None = None) -> str:
        """Meet, and return "equal" or "unequal" for the digests, or "absent" if a process stayed away."""
        store, own, verdict = _store_of(group), (digest << _COUNT_BITS) + 1, "absent"
        total = store.add(f"{name}/sum", own)  # one number counts the arrivals, and adds up their digests
        if total % (1 << _COUNT_BITS) == group.size():
            verdict = "equal" if total == own * group.size() else "unequal"
            for key in ("sum", "verdict") if previous else ():  # all have come here, and so have read those
                store.delete_key(f"{previous}/{key}")
        else:
            with contextlib.suppress(RuntimeError):
                store.wait([f"{name}/verdict"], _PATIENCE)
        verdict = store.compare_set(f"{name}/verdict", "", verdict).decode()  # the first to speak decides
        self._misses = self._misses + 1 if verdict == "absent" else 0
        if self._misses == _MOST_MISSES:
            self._give_up("the others do not step with it. If they never will, set share_work=False")
        return verdict

    def _give_up(self, reason: str) -> Any:
        self._is_over = True
        log.logger.warning(f"{self._name} does all of its Newton-Schulz on this process, since {reason}.")


def _copies_under_ddp(weights: set[Tensor]) -> tuple[Any, dict[Tensor, str]]:
    """Return the group of the DDPs that average any of these weights, and the names of all that they do."""
    by_group: dict[Any, dict[Tensor, str]] = defaultdict(dict)
    for ddp in averaging_ddps():
        named = {p: name for name, p in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore}
        if not weights.isdisjoint(named):
            by_group[ddp.process_group].update(named)
    return max(by_group.items(), key=lambda item: (item[0].size(), item[0].group_name), default=(None, {}))


def _store_of(group: Any) -> Any:
    return dist.distributed_c10d._get_process_group_store(group)


def _samples(infos: Sequence[ParamInfo]) -> bytes:
    """Return some elements of each weight, its gradient and its momentum. This waits for the device."""
    tensors = [each for i in infos for each in (i.param, i.grad, i.state[i.rule.full_state[0]])]
    samples = [each.flatten()[:: each.numel() // _COMPARED_ELEMENTS | 1] for each in tensors]
    joined = torch.cat([sample.to(samples[0].device, torch.float32) for sample in samples])
    return joined.nan_to_num().cpu().numpy().tobytes()
