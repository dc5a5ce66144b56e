"""Runs each weight's generator, and pauses it for an all-reduce or for a matrix function."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from mmopt_plugin.backends.param_info import Inputs, ParamInfo, padded
from mmopt_plugin.backends.reference.view import View
from mmopt_plugin.backends.reference.workspace import Workspace
from mmopt_plugin.backends.rule import Passes


def variant_of(info: ParamInfo) -> torch.dtype:
    return info.param.dtype


def describe(info: ParamInfo) -> tuple[ParamInfo, Tensor]:
    return info, info.outcome[0]


class Batch:
    """Weights of one dtype, which take turns on one workspace."""

    def __init__(
        self, dtype: torch.dtype, hyperparameters: Any, members: Sequence[tuple[ParamInfo, Tensor]]
    ) -> None:
        self._infos, self._verdicts = map(list, zip(*members, strict=True))
        self._dtype, self._hyperparameters = dtype, hyperparameters
        self._waiting: list[tuple[ParamInfo, View, Passes, Sequence[Tensor] | None]] = []

    def begin(self, inputs: Inputs) -> None:
        largest = max(info.weight.numel() for info in self._infos)
        self._workspace = Workspace(largest, self._dtype, self._verdicts[0].device)
        self._views = [
            View(info, self._workspace, work) for info, work in zip_longest(self._infos, inputs.work)
        ]
        self._waiting = []
        for index, (lr, *others) in enumerate(inputs.hyperparameters.tolist()):
            if inputs.device_lrs and inputs.device_lrs[index] is not None:
                lr = inputs.device_lrs[index]
            info, view = self._infos[index], self._views[index]
            self._waiting.append(
                (info, view, info.rule.reference(view, self._hyperparameters(lr, *others)), None)
            )

    def run(self, pass_index: int) -> None:
        if not self._waiting:
            return
        ready, self._waiting = self._waiting, []
        for info, view, passes, totals in ready:
            self._workspace.make_room(info.weight)
            try:
                sums = next(passes) if totals is None else passes.send(totals)
                while not (view.is_sharded or info.rule.matrix_function):  # its sums are its totals
                    sums = passes.send(sums)
                self._waiting.append((info, view, passes, _pack(sums, info.sums[pass_index])))
            except StopIteration:
                pass
            view.pause()
        if not self._waiting:
            self._workspace.flush()
            is_bad = 1 - torch.stack([view.ok for view in self._views]).float()  # type: ignore[misc]
            torch._foreach_copy_(self._verdicts, is_bad.unbind())
            del self._workspace, self._views


def _pack(vectors: Sequence[Tensor], buffer: Tensor) -> list[Tensor]:
    """Copy into the buffer that is all-reduced, and return the views that will hold the totals."""
    buffer.zero_()
    views, start = [], 0
    for vector in vectors:
        views.append(buffer[start : start + vector.numel()].view(vector.shape).copy_(vector))
        start += padded(vector.numel())
    return views
