"""``take_over=True``: the base of the classes that can continue another algorithm's run."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from torch.optim.optimizer import ParamsT

from mmopt_plugin import log
from mmopt_plugin.algorithms import take_over
from mmopt_plugin.engine import loading
from mmopt_plugin.engine.algorithm import Group
from mmopt_plugin.optimizers.base import FusedOptimizer
from mmopt_plugin.values import validation

_Init = TypeVar("_Init", bound=Callable[..., None])
_OLD_ARGUMENTS = take_over.SETTINGS | {
    *("infer_blocks", "share_work", "share_across_machines", "ns_coefficients", "adjust_lr_fn"),
    *("foreach", "fused", "capturable", "differentiable", "is_paged", "block_wise", "percentile_clipping"),
}
# The number of values in each, in CAME and in the others.
_LENGTHS: dict[bool, dict[str, int | None]] = {True: dict(betas=3, eps=2), False: dict(betas=2, eps=None)}
_LARGE_SCALE = 5


class TakesOver(FusedOptimizer):
    """With ``take_over=True``, loads any CAME, AdamW or Muon, and keeps the size of its steps."""

    _takes_over = False

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        self._takes_over = validation.flag("take_over", defaults.pop("take_over"))
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_takes_over": self._takes_over}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._takes_over and isinstance(param_group, dict):
            for name in self._misfits(param_group):
                del param_group[name]
                if self._engine.history.is_first_mention(f"old {name}"):
                    log.logger.warning(
                        f"{type(self).__name__} leaves out a group's {name}, the old optimizer's."
                    )
        super().add_param_group(param_group)

    @classmethod
    def _misfits(cls, settings: Mapping[str, Any]) -> set[str]:
        """Return the settings whose number of values shows that they are another algorithm's."""
        given = {name: settings[name] for name in ("betas", "eps") if settings.get(name) is not None}
        lengths = {
            name: len(value) if isinstance(value, (list, tuple)) else None for name, value in given.items()
        }
        return {name for name in given if lengths[name] != _LENGTHS[cls._algorithm.name == "CAME"][name]}

    @classmethod
    def _own_arguments(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return a config's arguments without the old optimizer's, which a take-over leaves in it."""
        if given.get("take_over") is not True:
            return dict(given)
        parameters, misfits = inspect.signature(cls).parameters, cls._misfits(given)
        # An AdamW's settings go on for the weights that Muon leaves to AdamW.
        moved = {name: f"adamw_{name}" for name in given.keys() - misfits if f"adamw_{name}" in parameters}
        if old := misfits | (given.keys() & _OLD_ARGUMENTS - parameters.keys() - moved.keys()):
            log.logger.warning(
                f"{cls.__name__} takes over, and leaves out the old optimizer's {', '.join(sorted(old))}."
            )
        kept = {name: value for name, value in given.items() if name not in old and name not in moved}
        return {new: given[name] for name, new in moved.items()} | kept

    def _converted(self, groups: Sequence[Group], saved: Any) -> Any:
        if not self._takes_over:
            return saved
        converted, scale = take_over.convert(self._algorithm, groups, saved)
        if scale is not None:
            lr = float(max(converted["param_groups"], key=lambda group: len(group["params"]))["lr"])
            advice = (
                " That is a large factor. The original CAME's first steps are large and then shrink, but "
                "these will not. If its run was that young, take over a later checkpoint."
            )
            log.logger.warning(
                f"{type(self).__name__} takes over from {take_over.source_of(saved)}. To keep the size of "
                f"the steps, it multiplies its own by {scale:g}, so the saved lr of {lr:.3g} amounts to an "
                f"lr of {lr * scale:.3g}. The decay in each step stays as it was."
                + (advice if scale > _LARGE_SCALE else "")
            )
        return converted

    def _advice_on(self, error: ValueError, saved: Any) -> str:
        if not isinstance(error, loading.AnotherAlgorithm):
            return ""
        if source := take_over.source_of(saved):
            return f" To continue that {source}'s run with this optimizer, set take_over=True."
        return " take_over=True continues a CAME, an AdamW or a Muon." if self._takes_over else ""


def accepts_old_arguments(init: _Init) -> _Init:
    """Let a constructor pass over the old optimizer's arguments, without showing ``**kwargs``."""

    @functools.wraps(init)
    def __init__(self: TakesOver, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **self._own_arguments(kwargs))

    return cast(_Init, __init__)
