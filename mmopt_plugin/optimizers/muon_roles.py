"""Tells from a model, or from its weights' names, which weights Muon takes and into how many parts."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from mmopt_plugin.algorithms.muon import suits_muon
from mmopt_plugin.engine.matching import WRAPPED_MODULE_NAMES

# What wrappers and adapters put into a name. Without it, the name is that of the layer's own weight.
_ADDED = re.compile(
    rf"\b({'|'.join(WRAPPED_MODULE_NAMES)}|base_layer|original_module"
    r"|modules_to_save\.\w+|lora_([AB]|up|down)(\.(?!weight)\w+)?)\."
)
_TABLE = re.compile(r"embed|(\b|_)(emb\b|table|bias)|\b(wte|wpe)\b|(norm|\bln)\w*\.weight$", re.IGNORECASE)
_OUTER = re.compile(r"embed|(\b|_)(head|stem|classifier|final_layer|proj_out|t_block|caption_projection)\b")

_QKV = re.compile(r"(qkv|qkv_proj|\bWqkv)\.weight$|\bin_proj_weight$")
_KV = re.compile(r"(\b|_)kv(_linear|_proj)?\.weight$")
# These may hold a gate beside its values. The next layer's width tells.
_WIDENING = re.compile(r"\b(fc1|w12|gate_up_proj|net\.0\.proj|conv_inverted|inverted_conv\.conv)\.weight$")
# These give several vectors of the block's width, such as a shift, a scale and a gate for each sublayer.
_SEVERAL_VECTORS = re.compile(r"adaLN|modulation|_mod\.|\bnorm\w*\.linear\.|\bc_attn\.")


class Role(NamedTuple):
    is_hidden: bool
    parts: int


def roles_in(model: nn.Module) -> dict[int, Role]:
    """Return the role of each of a model's weights, by its ``id``."""
    named = list(model.named_parameters())
    tables = {
        id(param)
        for module in model.modules()
        for name, param in module.named_parameters(recurse=False)
        if isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm) or not name.endswith("weight")
    }
    return roles_by_name(named, tables, is_whole_model=True)


def roles_by_name(
    named: Sequence[tuple[str, Tensor]], tables: Collection[int] = (), *, is_whole_model: bool = False
) -> dict[int, Role]:
    """Return the role of each named weight, by its ``id``.

    A weight is hidden if it is a layer's, inside the repeated blocks.

    Where there are no blocks, as in a plain stack of layers, it is unless it is the input's or the head's.
    """
    layers = [
        (_ADDED.sub("", name), param, "lora_" in name)
        for name, param in named
        if id(param) not in tables and suits_muon(tuple(param.shape)) and not _TABLE.search(name)
    ]
    blocks = _blocks([name for name, _, _ in layers])
    if blocks:
        hidden = [name for name, _, _ in layers if any(block in blocks for block, _ in _numbered(name))]
    else:
        hidden = [name for name, _, _ in layers if not _OUTER.search(name)]
        matrices = [name for name, param in named if param.dim() > 1]
        if is_whole_model and len(matrices) > 2:
            hidden = [name for name in hidden if name not in (matrices[0], matrices[-1])]

    roles, inside = {id(param): Role(False, 1) for _, param in named}, set(hidden)
    for name, param, _ in layers:
        roles[id(param)] = Role(name in inside, 1)
    whole = [(name, param) for name, param, is_adapter in layers if not is_adapter]
    for place, (name, param) in enumerate(whole):
        following = whole[place + 1][1].shape[1] if place + 1 < len(whole) else 0
        roles[id(param)] = Role(name in inside, _parts(name, param, following))
    return roles


def _numbered(name: str) -> Iterator[tuple[str, str]]:
    """Yield each numbered module around a layer, such as ``blocks.3``, and the rest of the name."""
    for number in re.finditer(r"(?<![^.])\d+(?=\..+\.|\.\w+_weight$)", name):
        yield name[: number.end()], name[number.end() :]


def _blocks(names: list[str]) -> set[str]:
    """Find the numbered modules that have a layer in common with a sibling, or that have no sibling."""
    siblings: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name in names:
        for block, rest in _numbered(name):
            if not _OUTER.search(block):
                siblings[block.rpartition(".")[0]][block].add(rest)
    blocks = set()
    for members in siblings.values():
        counts = Counter(rest for rests in members.values() for rest in rests)
        needed = min(len(members), 2)
        blocks |= {block for block, rests in members.items() if max(map(counts.__getitem__, rests)) >= needed}
    return blocks


def _parts(name: str, weight: Tensor, following_inputs: int) -> int:
    rows, columns = len(weight), math.prod(weight.shape[1:])
    parts = 1
    if _QKV.search(name):
        parts = 3
    elif _KV.search(name) or (_WIDENING.search(name) and rows == 2 * following_inputs):
        parts = 2
    elif _SEVERAL_VECTORS.search(name):
        parts = rows // columns if rows % columns == 0 and rows <= 9 * columns else 6 if rows > columns else 1
    return 1 if rows % parts else parts
