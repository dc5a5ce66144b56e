"""Reads the checkpoints of the original optimizers into our keys, unquantised."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_BNB_STATE = "__bnb_optimizer_quant_state__"


def keys_of(states: Sequence[Mapping[str, Any]]) -> set[str]:
    return {key for state in states for key in _unnested(state)}


def identify(group: Mapping[str, Any], keys: set[str]) -> str:
    """Name the algorithm that saved a group without a name, given all of the checkpoint's state keys."""
    betas = tuple(group.get("betas", ()))
    if len(betas) == 3 and ("clip_threshold" in group or "eps1" in group):
        return "CAME"
    if "r_epsilon" in group:
        return "DoWG"
    if "beta" in group and "eps" in group and keys <= {"step", "exp_avg", "qs_val_1"}:
        return "CAdamW"
    if "max_unorm" in group:
        return "LARS"
    if "amsgrad" in group or keys & {"exp_avg_sq", "state2"}:
        return "Adam or AdamW"
    # bitsandbytes gives all its optimizers the same keys, with betas=(momentum, dampening) for LARS.
    if len(betas) == 2 and group.get("eps") == 0 and ("unorm_vec" in keys or betas[1] < betas[0]):
        return "LARS"
    if len(betas) == 2 and not group.get("eps") and keys <= {"step", "exp_avg", "state1"}:
        return "Lion"
    return f"another optimizer (settings: {', '.join(sorted(set(group) - {'params'}))})"


def convert_group(algorithm: str, group: Mapping[str, Any]) -> dict[str, Any]:
    converted = {key: value for key, value in group.items() if key not in ("step", "foreach")}
    if algorithm in ("LARS", "Lion"):
        converted.pop("eps", None)
    if algorithm == "LARS" and "betas" in converted:
        converted["momentum"], converted["dampening"] = converted.pop("betas")
    if algorithm == "Lion" and (not group.get("weight_decouple", True) or group.get("fixed_decay")):
        raise ValueError("it was saved with weight_decouple=False or fixed_decay=True, which Lion lacks")
    return converted


def convert_state(algorithm: str, state: Mapping[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
    converted = {key: value for key, value in _unnested(state).items() if value is not None}
    converted.setdefault("step", group.get("step", 0))
    for unread in ("RMS", "unorm_vec"):
        converted.pop(unread, None)

    if "state1" in converted:
        converted["momentum_buffer" if algorithm == "LARS" else "exp_avg"] = _pop_bnb_momentum(converted)
    if "momentum_buffer" in converted:
        converted["momentum_started"] = torch.ones(1)
    if isinstance(converted.get("exp_avg"), list):  # Sana's 8-bit chunks of rows
        chunks = converted["exp_avg"]
        converted["exp_avg"] = torch.cat([c["data"].float() * c["scale"] + c["min"] for c in chunks])
    if "exp_avg_sq_hat" in converted:
        converted["max_exp_avg_sq"] = _widened(converted.pop("exp_avg_sq_hat")).square()
    if "qs_val_1" in converted:
        converted["exp_avg"] = converted["exp_avg"].float() * converted.pop("qs_val_1")
    if "r_prev" in converted:
        r, v = (converted.pop(key).flatten()[:1].double() for key in ("r_prev", "v_prev"))
        converted.update(max_distance=r, weighted_grad_norm=v.sqrt() / r)
    return converted


def _unnested(state: Mapping[str, Any]) -> dict[str, Any]:
    return {**{key: value for key, value in state.items() if key != _BNB_STATE}, **state.get(_BNB_STATE, {})}


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _pop_bnb_momentum(state: dict[str, Any]) -> Tensor:
    momentum = state.pop("state1")
    if momentum.dtype != torch.uint8:
        return momentum
    code_book, scales = state.pop("qmap1"), state.pop("absmax1")
    block = 256 if len(scales) == -(-momentum.numel() // 256) else 2048  # by bitsandbytes' version
    per_element = scales.repeat_interleave(block)[: momentum.numel()].view(momentum.shape)
    return code_book[momentum.long()] * per_element
