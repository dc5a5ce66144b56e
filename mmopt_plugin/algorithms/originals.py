"""Converts each algorithm's checkpoints from and to the layouts of its original optimizers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmopt_plugin import log
from mmopt_plugin.algorithms.came import FACTORS, layout_of, stored_layout
from mmopt_plugin.backends.newton_schulz import TORCH_COEFFICIENTS
from mmopt_plugin.engine.algorithm import STEP_SCALE, Group, State, has_mode
from mmopt_plugin.engine.conversion import Conversion
from mmopt_plugin.state.codes import TINY
from mmopt_plugin.state.sharding import Shard, local, whole
from mmopt_plugin.state.spec import arithmetic_dtype, scale_key

Values = dict[str, Any]  # a weight's state or a group's settings, which a converter may change in place
TORCH_MUON_SCALING = "match_rms_adamw"
MASK_GAIN = 1.25  # by which the cautious mask enlarges a step's root mean square, where gradients are noisy


def _scale_by_bias_corrections(state: State, group: Group, power: int) -> None:
    """Multiply each of CAME's running means by ``1 − β^t`` to this power. A code's scales stand in for it."""
    names = ("exp_avg",), ("exp_avg_sq", "max_exp_avg_sq", *FACTORS[:2]), FACTORS[2:]
    for beta, keys in zip(group["betas"], names, strict=True):
        for key in state.keys() & keys if state["step"] and power else ():
            local(state.get(scale_key(key), state[key])).mul_((1 - beta ** state["step"]) ** power)


def _adapt_came(state: State, group: Group, saved: Group) -> None:
    """Keep the size of the steps where the bias correction moves into or out of the state.

    An export holds corrected means, and so must a run that stops correcting them.
    """
    if has_mode(saved, "bias_correction"):
        power = bool(group.get("bias_correction")) - ("format_version" in saved)
        _scale_by_bias_corrections(state, group, power)


def _import_came(state: Values) -> Values:
    if isinstance(state.get("exp_avg"), list):  # Sana's 8-bit chunks of rows, or OneTrainer's
        chunks = [{"data": c["value"], **c} if "value" in c else c for c in state["exp_avg"]]
        state["exp_avg"] = torch.cat([c["data"].float() * c["scale"] + c["min"] for c in chunks])
    if "exp_avg_sq_hat" in state:  # pytorch_optimizer's
        root = state.pop("exp_avg_sq_hat")
        state["max_exp_avg_sq"] = root.to(arithmetic_dtype(root.dtype)).square()
    return state


def _export_came(param: Tensor, state: Values, group: Group) -> Values:
    if group.get("bias_correction"):  # the originals will not apply it
        _scale_by_bias_corrections(state, group, -1)
    if STEP_SCALE in group:  # a matrix's step is divided by the root of its residual
        for key in state.keys() & FACTORS[2:]:
            local(state[key]).div_((group[STEP_SCALE] * (MASK_GAIN if group.get("cautious") else 1)) ** 2)
    # No original factors a larger kernel by rows, so that gets Sana's full second moment.
    if stored_layout(shape := tuple(param.shape), state) == "matrix" != layout_of(shape, "matrix"):
        row, column, _, _ = (state.pop(name) for name in FACTORS)
        shard, row = Shard.of(param), whole(row)
        second_moment = shard.take(row / row.mean().clamp_min(TINY))[:, None] * column
        state["exp_avg_sq"] = shard.wrap(second_moment.view(shard.local_shape), shape)
    if "max_exp_avg_sq" in state:  # pytorch_optimizer's
        state["exp_avg_sq_hat"] = state.pop("max_exp_avg_sq").sqrt()
    return {**state, "RMS": 0}


def _export_came_group(saved: Values, group: Group) -> Values:
    if group.get("bias_correction"):  # so that loading the export back can undo it
        saved["algorithm"] += "+bias_correction"
    # Sana's 8-bit class reads its sizes from the group, and the others pass over them.
    eps = saved.get("eps") or (saved["eps1"], saved["eps2"])
    return {"block_size": 2048, "min_8bit_size": 16384, **saved, "eps": eps}


def _is_portable_came(group: Group) -> bool:
    """Rule out convolutions, which the originals factor in two ways, and options that only one has."""
    has_options = group.get("ams_bound") or group.get("fixed_decay") or not group.get("weight_decouple", True)
    return not has_options and all(param.dim() <= 2 for param in group["params"])


CAME = Conversion(
    lambda group, keys: len(group.get("betas", ())) == 3 and ("clip_threshold" in group or "eps1" in group),
    _import_came,
    export_state=_export_came,
    export_group=_export_came_group,
    adapt=_adapt_came,
    is_portable=_is_portable_came,
    guarded=("betas", "clip_threshold"),
)


def _with_scale_in_the_lr(saved: Values, group: Group) -> Values:
    """Move the scale of a take-over into the lr, and out of the decay, for an original that has none."""
    if (scale := group.get(STEP_SCALE, 1)) == 1:
        return saved
    log.warn(
        f"The exported lr is {scale} times the run's, and its weight_decay that many times smaller, which "
        "keeps the size of the steps. Set them so in the config, and do not restore the scheduler's lrs."
    )
    lrs = {key: saved[key] * scale for key in saved.keys() & {"lr", "initial_lr", "max_lr", "min_lr"}}
    return {**saved, **lrs, "weight_decay": saved["weight_decay"] / scale}


ADAMW = Conversion(
    export_group=_with_scale_in_the_lr,
    export_state=lambda param, state, group: {**state, "step": torch.tensor(float(state["step"]))},
    is_portable=lambda group: True,
    guarded=("betas", "eps"),
)


def _import_muon_group(group: Values) -> Values:
    group.pop("eps", None)  # it only guards a division by the norm
    if (coefficients := tuple(group.pop("ns_coefficients", TORCH_COEFFICIENTS))) != TORCH_COEFFICIENTS:
        raise ValueError(f"it has ns_coefficients={coefficients}, and we have only {TORCH_COEFFICIENTS}")
    if (scaling := group.pop("adjust_lr_fn", None)) != TORCH_MUON_SCALING:
        log.warn(
            f"This checkpoint of torch's Muon has adjust_lr_fn={scaling!r}, under which an lr means a much "
            "smaller step than here. Its momentum is loaded, but lr and weight_decay stay as constructed. "
            "To keep the size of its steps, set take_over=True."
        )
        return {key: value for key, value in group.items() if key not in ("lr", "initial_lr", "weight_decay")}
    return group


def _export_muon(param: Tensor, state: Values, group: Group) -> Values:
    if "momentum_buffer" not in state or param.dim() != 2:
        raise ValueError(
            "the only original, torch.optim.Muon, steps nothing but two-dimensional weights, all by Muon, "
            f"and cannot continue this one of shape {tuple(param.shape)}. Resume with CautiousMuon from "
            "state_dict(), or give another optimizer the model's weights alone"
        )
    return state


MUON = Conversion(
    lambda group, keys: "ns_coefficients" in group,
    import_group=_import_muon_group,
    export_state=_export_muon,
    export_group=lambda saved, group: dict(
        _with_scale_in_the_lr(saved, group),
        ns_steps=saved["ns_steps"] or 5,
        ns_coefficients=TORCH_COEFFICIENTS,
        eps=1e-7,
        adjust_lr_fn=TORCH_MUON_SCALING,
    ),
)


def _import_lion_group(group: Values) -> Values:
    if not group.get("weight_decouple", True) or group.get("fixed_decay"):
        raise ValueError("it was saved with weight_decouple=False or fixed_decay=True, which Lion lacks")
    group.pop("eps", None)  # bitsandbytes gives all its optimizers Adam's settings
    return group


LION = Conversion(import_group=_import_lion_group, is_portable=lambda group: True)


def _import_cadamw(state: Values) -> Values:
    if "qs_val_1" in state:
        state["exp_avg"] = state["exp_avg"].float() * state.pop("qs_val_1")
    return state


def _export_cadamw(param: Tensor, state: Values, group: Group) -> Values:
    """Add scales of 1: the original multiplies its momentum by one for each run of the last dimension."""
    return {**state, "qs_val_1": state["exp_avg"].new_ones(*param.shape[:-1], 1) if param.dim() else 1.0}


CADAMW = Conversion(
    lambda group, keys: "beta" in group and "eps" in group and keys <= {"step", "exp_avg", "qs_val_1"},
    _import_cadamw,
    export_state=_export_cadamw,
)


def _import_dowg(state: Values) -> Values:
    if "r_prev" in state:  # the original keeps each of its two numbers in a tensor of the weight's size
        r, v = (state.pop(key).flatten()[:1].double() for key in ("r_prev", "v_prev"))
        state.update(max_distance=r, weighted_grad_norm=v.sqrt() / r)
    return state


def _export_dowg(param: Tensor, state: Values, group: Group) -> Values:
    start = state["x0"] if "x0" in state else param.to(state["displacement"]) - state["displacement"]
    r = float(state["max_distance"])
    v = (r * float(state["weighted_grad_norm"])) ** 2
    return dict(
        step=state["step"], x0=start, r_prev=torch.full_like(start, r), v_prev=torch.full_like(start, v)
    )


DOWG = Conversion(lambda group, keys: "r_epsilon" in group, _import_dowg, export_state=_export_dowg)


def _import_lars_group(group: Values) -> Values:
    group.pop("eps", None)
    if "betas" in group:  # bitsandbytes gives all its optimizers Adam's settings
        group["momentum"], group["dampening"] = group.pop("betas")
    return group


def _import_lars(state: Values) -> Values:
    if "exp_avg" in state:
        state["momentum_buffer"] = state.pop("exp_avg")
    if "momentum_buffer" in state:
        state["momentum_started"] = torch.ones(1)
    return state


def _export_lars(param: Tensor, state: Values, group: Group) -> Values:
    """Give the layout of ``PytorchLARS`` and torch's SGD, whose momentum has started if it is there."""
    has_started = bool(state.get("momentum_started", False))
    return {key: state[key] for key in ("step", *["momentum_buffer"] * has_started)}


LARS = Conversion(lambda group, keys: "max_unorm" in group, _import_lars, _import_lars_group, _export_lars)
