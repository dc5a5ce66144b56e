"""Reads the checkpoints of torch and bitsandbytes, and what bitsandbytes has noted about single weights."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_BNB_STATE = "__bnb_optimizer_quant_state__"
# They choose how torch or bitsandbytes computes, or serve another algorithm of theirs.
_UNREAD_SETTINGS = (
    *("step", "foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay"),
    *("alpha", "t_alpha", "t_beta3"),
)


def bitsandbytes_overrides(param: Tensor) -> dict[str, Any]:
    """Translate what bitsandbytes' ``GlobalOptimManager`` holds for this weight into our settings.

    Its ``StableEmbedding`` and peft's LoRA+ ask for 32-bit state in that way.
    """
    if (library := sys.modules.get("bitsandbytes.optim")) is None:
        return {}
    manager, asked = library.GlobalOptimManager.get_instance(), {}
    for module, name, config in manager.module_weight_config_triple:
        if getattr(module, name, None) is param:
            asked.update(config)
    asked.update(manager.pid2config.get(id(param), {}))
    if asked.pop("optim_bits", None) == 32:
        asked["min_8bit_size"] = param.numel() + 1
    if others := sorted(asked.keys() - {"min_8bit_size"}):
        raise ValueError(
            f"bitsandbytes' GlobalOptimManager sets {others} for a weight of shape {tuple(param.shape)}. "
            "Give that weight a parameter group with these settings instead"
        )
    return asked


def keys_of(states: Sequence[Mapping[str, Any]]) -> set[str]:
    return {key for state in states for key in _unnested(state)} - {"slow_buffer"}  # Lookahead's, around any


def identify(group: Mapping[str, Any], keys: set[str]) -> str:
    """Name the optimizer of torch or bitsandbytes that saved a group, given all keys of the state."""
    betas = tuple(group.get("betas", ()))
    if "decoupled_weight_decay" in group and "amsgrad" not in group:
        return "NAdam" if "momentum_decay" in group else "RAdam"
    if "amsgrad" in group or (len(betas) == 2 and keys & {"exp_avg_sq", "state2"}):
        is_coupled = group.get("decoupled_weight_decay") is False and group.get("weight_decay")
        return "Adam, whose decay is added to the gradient" if is_coupled else "AdamW"
    # bitsandbytes gives all its optimizers the same keys, with betas=(momentum, dampening) for LARS.
    if len(betas) == 2 and group.get("eps") == 0 and ("unorm_vec" in keys or betas[1] < betas[0]):
        return "LARS"
    if len(betas) == 2 and not group.get("eps") and keys <= {"step", "exp_avg", "state1"}:
        return "Lion"  # other projects' look the same
    if len(betas) == 2 and "t_alpha" in group and not keys:  # bitsandbytes' before its first step
        return "AdamW"
    return f"another optimizer (settings: {', '.join(sorted(set(group) - {'params'}))})"


def may_be_adam(group: Mapping[str, Any]) -> bool:
    """Tell whether a saved group with weight decay could be Adam's as well as AdamW's.

    Older torch saves Adam's groups and AdamW's alike, although the two decay differently.
    """
    is_named = "algorithm" in group or "decoupled_weight_decay" in group
    return "amsgrad" in group and bool(group.get("weight_decay")) and not is_named


def plain_group(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _UNREAD_SETTINGS}


def plain_number(value: Any) -> Any:
    """Turn a tensor of one element into a number. torch keeps step counts so, and allows it for betas."""
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def plain_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Decode bitsandbytes' two numbered states, and give them torch's names for Adam's."""
    plain = {key: value for key, value in _unnested(state).items() if value is not None}
    for unread in ("RMS", "unorm_vec"):
        plain.pop(unread, None)
    for number, name in enumerate(("exp_avg", "exp_avg_sq"), 1):
        if f"state{number}" in plain:
            plain[name] = _pop_bnb_state(plain, number)
    return plain


def _unnested(state: Mapping[str, Any]) -> dict[str, Any]:
    return {**{key: value for key, value in state.items() if key != _BNB_STATE}, **state.get(_BNB_STATE, {})}


def _pop_bnb_state(state: dict[str, Any], number: int) -> Tensor:
    values = state.pop(f"state{number}")
    if values.dtype != torch.uint8:
        return values
    code_book, scales = state.pop(f"qmap{number}"), state.pop(f"absmax{number}")
    block = 256 if len(scales) == -(-values.numel() // 256) else 2048  # by bitsandbytes' version
    if len(scales) != -(-values.numel() // block):
        raise ValueError(f"its state 'absmax{number}' has {len(scales)} scales for {values.numel()} elements")
    per_element = scales.repeat_interleave(block)[: values.numel()].view(values.shape)
    return code_book[values.long()] * per_element
