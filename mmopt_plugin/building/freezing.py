"""Frozen parameters: freezes those that ``custom_keys`` names, and trains those that are unfrozen later."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from mmopt_plugin import log
from mmopt_plugin.building.groups import ParamSettings
from mmopt_plugin.engine.in_backward import call_if_alive, remove_hooks
from mmopt_plugin.errors import ConfigError, first_few

# What custom_keys has frozen stays in its group. A second optimizer for the same model must not take it
# for frozen by the model and leave it out, or the first one's checkpoints would not fit.
_frozen_here = WeakIdKeyDictionary()


def is_asked_for(assignment: ParamSettings) -> bool:
    return assignment.settings.get("requires_grad") is not None and not assignment.settings["requires_grad"]


def is_frozen_by_the_model(assignment: ParamSettings) -> bool:
    parameter = assignment.parameter
    return not parameter.requires_grad and not (is_asked_for(assignment) and parameter in _frozen_here)


def freeze_as_asked(assignments: list[ParamSettings]) -> bool:
    """Apply ``requires_grad=False``, which no optimizer reads in a group, and tell whether that froze any."""
    asked = [each.parameter for each in assignments if is_asked_for(each) and each.parameter.requires_grad]
    for parameter in asked:
        parameter.requires_grad_(False)
        parameter.grad = None
        _frozen_here[parameter] = True
    return bool(asked)


class FrozenWeights:
    """Keeps frozen weights out of an optimizer, and adds each to the group of its settings once it trains.

    Listing them from the start would change the groups that stored checkpoints and schedulers must fit.

    Args:
        group_numbers: the place of each of the optimizer's groups, by its weights' ``key``.
        refusal: why this optimizer cannot take further weights, if it cannot.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        frozen: list[ParamSettings],
        group_numbers: dict[str, int],
        refusal: str | None,
    ) -> None:
        self._optimizer, self._numbers, self._refusal = weakref.proxy(optimizer), group_numbers, refusal
        self._waiting = {each.name: each for each in frozen}
        self._lock = threading.Lock()  # autograd runs the hooks of each device on a thread of its own
        optimizer.register_step_pre_hook(self._add_unfrozen)
        # At the first gradient, so that clipping and a loss scaler find the weight in its group.
        hook = functools.partial(call_if_alive, weakref.WeakMethod(self._add_if_there_is_room))
        self._hooks: dict[str, RemovableHandle] = {}
        for each in () if refusal else frozen:
            if (weight := each.parameter).is_floating_point() and not weight.is_inference():
                self._hooks[each.name] = weight.requires_grad_().register_post_accumulate_grad_hook(hook)
                weight.requires_grad_(False)  # torch keeps the hook, but takes none on a frozen weight
        weakref.finalize(self, remove_hooks, self._hooks)

    def add(self, names: Iterable[str]) -> None:
        """Add those of the named weights that are still left out, unless the user has added them."""
        groups = self._optimizer.param_groups
        named = [self._waiting[name] for name in names if name in self._waiting]
        held = {parameter for group in groups for parameter in group["params"]}
        if new := [each for each in named if each.parameter not in held]:
            if refusal := self._refusal_of(new):
                raise ConfigError(
                    f"{first_few([each.name for each in new])} were frozen when the optimizer was built, and "
                    f"cannot train now: {refusal}."
                )
            log.logger.info(f"The optimizer now holds {first_few([each.name for each in new])} too.")
        for each in new:
            number = self._numbers.setdefault(each.key, len(groups))
            if number < len(groups):
                groups[number]["params"].append(each.parameter)
            else:
                self._optimizer.add_param_group({"params": [each.parameter], **each.settings})
        for each in named:
            del self._waiting[each.name]
            if hook := self._hooks.pop(each.name, None):
                hook.remove()

    def _add_unfrozen(self, *_: Any) -> None:
        with self._lock:
            if names := [name for name, each in self._waiting.items() if each.parameter.requires_grad]:
                self.add(names)

    def _add_if_there_is_room(self, _: Any) -> None:
        """Add unfrozen weights. Only a step refuses them, as the gradient may be for another optimizer."""
        try:
            self._add_unfrozen()
        except ConfigError:
            remove_hooks(self._hooks)  # or each gradient of each later pass would try again

    def _refusal_of(self, new: list[ParamSettings]) -> str | None:
        has_scheduler = "initial_lr" in self._optimizer.param_groups[0]
        if self._refusal or not has_scheduler or all(e.key in self._numbers for e in new):
            return self._refusal
        return (
            "their settings need a new parameter group, which the lr scheduler does not know. Start the run "
            "with paramwise_cfg.keep_frozen=True"
        )
