"""Turns the checkpoint of a CAME, AdamW or Muon into one of another of them, with steps of the same size.

Each weight's state goes through the two moments of its gradient. The new algorithm then starts warm, which it
must, since the step count stays and so its bias correction is over.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmopt_plugin.algorithms import originals
from mmopt_plugin.algorithms.adamw import adamw
from mmopt_plugin.algorithms.came import FACTORS, came
from mmopt_plugin.algorithms.muon import MUON, as_adamw
from mmopt_plugin.backends.newton_schulz import ADAMW_RMS
from mmopt_plugin.backends.rule import Rule
from mmopt_plugin.engine import loading
from mmopt_plugin.engine.algorithm import (
    STEP_SCALE,
    Algorithm,
    Group,
    State,
    describe_parameter,
    has_mode,
    role_of,
)
from mmopt_plugin.engine.conversion import Conversion
from mmopt_plugin.state import foreign
from mmopt_plugin.state.codes import TINY
from mmopt_plugin.state.sharding import whole
from mmopt_plugin.state.spec import Shape
from mmopt_plugin.state.storage import convert_state

_SIZED_MODES = "bias_correction", "cautious"
_UNKNOWN_AGE = 1000  # torch's Muon counts no steps
_REFUSED = dict(maximize=True, weight_decouple=False, fixed_decay=True)


class Moments(NamedTuple):
    """A gradient's running mean and mean square, without the bias of a start at zero."""

    mean: Tensor
    square: Tensor


class _Translator(NamedTuple):
    """How an algorithm's unquantised state is read. The ``defaults`` complete an original's group."""

    algorithm: Algorithm
    conversion: Conversion
    defaults: Group
    moments: Callable[[State, Group], Moments]
    state_from: Callable[[Moments, int, Group, Rule], dict[str, Tensor]]
    step_size: Callable[[State, Group], float]  # the root mean square of a step without a mask, over the lr


def _corrections(group: Group, step: int) -> list[float]:
    return [1 - float(beta) ** step for beta in group["betas"]]


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


def _outer(row: Tensor, column: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the values that the means of their rows and columns stand for."""
    row = row / row.mean(-1, keepdim=True).clamp_min(TINY)
    return (row[..., None] * column[..., None, :]).reshape(shape).clamp_min_(TINY)


def _adamw_moments(state: State, group: Group) -> Moments:
    c1, c2 = _corrections(group, state["step"])
    return Moments(state["exp_avg"] / c1, state.get("max_exp_avg_sq", state["exp_avg_sq"]) / c2)


def _adamw_state(moments: Moments, step: int, group: Group, rule: Rule) -> dict[str, Tensor]:
    c1, c2 = _corrections(group, step)
    return {"exp_avg": moments.mean * c1, "exp_avg_sq": moments.square * c2}


def _adamw_step(state: State, group: Group) -> float:
    mean, square = _adamw_moments(state, group)
    return _rms(mean / square.sqrt_().add_(max(group["eps"], TINY)))


def _came_moments(state: State, group: Group) -> Moments:
    (c1, c2, _), update = _corrections(group, state["step"]), state["exp_avg"]
    square = (
        state["exp_avg_sq"]
        if "exp_avg_sq" in state
        else _outer(state[FACTORS[0]], state[FACTORS[1]], update.shape)
    )
    return Moments(update / c1 * (square / c2).sqrt(), square / c2)


def _came_state(moments: Moments, step: int, group: Group, rule: Rule) -> dict[str, Tensor]:
    (c1, c2, c3), square = _corrections(group, step), moments.square.clamp_min(TINY)
    if "exp_avg_sq" in rule.state:
        return {"exp_avg": moments.mean * c1 / square.sqrt(), "exp_avg_sq": square * c2}
    matrices = square.reshape(*rule.state["exp_avg_sq_row"].shape, -1)
    row, column = matrices.mean(-1), matrices.mean(-2)
    residual = group["betas"][0] ** 2 * c3  # of updates that are mostly noise, as those of training are
    factors = row * c2, column * c2, torch.full_like(row, residual), torch.full_like(column, residual)
    update = moments.mean * c1 / _outer(row, column, square.shape).sqrt_()
    return {"exp_avg": update, **dict(zip(FACTORS, factors, strict=True))}


def _came_step(state: State, group: Group) -> float:
    c1, _, c3 = _corrections(group, state["step"]) if group.get("bias_correction") else (1, 1, 1)
    direction, limit = state["exp_avg"] / c1, group.get("step_limit") or math.inf
    if "exp_avg_res_row" in state:
        direction.mul_(_outer(state[FACTORS[2]], state[FACTORS[3]], direction.shape).rsqrt_()).mul_(c3**0.5)
    return _rms(direction.clamp_(-limit, limit))


def _noise(beta: float) -> float:
    """Return the share of noise's mean square that a running mean keeps."""
    return (1 - beta) / (1 + beta)


def _muon_moments(state: State, group: Group) -> Moments:
    """Estimate a matrix's mean square, which Muon does not keep, from the noise in its momentum."""
    if "momentum_buffer" not in state:
        return _adamw_moments(state, as_adamw(group))
    momentum, beta = state["momentum_buffer"], group["momentum"]
    noise = momentum / math.sqrt(_noise(beta) * (1 - beta ** (2 * state["step"])))
    squares = noise.flatten(1).square()
    square = _outer(squares.mean(1), squares.mean(0), noise.shape)
    return Moments(noise.mul_(math.sqrt(_noise(0.9))), square)


def _muon_state(moments: Moments, step: int, group: Group, rule: Rule) -> dict[str, Tensor]:
    if "momentum_buffer" in rule.state:
        return {"momentum_buffer": moments.mean}
    return _adamw_state(moments, step, as_adamw(group), rule)


def _muon_step(state: State, group: Group) -> float:
    if "momentum_buffer" not in state:
        return _adamw_step(state, as_adamw(group)) * group.get("adamw_lr_mult", 1.0)
    if group.get("has_torchs_scale"):
        return 1 / math.sqrt(state["momentum_buffer"].shape[1])
    return ADAMW_RMS  # which the iteration sets, whatever the state


_TRANSLATORS = {
    "CAME": _Translator(came(32), originals.CAME, {}, _came_moments, _came_state, _came_step),
    "AdamW": _Translator(
        adamw(quantised=False),
        originals.ADAMW,
        dict(amsgrad=False),
        _adamw_moments,
        _adamw_state,
        _adamw_step,
    ),
    "Muon": _Translator(
        MUON,
        originals.MUON,
        dict(adamw_betas=(0.9, 0.999), adamw_eps=1e-8, optim_bits=32, block_size=1, ns_steps=None),
        _muon_moments,
        _muon_state,
        _muon_step,
    ),
}
SETTINGS = frozenset(name for each in _TRANSLATORS.values() for name in each.algorithm.all_checks)


def source_of(saved: Any) -> str | None:
    """Name the algorithm that saved a state dict, if it is one that can be taken over."""
    if not isinstance(saved, Mapping) or not saved.get("param_groups") or "state" not in saved:
        return None
    keys = foreign.keys_of([state for state in saved["state"].values() if isinstance(state, Mapping)])
    old = loading.without_guard(saved["param_groups"][0])
    names = (name for name, each in _TRANSLATORS.items() if loading.name_of(*each[:2], old, keys) == name)
    return next(names, None)


def convert(algorithm: Algorithm, groups: Sequence[Group], saved: Any) -> tuple[Any, float | None]:
    """Return a state dict for ``groups``, and how many times the lr their steps then need.

    One that they continue as it is, or cannot take over, comes back unchanged and without that number. The
    work is on whole tensors on the CPU, one weight at a time, so that all processes get the same.
    """
    if (name := source_of(saved)) is None:
        return saved, None
    source, target = _TRANSLATORS[name], _TRANSLATORS[algorithm.name]
    old_groups, old_states, others = loading.unpack(groups, saved)
    if source is target and all(map(_steps_alike, old_groups, groups)):
        return saved, None
    state_keys = foreign.keys_of(list(old_states.values()))
    new_groups, states, index = [], {}, 0
    ratios: dict[bool, list[tuple[float, int]]] = {True: [], False: []}  # of the matrices, and of the rest
    for group, old in zip(groups, old_groups, strict=True):
        was = _as_it_was(source, old, state_keys)
        kept = {
            key: was[key]
            for key in was.keys() & old.keys()
            if key in ("lr", "weight_decay") or key not in SETTINGS
        }
        if (name, algorithm.name) == ("AdamW", "Muon") and "max_momentum" in old:
            kept["betas"] = was["betas"]  # which a restored OneCycle schedule goes on changing
        indices = range(index, index := index + len(group["params"]))
        new_groups.append({**group, **kept, "params": list(indices)})
        for position, (param, key) in enumerate(zip(group["params"], old["params"], strict=True)):
            weight, label = torch.empty(param.shape), describe_parameter(group, position, indices[position])
            state: dict[str, Any] = {name: whole(value) for name, value in old_states[key].items()}
            state = loading.read_state(*source[:2], state, weight, was, old, label)
            if "step" not in state or not param.numel():
                continue
            state["step"] = state["step"] or _UNKNOWN_AGE
            own = algorithm.for_weight(param, group, {}, role_of(group, position))
            before = _step_size(source, state, was)
            rule = algorithm.rule(tuple(param.shape), own, {})
            state = _translated(source, target, state, was, own, rule)
            if 0 < (after := _step_size(target, state, own)) < math.inf and 0 < before < math.inf:
                ratios[param.dim() > 1].append((before / after, param.numel()))
            states[indices[position]] = {
                **{name: value for name, value in state.items() if name not in algorithm.own_keys},
                **convert_state(state, rule.state, weight, algorithm.packing, copy=False),
            }
    scale = float(f"{_typical(ratios[True] or ratios[False] or [(1, 1)]):.3g}")
    for group in new_groups:
        group[STEP_SCALE] = scale
    return {"state": {**others, **states}, "param_groups": new_groups}, scale


def _steps_alike(old: Group, group: Group) -> bool:
    return not _has_torchs_scale(old) and all(has_mode(old, m) == has_mode(group, m) for m in _SIZED_MODES)


def _has_torchs_scale(old: Group) -> bool:
    return "ns_coefficients" in old and old.get("adjust_lr_fn") != originals.TORCH_MUON_SCALING


def _as_it_was(source: _Translator, old: Group, state_keys: set[str]) -> dict[str, Any]:
    """Return a saved group's settings, complete with those that a load would take from the constructor."""
    for key, value in _REFUSED.items():
        if old.get(key) is value:
            raise ValueError(f"it was saved with {key}={value}, which a take-over cannot keep")
    readable = {**old, "adjust_lr_fn": originals.TORCH_MUON_SCALING} if "ns_coefficients" in old else old
    settings = loading.settings_of(*source[:2], readable, state_keys)
    for key in ("use_muon", "split"):  # each weight's state tells, also where a host has merged the groups
        settings.pop(key, None)
    # A label has only a mode's name. As a step_limit, True counts as 1.
    modes = {mode: True for mode in source.algorithm.modes if has_mode(old, mode)}
    return {
        **source.defaults,
        **settings,
        **modes,
        **({"has_torchs_scale": True} if _has_torchs_scale(old) else {}),
    }


def _translated(
    source: _Translator, target: _Translator, state: dict[str, Any], was: Group, group: Group, rule: Rule
) -> dict[str, Any]:
    """Return a weight's state for ``rule``. What fits already stays, as CAME's confidence between CAMEs."""
    required = {name: spec.shape for name, spec in rule.state.items() if not spec.optional}
    if source is target and all(_shape_of(state.get(name)) == shape for name, shape in required.items()):
        return state
    others = {key: value for key, value in state.items() if key not in source.algorithm.own_keys}
    own = target.state_from(source.moments(state, was), state["step"], group, rule)
    return {**others, **own, "step": state["step"]}


def _shape_of(tensor: Tensor | None) -> Shape | None:
    return None if tensor is None else tuple(tensor.shape)


def _step_size(translator: _Translator, state: State, group: Group) -> float:
    mask = originals.MASK_GAIN if group.get("cautious") else 1
    return translator.step_size(state, group) * mask * group.get(STEP_SCALE, 1)


def _typical(ratios: list[tuple[float, int]]) -> float:
    """Average the weights' ratios by their sizes. A few odd ones, such as a tied head's, must not decide."""
    logs, sizes = np.log([ratio for ratio, _ in ratios]), [size for _, size in ratios]
    middle = np.median(logs)
    return math.exp(np.average(logs.clip(middle - math.log(2), middle + math.log(2)), weights=sizes))
