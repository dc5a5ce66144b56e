"""Orders a step in the backward pass after the streams of its gradients, and frees their memory safely."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from mmopt_plugin.state.sharding import is_dtensor, local


class GradientStreams:
    """The streams on which gradients have arrived. FSDP2 calls its weights' hooks on streams of its own."""

    def __init__(self) -> None:
        self._streams: set[Any] = set()
        self._downloading: set[Any] = set()
        self._fsdp_groups: dict[int, Any] = {}  # FSDP2's records under HSDP, by the ids of their weights
        self._last_group: Any = None

    def note(self, param: Any) -> None:
        """Take note of a gradient, from within its hook."""
        if param.is_cuda:
            self._streams.add(stream := torch.cuda.current_stream(param.device))
            if is_dtensor(param):  # under HSDP, its memory belongs to a third stream, which we never see
                with torch.no_grad():
                    local(param.grad).record_stream(stream)
        elif is_dtensor(param) and param.device_mesh.device_type == "cuda":
            # With CPU offload, torch before 2.13 calls the hook while the gradient is still on its way.
            self._downloading.add(torch.cuda.current_stream())
        if is_dtensor(param) and param.device_mesh.ndim > 1:
            self._release_last_buffer(param)

    @contextlib.contextmanager
    def joined(self, params: Sequence[Any]) -> Iterator[None]:
        """Make the step and the streams of its gradients wait for each other.

        The host waits only for gradients that are being copied to it.
        """
        while self._downloading:
            self._downloading.pop().synchronize()
        current = {device: torch.cuda.current_stream(device) for device in {s.device for s in self._streams}}
        others = [(stream, current[stream.device]) for stream in self._streams - set(current.values())]
        self._streams = set(current.values())  # the next bucket continues this one's sums
        for other, own in others:
            own.wait_stream(other)
        for param in params if others else ():
            if param.is_cuda and is_dtensor(param):
                with torch.no_grad():
                    local(param.grad).record_stream(current[param.device])
        yield
        for other, own in others:  # or it could reuse a freed gradient's memory too early
            other.wait_stream(own)

    def _release_last_buffer(self, param: Any) -> None:
        """Make HSDP let go of the block before this one's gradients, which it would hold until backward ends.

        It holds them only so that their memory is not reused during their all-reduce. That runs on the hooks'
        stream, so ``record_stream`` does the same.
        """
        if id(param) not in self._fsdp_groups:
            self._fsdp_groups = {id(param): None, **self._fsdp_groups, **_fsdp_groups()}
        last, self._last_group = self._last_group, self._fsdp_groups[id(param)]
        if last is not self._last_group and (held := getattr(last, "_all_reduce_state", None)):
            if held.all_reduce_input.is_cuda:
                held.all_reduce_input.record_stream(torch.cuda.current_stream(held.all_reduce_input.device))
            last._all_reduce_state = None


def _fsdp_groups() -> dict[int, Any]:
    """Return FSDP2's record of each sharded weight's block. Its private names vary with torch's version."""
    states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
    found = {}
    for state in list(states.values()):
        state = state() if isinstance(state, weakref.ref) else state
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for group in filter(None, groups):
            found.update({id(each.sharded_param): group for each in group.fsdp_params})
    return found
