"""ZeRO-1 around any registered optimizer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch.distributed import optim as distributed_optim
from torch.optim import Optimizer

from mmopt_plugin.building.hosts import explain_taken_name, find_optimizer
from mmopt_plugin.engine.loading import layout_mismatch
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.optimizers.base import FusedOptimizer
from mmopt_plugin.state.sharding import gathered


class ZeroRedundancyOptimizer(distributed_optim.ZeroRedundancyOptimizer):
    """torch's ZeRO-1, with the optimizer inside chosen by its registry name.

    To save, call ``consolidate_state_dict()`` on every rank and then ``state_dict()``, which never
    communicates. Between a load and the next step, each rank keeps the whole state on the CPU, and needs no
    consolidating. The result is an ordinary checkpoint of the optimizer inside, for any number of ranks.

    Args:
        params: parameters or groups, the same on every rank.
        optimizer_type: the optimizer inside, as a registry name or a class.
        **arguments: that optimizer's arguments, and torch's ``process_group``,
            ``parameters_as_bucket_view`` and ``overlap_with_ddp``.

    Example:
        >>> import torch
        >>> from mmopt_plugin import build_optimizer
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # or torchrun
        >>> cfg = dict(type="ZeroRedundancyOptimizer", optimizer_type="Lion", lr=1e-4)
        >>> optimizer = build_optimizer(torch.nn.Linear(4, 4), cfg)
        >>> optimizer.consolidate_state_dict()
        >>> [group["lr"] for group in optimizer.state_dict()["param_groups"]]
        [0.0001, 0.0001]
        >>> dist.destroy_process_group()
    """

    def __init__(self, params: Iterable[Any], optimizer_type: str | type, **arguments: Any) -> None:
        if not dist.is_initialized():
            raise ConfigError(
                "optimizer.type: ZeroRedundancyOptimizer needs a process group. Start the run with "
                "torchrun, or name the optimizer in 'type' directly."
            )
        super().__init__(params, find_optimizer("optimizer.optimizer_type", optimizer_type), **arguments)
        explain_taken_name(optimizer_type, type(self.optim))
        self.defaults = dict(self.optim.defaults)  # where momentum schedulers look
        self._is_consolidated = False
        self._has_no_state_yet = not self.optim.state
        self._loaded: dict[str, Any] | None = None  # the whole state, from a load until the next step
        self._groups_as_loaded: list[dict[str, Any]] = []

    def step(self, closure: Callable[[], float] | None = None, **kwargs: Any) -> float | None:  # type: ignore[override]
        self._forget_consolidated_state()
        return super().step(closure, **kwargs)

    def consolidate_state_dict(self, to: int = 0) -> None:
        super().consolidate_state_dict(to)
        self._is_consolidated = True

    def state_dict(self) -> dict[str, Any]:
        """Return the whole state on the rank that it was consolidated to, and an empty dict elsewhere."""
        if self._has_no_state_yet:  # accelerator.prepare asks at this point
            return self._guarded(Optimizer.state_dict(self))
        if self._loaded and not self._is_consolidated:  # and here, if the run resumes
            parts = zip(self._loaded["param_groups"], self._groups_as_loaded, self.param_groups, strict=True)
            groups = [
                {**saved, **{key: value for key, value in now.items() if value is not then.get(key)}}
                for saved, then, now in parts
            ]
            return {**self._loaded, "param_groups": groups}
        if not self._is_consolidated:
            raise RuntimeError(
                "ZeRO's state is spread over the ranks. Call optimizer.consolidate_state_dict() on every "
                "rank before saving; in a Runner, add dict(type='SafeResumeHook') to custom_hooks."
            )
        if not self._all_state_dicts:
            return {}
        return self._guarded(super().state_dict())

    def _guarded(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Add the inner optimizer's guard, which torch's class loses by saving its own copies of groups."""
        if isinstance(self.optim, FusedOptimizer):
            self.optim._guard([{**self.defaults, **group} for group in self.param_groups], saved)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Hand this rank's share to the inner optimizer's own loader, whose checks torch's would skip."""
        saved_groups = state_dict["param_groups"]
        if mismatch := layout_mismatch(saved_groups, self.param_groups):
            raise ConfigError(f"{type(self).__name__} cannot load this checkpoint: {mismatch}.")
        if isinstance(self.optim, FusedOptimizer):  # a take-over measures all weights, for one scale
            groups = [{**self.defaults, **group} for group in self.param_groups]
            state_dict = self.optim._converted(groups, state_dict)
            saved_groups = state_dict["param_groups"]
        saved_index = {
            id(parameter): index
            for group, saved in zip(self.param_groups, saved_groups, strict=True)
            for parameter, index in zip(group["params"], saved["params"], strict=True)
        }
        groups = [
            {**saved, "params": [saved_index[id(parameter)] for parameter in group["params"]]}
            for group, saved in zip(self.optim.param_groups, saved_groups, strict=True)
        ]
        mine = {index for group in groups for index in group["params"]}
        state = {index: value for index, value in state_dict["state"].items() if index in mine}
        self.optim.load_state_dict({"state": state, "param_groups": groups})
        for group, loaded in zip(self.param_groups, self.optim.param_groups, strict=True):
            parameters = group["params"]
            group.clear()
            group.update(loaded, params=parameters)
        self._forget_consolidated_state()
        self._loaded = gathered(state_dict)
        self._groups_as_loaded = list(map(dict, self.param_groups))

    def _forget_consolidated_state(self) -> None:
        # torch would save this copy again later, stale, without a word.
        self._is_consolidated = self._has_no_state_yet = False
        self._loaded = None
        self._all_state_dicts: list[dict[str, Any]] = []
