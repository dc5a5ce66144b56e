"""What a user is told about new plans and changed modes."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import Tensor

from mmopt_plugin import log
from mmopt_plugin.engine.algorithm import Algorithm, Group, State, describe_parameter
from mmopt_plugin.engine.outcomes import History
from mmopt_plugin.engine.roster import Seat

_lone_parameters: dict[int, weakref.ref[Tensor]] = {}  # by seed
_told_of_lone_parameters: set[str] = set()


def announce_slower_paths(
    name: str, seats: Sequence[Seat], groups: Sequence[Group], history: History
) -> None:
    by_reason = defaultdict(list)
    for seat in seats:
        if seat.plan and seat.plan.fallback_reason:
            by_reason[seat.plan.fallback_reason].append(seat)
    for reason, (first, *others) in by_reason.items():
        if history.is_news(reason):
            size = sum(seat.param.numel() for seat in by_reason[reason])
            share = size / sum(param.numel() for group in groups for param in group["params"])
            which = describe_parameter(groups[first.group], first.position, first.number)
            which += f" and {len(others)} more, {100 * share:.3g}% of its weights," if others else ""
            message = (
                f"{name} steps {which} on the slower reference path, because {reason}. That path takes "
                "several times as long as the fused kernels, and needs temporaries of a weight's size."
            )
            if "Triton" in reason or "Numba" in reason:
                log.warn(message, RuntimeWarning)
            else:
                log.logger.warning(message)


def announce_new_modes(
    algorithm: Algorithm,
    name: str,
    groups: Sequence[Group],
    states: Mapping[Tensor, State],
    before: Sequence[Group],
    after: Sequence[Group],
) -> None:
    """For a run that is loaded or exported into an optimizer with other modes."""
    changes: dict[str, str] = {}
    for group, old, new in zip(groups, before, after, strict=True):
        step = max((states.get(param, {}).get("step", 0) for param in group["params"]), default=0)
        for mode in algorithm.modes:
            if step and mode not in changes and (is_on := bool(new.get(mode))) != bool(old.get(mode)):
                changes[mode] = f"The run had {mode}={not is_on}, and continues with {mode}={is_on}"
                if step_size_factor := algorithm.modes[mode]:
                    factor = step_size_factor(group, step) ** (1 if is_on else -1)
                    changes[mode] += (
                        f": after {step:,} steps, that changes the step size of matrices by a factor of "
                        f"{factor:.3g}. Divide the lr by that to keep it"
                    )
    if changes:
        log.warn(f"{name}: {'. '.join(changes.values())}.")


def notice_lone_parameter(name: str, seat: Seat, seed: int) -> None:
    """With an optimizer each, all parameters have the number 0, and so the same random bits."""
    if not (seat.plan and seat.plan.member) or name in _told_of_lone_parameters:
        return
    info = seat.plan.member.info
    rounds_weights = info.stochastic_rounding and seat.param.element_size() == 2
    if not rounds_weights and not any(code and code.stochastic for code in info.rule.codes):
        return
    other = _lone_parameters[seed]() if seed in _lone_parameters else None
    _lone_parameters[seed] = weakref.ref(seat.param)
    if other is not None and other is not seat.param:
        _told_of_lone_parameters.add(name)
        log.logger.warning(
            f"Several optimizers hold one parameter each, with the same seed, so {name} rounds all those "
            "parameters with the same random bits. Give one optimizer all parameters, and use "
            "mmopt_plugin.step_in_backward(optimizer) or optimizer.step_parameter(param)."
        )
