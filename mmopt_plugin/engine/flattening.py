"""Notices that FSDP1 or DeepSpeed hands an optimizer flat pieces of its weights, which changes most rules."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Literal

from mmopt_plugin import log
from mmopt_plugin.engine.algorithm import Algorithm, Group

OnFlatWeights = Literal["unaffected", "like the original", "refused"]
_CURE = "Use FSDP2 (fully_shard), DDP or ZeroRedundancyOptimizer instead"


class Flattening:
    """Refuses flattened weights, unless the optimizer's original takes the same steps on them."""

    def __init__(self, algorithm: Algorithm, name: str, effect: OnFlatWeights) -> None:
        self._algorithm, self._name, self._effect = algorithm, name, effect
        self._given: set[int] = set()  # the ids of the weights as they were added
        self._had_matrices: list[bool] = []  # for each group, at that time
        self._has_warned = False

    def add(self, group: Group) -> None:
        self._given.update(map(id, group["params"]))
        self._had_matrices.append(any(param.dim() > 1 for param in group["params"]))

    def check(self, groups: Sequence[Group]) -> None:
        params = [param for group in groups for param in group["params"]]
        if any(getattr(p, "_is_flat_param", False) or getattr(p, "_fsdp_flattened", False) for p in params):
            cause = "FSDP1 (FullyShardedDataParallel) has flattened the weights"
        elif any(hasattr(param, "ds_id") for param in params) or any(
            group["params"] and all(p.dim() == 1 and id(p) not in self._given for p in group["params"])
            for group in compress(groups, self._had_matrices)
        ):
            cause = "the weights were replaced by flat buffers, as DeepSpeed does"
        else:
            return
        if self._effect == "refused" or self._algorithm.uses_modes(groups):
            raise RuntimeError(
                f"{self._name} needs each weight's own shape, but {cause}. It would become another "
                f"algorithm, with unquantised state. {_CURE}, or take mmopt_plugin.AdamW or Lion."
            )
        if self._effect == "like the original" and not self._has_warned:
            self._has_warned = True
            log.warn(
                f"{self._name} factors and quantises nothing, because {cause}. Like its original there, it "
                f"takes any norm over a flat piece. {_CURE}."
            )
