"""What a user is told about slower paths and shared random bits."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import Tensor

from mmopt_plugin import log
from mmopt_plugin.backends.param_info import ParamInfo
from mmopt_plugin.engine.algorithm import Group
from mmopt_plugin.engine.history import History

_lone_parameters: dict[int, weakref.ref[Tensor]] = {}  # by seed
_told_of_lone_parameters: set[str] = set()


def announce_slower_paths(
    name: str, infos: Mapping[str, ParamInfo], groups: Sequence[Group], history: History
) -> None:
    """Log once for each reason which weights take the reference path. ``infos`` go by description."""
    by_reason = defaultdict(list)
    for description, info in infos.items():
        if info.fallback_reason:
            by_reason[info.fallback_reason].append(description)
    for reason, (which, *others) in by_reason.items():
        if history.is_first_mention(reason):
            size = sum(infos[description].param.numel() for description in by_reason[reason])
            share = size / sum(param.numel() for group in groups for param in group["params"])
            which += f" and {len(others)} more, {100 * share:.3g}% of its weights," if others else ""
            message = (
                f"{name} steps {which} on the slower reference path, because {reason}. That path takes "
                "several times as long as the fused kernels, and needs temporaries of a weight's size."
            )
            if infos[by_reason[reason][0]].kernels_fail:
                log.warn(message, RuntimeWarning)
            else:
                log.logger.warning(message)


def notice_lone_parameter(name: str, info: ParamInfo, seed: int) -> None:
    """Warn if several optimizers of one weight each round with the same random bits.

    With an optimizer each, all parameters have the index 0, and so the same random bits.
    """
    rounds_weights = info.stochastic_rounding and info.param.element_size() == 2
    is_random = rounds_weights or any(code and code.stochastic for code in info.rule.codes)
    if not is_random or not info.param.numel() or name in _told_of_lone_parameters:
        return
    other = _lone_parameters[seed]() if seed in _lone_parameters else None
    _lone_parameters[seed] = weakref.ref(info.param)
    if other is not None and other is not info.param:
        _told_of_lone_parameters.add(name)
        log.logger.warning(
            f"Several optimizers hold one parameter each, with the same seed, so {name} rounds all those "
            "parameters with the same random bits. Give one optimizer all parameters, and use "
            "mmopt_plugin.step_in_backward or optimizer.step_parameter."
        )
