"""bitsandbytes' LARS: SGD whose update is capped relative to the weight's norm."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmopt_plugin.backends.reference.elementwise import elementwise_rule
from mmopt_plugin.backends.reference.view import View
from mmopt_plugin.backends.rule import Elementwise, Passes, Rule
from mmopt_plugin.backends.vocabulary import Values, ValueTuple, maximum, sqrt, where
from mmopt_plugin.engine.algorithm import Algorithm, Group, State, int8_code, with_bitsandbytes_overrides
from mmopt_plugin.state.spec import Shape, StateSpec
from mmopt_plugin.values import validation

_BLOCK_SIZE = 2048
_REMEMBERED_NORMS = 100
_UNSEEN = -1.0


class Hyperparameters(NamedTuple):
    lr: float
    decay: float  # always 0: LARS adds its decay to the gradient
    coupled_decay: float
    momentum: float
    dampening: float
    nesterov: float
    max_unorm: float
    percentile: float


def _cap(h: Hyperparameters, sums: ValueTuple) -> Values:
    _, squared_weight_norm, squared_update_norm = sums
    allowed, update_norm = h.max_unorm * sqrt(squared_weight_norm), sqrt(squared_update_norm)
    return where(allowed > 0, where(allowed < update_norm, allowed / update_norm, 1.0), 1.0)


def _plain(
    h: Hyperparameters, g: Values, p: Values, state: ValueTuple, scalars: ValueTuple, rate: Values
) -> ValueTuple:
    return g + h.coupled_decay * p, state


def _measure_plain(
    h: Hyperparameters, g: Values, p: Values, state: ValueTuple, scalars: ValueTuple
) -> ValueTuple:
    update = _plain(h, g, p, state, scalars, 0.0)[0]
    return g * g, p * p, update * update


def _decide_plain(h: Hyperparameters, sums: ValueTuple, scalars: ValueTuple) -> ValueTuple:
    return _cap(h, sums), scalars


def _with_momentum(
    h: Hyperparameters, g: Values, p: Values, state: ValueTuple, scalars: ValueTuple, rate: Values
) -> ValueTuple:
    """Advance the momentum, and return the update.

    Before the momentum has started it is 0, so leaving out the dampening makes it ``d``.
    """
    (m,) = state
    (started,) = scalars
    d = g + h.coupled_decay * p
    m = h.momentum * m + (1 - h.dampening * started) * d
    return where(h.nesterov > 0, d + h.momentum * m, m), (m,)


def _measure_with_momentum(
    h: Hyperparameters, g: Values, p: Values, state: ValueTuple, scalars: ValueTuple
) -> ValueTuple:
    update = _with_momentum(h, g, p, state, scalars, 0.0)[0]
    return g * g, p * p, update * update


def _decide_with_momentum(h: Hyperparameters, sums: ValueTuple, scalars: ValueTuple) -> ValueTuple:
    (started,) = scalars
    return _cap(h, sums), (maximum(started, 1.0),)


_WITHOUT_MOMENTUM = Elementwise(_plain, _measure_plain, _decide_plain, reads_weight=True)
_WITH_MOMENTUM = Elementwise(_with_momentum, _measure_with_momentum, _decide_with_momentum, reads_weight=True)


def _percentile(norms: Tensor, percentile: float) -> Tensor:
    """Return a percentile of the norms so far, interpolated like NumPy's, without waiting for the GPU."""
    unseen = (norms == _UNSEEN).sum().to(norms.dtype)
    position = unseen + (len(norms) - 1 - unseen) * (percentile / 100)
    below, above = norms.sort().values.gather(0, torch.stack([position.floor(), position.ceil()]).long())
    return below + position.frac() * (above - below)


def _clip_to_percentile(view: View, h: Hyperparameters, *, then: Any) -> Passes:
    (squared_norm,) = yield (view.square(view.grad()).sum(),)
    norm = squared_norm.sqrt()
    norms = torch.cat([view.read("grad_norms")[1:], norm.reshape(1)])
    limit = _percentile(norms, h.percentile)
    scale = (limit / norm).where(norm > limit, 1.0) + squared_norm.float() * 0  # NaN if the gradient is bad
    yield from then(view, h, lambda: view.grad() * scale)
    view.write("grad_norms", norms, view.ok)


def _rule(shape: Shape, group: Group, state: State) -> Rule:
    is_new = "momentum_buffer" not in state and "momentum_started" not in state
    code = int8_code(shape, {**group, "block_size": _BLOCK_SIZE}) if _is_quantised(group) else None
    buffer = {"momentum_buffer": StateSpec(shape, code, optional=is_new)}
    # On the device, because only the device knows whether the first gradient was skipped.
    started = {"momentum_started": StateSpec((1,), replicated=True, optional=is_new)}
    if group["momentum"] != 0:
        rule = elementwise_rule(_WITH_MOMENTUM, buffer, started)
    else:  # a schedule may bring the momentum back
        rule = replace(elementwise_rule(_WITHOUT_MOMENTUM, {}), state={} if is_new else buffer | started)

    is_clipped = group.get("percentile_clipping", 100) < 100
    if is_clipped or "grad_norms" in state:
        norms = StateSpec((_REMEMBERED_NORMS,), replicated=True, initial=_UNSEEN, optional=True)
        rule = replace(rule, state={**rule.state, "grad_norms": norms})
    if is_clipped:
        reference = partial(_clip_to_percentile, then=rule.reference)
        return Rule(reference, rule.state, ((1,), (3,)), unfused_because="percentile_clipping has no kernel")
    return rule


def _is_quantised(group: Group) -> bool:
    return group.get("optim_bits") == 8


def _hyperparameters(group: Group) -> Hyperparameters:
    names = "weight_decay", "momentum", "dampening", "nesterov"
    max_unorm = 0.0 if group.get("lars_exclude") else group["max_unorm"]
    return Hyperparameters._make(
        (0.0, 0.0, *(group[n] for n in names), max_unorm, group.get("percentile_clipping", 100))
    )


LARS = Algorithm(
    "LARS",
    _rule,
    _hyperparameters,
    checks={
        "momentum": validation.beta,
        "dampening": validation.number(lambda x: 0 <= x <= 1, "a number in [0, 1]"),
        "nesterov": validation.flag,
        "percentile_clipping": validation.number(lambda x: 0 < x <= 100, "a number in (0, 100]"),
        "max_unorm": validation.non_negative,
        "lars_exclude": validation.flag,  # never a default: a new key would break distributed checkpoints
    },
    state_names=("momentum_buffer", "momentum_started", "grad_norms"),
    structure=lambda group: (group["momentum"] != 0, group.get("percentile_clipping", 100) < 100),
    probe_settings=dict(dampening=0.1, nesterov=True, max_unorm=0.9),
    is_quantised=_is_quantised,
    for_weight=with_bitsandbytes_overrides,
)
