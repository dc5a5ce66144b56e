"""Brings a parameter's state into the form that its rule declares: format, dtype, device and sharding."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmopt_plugin.state.codes import BlockCode, Code, stored_shape
from mmopt_plugin.state.sharding import Shard, is_dtensor, local
from mmopt_plugin.state.spec import Shape, StateSpec, arithmetic_dtype, scale_key, stored_code


class Packing(NamedTuple):
    """What an algorithm's codes hold in place of its plain values, and the way back. Both take local rows."""

    pack: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict
    unpack: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict


def convert_state(
    state: Mapping[str, Any],
    specs: Mapping[str, StateSpec],
    param: Tensor,
    packing: Packing,
    *,
    copy: bool,
    contiguous: bool = False,
) -> dict[str, Any]:
    """Return the state in its declared form, created where missing. Without ``copy``, what fits is reused.

    Full-size state takes the weight's memory format, as in torch, unless the kernels need it ``contiguous``.
    """
    weight, shard = local(param), Shard.of(param)
    parts = {name: Shard(s.shape, s.shape) if s.replicated else shard for name, s in specs.items()}
    stored = {name: _stored(state, name, specs[name].shape, parts[name]) for name in specs if name in state}
    stale = {name: found for name, found in stored.items() if not _same_format(found.code, specs[name].code)}
    if stale:
        stored.update(_recoded(stale, specs, packing))

    result: dict[str, Any] = {"step": int(state.get("step", 0))}
    for name, spec in specs.items():
        part, code = parts[name], spec.code
        values, scales, _ = stored.get(name) or _initial(spec, weight, part)
        values = values if code else values.to(arithmetic_dtype(weight.dtype))
        like = weight if values.shape == weight.shape and not contiguous else None
        shape = stored_shape(code, spec.shape)
        result[name] = _placed(values, state.get(name), shape, weight.device, like, part, copy)
        if code is not None and scales is not None:
            key, shape = scale_key(name), code.scale_shape(spec.shape)
            result[key] = _placed(scales, state.get(key), shape, weight.device, None, part, copy)
        if isinstance(code, BlockCode):
            result["block_size"] = code.block_size
    return result


def with_memory(tensor: Tensor, what: str) -> Tensor:
    """Return a tensor, unless offloading has freed its memory. torch itself crashes on reading such a one."""
    rows = local(tensor)
    is_plain = type(rows) in (Tensor, torch.nn.Parameter) and not rows.is_meta
    if is_plain and rows.numel() and not rows.untyped_storage().nbytes():
        raise ValueError(f"the memory of {what} has been freed")
    return tensor


class _Stored(NamedTuple):
    values: Tensor
    scales: Tensor | None = None
    code: Code | None = None


def _initial(spec: StateSpec, weight: Tensor, part: Shard) -> _Stored:
    shape = part.local_part(spec.shape)
    if spec.code is None:
        return _Stored(weight.new_full(shape, spec.initial, dtype=arithmetic_dtype(weight.dtype)))
    if spec.initial:
        return _Stored(
            *spec.code.encode(weight.new_full(shape, spec.initial, dtype=torch.float32)), spec.code
        )
    scales = weight.new_zeros(part.local_part(spec.code.scale_shape(spec.shape)), dtype=torch.float32)
    return _Stored(weight.new_zeros(stored_shape(spec.code, shape), dtype=spec.code.dtype), scales, spec.code)


def _stored(state: Mapping[str, Any], name: str, shape: Shape, part: Shard) -> _Stored:
    code = stored_code(state, name, shape)
    values = _checked_rows(state, name, stored_shape(code, shape), part)
    if values.dtype != code.dtype if code else not values.is_floating_point():
        raise ValueError(f"its state {name!r} has the dtype {values.dtype}, which does not fit its format")
    if code is None:
        return _Stored(values)
    return _Stored(values, _checked_rows(state, scale_key(name), code.scale_shape(shape), part).float(), code)


def _recoded(
    stale: dict[str, _Stored], specs: Mapping[str, StateSpec], packing: Packing
) -> dict[str, _Stored]:
    plain = {
        name: values if code is None or scales is None else code.decode(values, scales)
        for name, (values, scales, code) in stale.items()
    }
    if any(found.code for found in stale.values()):
        plain = packing.unpack(plain)
    if any(specs[name].code for name in stale):
        plain = packing.pack(plain)
    return {
        name: _Stored(*code.encode(values), code) if (code := specs[name].code) else _Stored(values)
        for name, values in plain.items()
    }


def _same_format(stored: Code | None, declared: Code | None) -> bool:
    same_blocks = getattr(stored, "block_size", None) == getattr(declared, "block_size", None)
    return type(stored) is type(declared) and same_blocks


def _checked_rows(state: Mapping[str, Any], key: str, shape: Shape, part: Shard) -> Tensor:
    tensor = state[key]
    if not isinstance(tensor, Tensor):
        raise ValueError(f"its state {key!r} is a {type(tensor).__name__}, not a tensor")
    if tuple(tensor.shape) != shape:
        raise ValueError(f"its state {key!r} has shape {tuple(tensor.shape)}, where {shape} is needed")
    return part.take(with_memory(tensor, f"its state {key!r}"))


def _placed(
    rows: Tensor,
    original: Any,
    shape: Shape,
    device: torch.device,
    like: Tensor | None,
    part: Shard,
    copy: bool,
) -> Tensor:
    """Put rows on ``device``, with the strides of ``like`` or else contiguous, and sharded like ``part``."""
    if like is not None and not like.is_contiguous():
        layout = torch.empty_like(like, dtype=rows.dtype, device="meta")
        fits = rows.stride() == layout.stride()
    else:
        layout = torch.empty(rows.shape, dtype=rows.dtype, device="meta")
        fits = rows.is_contiguous()
    if copy or not fits or rows.is_neg() or rows.device != device:
        rows = torch.empty_like(layout, device=device).copy_(rows)
    elif original is not None and rows is local(original) and is_dtensor(original) == (part.mesh is not None):
        return original
    return part.wrap(rows, shape)
