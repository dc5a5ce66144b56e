"""Weights as Sana's and PixArt's own classes hold them: under other names, with attention's layers fused."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
from torch import Tensor

from mmopt_plugin.errors import ConfigError, listing, printable
from mmopt_plugin.log import logger
from mmopt_plugin.openmmlab.checkpoints.safe_load import load_checkpoint
from mmopt_plugin.trainer.models.transformers import Transformer, is_sana

HUB_PREFIX = "hf://"  # as Sana's configs name a file on the hub
EMPTY_CAPTION = "y_embedder.y_embedding"
_POSITIONS = "pos_embed"
# Two buffers that diffusers does without, and a head that only weights a distillation's loss.
_NOT_IN_DIFFUSERS = {EMPTY_CAPTION, _POSITIONS, "logvar_linear.weight", "logvar_linear.bias"}
_FIRST_WEIGHT = "x_embedder.proj.weight"
# What their classes can be built with and diffusers' cannot, by the weights that only such a model has.
_VARIANTS = {
    r"attn1?\.sr\.": "KV compression",
    r"attn1?\.([qk]_norm|norm_[qk])\.bias": "PixArt's qk_norm",
    r"(^|\.)controlnet": "a ControlNet",
    r"^cfg_embedder\.": "Sana-Sprint's guidance embedding",
    r"mlp\.t_conv\.": "Sana-Video's convolution over time",
}
# From diffusers' names to theirs. Each line applies to the result of those above it.
_RENAMES = {
    r"^(patch|pos)_embed\.": "x_embedder.",
    r"^caption_projection\.linear_": "y_embedder.y_proj.fc",
    r"^caption_norm": "attention_y_norm",
    r"^(time_embed|adaln_single)\.linear": "t_block.1",
    r"^(time_embed|adaln_single)\.emb\.": "",
    r"^timestep_": "t_",
    r"^resolution_": "csize_",
    r"^aspect_ratio_": "ar_",
    r"embedder\.linear_1": "embedder.mlp.0",
    r"embedder\.linear_2": "embedder.mlp.2",
    r"^transformer_blocks": "blocks",
    r"attn1\.to_[qkv]": "attn1.qkv",
    r"attn2\.to_q": "attn2.q_linear",
    r"attn2\.to_[kv]": "attn2.kv_linear",
    r"to_out\.0": "proj",
    r"norm_([qk])": r"\1_norm",
    r"attn1": "attn",
    r"attn2": "cross_attn",
    r"ff\.conv_(inverted|depth|point)": r"mlp.\1_conv.conv",
    r"ff\.net\.0\.proj": "mlp.fc1",
    r"ff\.net\.2": "mlp.fc2",
    r"^proj_out": "final_layer.linear",
    r"^scale_shift_table": "final_layer.scale_shift_table",
}


def to_original(transformer: Transformer, empty_caption: Tensor) -> dict[str, Tensor]:
    """Return the whole state dict of their class. ComfyUI reads the model's sizes from the two buffers."""
    weights = transformer.state_dict()
    fused = {name: torch.cat([weights[part] for part in parts]) for name, parts in _layout(weights).items()}
    buffers = {_POSITIONS: _position_table(transformer), EMPTY_CAPTION: empty_caption}
    return fused | {name: buffer.to(transformer.dtype, copy=True) for name, buffer in buffers.items()}


def load_original(transformer: Transformer, file: str) -> bool:
    """Give the transformer the weights in their file, in fp32. Its own may be on the meta device.

    Returns whether they were trained with the position embeddings that they get here.
    """
    saved, blank = read_original(file), transformer.state_dict()
    layout, faults = _layout(blank), []
    for name, parts in layout.items():
        needed = (sum(len(blank[part]) for part in parts), *blank[parts[0]].shape[1:])
        if name not in saved:
            faults.append(f"{name} is missing")
        elif saved[name].shape != needed:
            faults.append(f"{name} is {tuple(saved[name].shape)} in the file, and {needed} in the model")
    unplaced = (name for name in saved if name not in layout and name not in _NOT_IN_DIFFUSERS)
    if faults := [*faults, *(f"{name} has no place in the model" for name in unplaced)]:
        refuse_variants(saved, f"load_transformer_from: {file}")
        raise ConfigError(
            f"load_transformer_from: {file} does not fit the {type(transformer).__name__} of load_from. "
            f"Choose the pipeline of the same model.{listing(faults)}"
        )
    weights = {
        part: rows.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        for name, parts in layout.items()
        for part, rows in zip(parts, saved[name].chunk(len(parts)), strict=True)
    }
    transformer.load_state_dict(weights, assign=True)
    return _POSITIONS not in saved or _same_positions(saved[_POSITIONS].float(), _position_table(transformer))


def refuse_variants(names: Iterable[str], source: str) -> None:
    """Name what these weights have that no pipeline could take."""
    text = "\n".join(names)
    causes = [cause for pattern, cause in _VARIANTS.items() if re.search(pattern, text, re.MULTILINE)]
    has_sanas_ffn, has_y_norm = ".inverted_conv." in text, "attention_y_norm" in text
    if has_sanas_ffn or has_y_norm:
        options = {
            "another ffn_type than glumbconv": not has_sanas_ffn,
            "y_norm=False": not has_y_norm,
            "another attn_type than linear": ".attn.qkv.bias" in text,
            "only one of qk_norm and cross_norm": (".attn.q_norm" in text) != (".cross_attn.q_norm" in text),
        }
        causes += [cause for cause, is_used in options.items() if is_used]
    if causes:
        raise ConfigError(
            f"{source} is a model with {' and '.join(causes)}. The diffusers classes that train here lack "
            "that, so no pipeline fits it. Train it with its own code, whose optimizer may be mmopt_plugin's."
        )


def read_original(file: str) -> dict[str, Tensor]:
    """Read the weights in a checkpoint of their trainers or a bare state dict, pickled or in safetensors."""
    try:
        content = _read(_downloaded(file) if file.startswith(HUB_PREFIX) else Path(file))
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise ConfigError(f"load_transformer_from: cannot load {file}. {error}") from error
    content = content if isinstance(content, Mapping) else {}
    if "format_version" in content:
        raise ConfigError(
            f"load_transformer_from: this trainer wrote {file}. --export it, and give load_from that folder."
        )
    if "state_dict_ema" in content:
        logger.info(
            "Of %s, state_dict is used and not state_dict_ema, as in their inference.py.", printable(file)
        )
    weights = content.get("state_dict", content)
    items = weights.items() if isinstance(weights, Mapping) else ()
    weights = {str(name): value for name, value in items if isinstance(value, Tensor)}
    if not (first := next((name for name in weights if name.endswith(_FIRST_WEIGHT)), None)):
        raise ConfigError(
            f"load_transformer_from: {file} holds no model of Sana's or PixArt's own classes: it has no "
            f"{_FIRST_WEIGHT}. For a diffusers transformer, name its folder."
        )
    prefix = first.removesuffix(_FIRST_WEIGHT)  # from DDP, torch.compile or ComfyUI
    return {name.removeprefix(prefix): weight for name, weight in weights.items()}


def _downloaded(file: str) -> Path:
    *repository, name = file.removeprefix(HUB_PREFIX).split("/", 2)
    return Path(huggingface_hub.hf_hub_download("/".join(repository), name))


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        is_safetensors = file.read(10)[8:] == b'{"'  # not by its suffix, which the hub's cache drops
    return safetensors.torch.load_file(path) if is_safetensors else load_checkpoint(path, mmap=True)


def _layout(names: Iterable[str]) -> dict[str, list[str]]:
    """Map each of their weights to those of diffusers that are stacked in it. ``to_q`` comes first."""
    layout = defaultdict(list)
    for name in names:
        original = name
        for pattern, replacement in _RENAMES.items():
            original = re.sub(pattern, replacement, original)
        layout[original].append(name)
    return {name: sorted(parts, key=lambda p: (".to_q." not in p, p)) for name, parts in layout.items()}


def _position_table(transformer: Transformer) -> Tensor:
    """Return the position embeddings, or zeros for a model without any, such as Sana up to 1024 px."""
    embedding = transformer.patch_embed if is_sana(transformer) else transformer.pos_embed
    if embedding.pos_embed is not None:
        return embedding.pos_embed
    return torch.zeros(1, embedding.height * embedding.width, embedding.proj.out_channels)


def _same_positions(one: Tensor, other: Tensor) -> bool:
    if not one.any() and not other.any():
        return True
    return one.shape == other.shape and torch.allclose(one, other, atol=0.01)  # a file may be in bf16
