"""Tells from a model, or from its weights' names, which weights Muon takes and into which parts.

It takes two passes. ``rough_roles`` finds the layers inside the repeated blocks, and knows common fused
layers by name. Our constructors form their groups by that pass, and stored checkpoints hold those groups,
so its result must not change. ``roles_of`` then corrects it by the model's structure.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from mmopt_plugin.algorithms.muon import Split, suits_muon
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

RGB = 3  # input channels
_LAYERS_OF_A_BODY = 4  # in one block. A transformer has that many, and a head or an embedder fewer.
_LONGEST_KERNEL = 15  # of a 1-D convolution in a block, whose weight has three dimensions as experts do


class Role(NamedTuple):
    is_hidden: bool
    split: Split


Named = Sequence[tuple[str, Tensor]]


def roles_of(named: Named, model: nn.Module | None = None) -> dict[int, Role]:
    """Return the role of each named weight, by its ``id``. ``model`` has them all, and tells their types."""
    named = _without_misleading_names(named)
    roles, layers = rough_roles(named, model), _layers(named, model)
    blocks = _blocks([name for name, _, _ in layers])
    whole = [(name, weight) for name, weight, is_adapter in layers if not is_adapter]
    for siblings in _by_module(whole, depth=2):
        for place, (name, weight) in enumerate(siblings):
            if split := _split_among(name, place, [weight for _, weight in siblings]):
                roles[id(weight)] = roles[id(weight)]._replace(split=split)
    for weight in _outer_convolutions(named, has_blocks=bool(blocks)):
        roles[id(weight)] = Role(False, 1)
    for siblings in _by_module(_stacks(named, model), depth=1):
        for name, weight in siblings:
            if not blocks or any(name.startswith(f"{block}.") for block in blocks):
                roles[id(weight)] = role_of_stack(weight, [other for _, other in siblings])
    return roles


def rough_roles(named: Named, model: nn.Module | None = None) -> dict[int, Role]:
    """Return the roles that the first pass gives.

    A weight is hidden if it is a layer's, inside the repeated blocks.
    Where there are no blocks, as in a plain stack of layers, it is unless it is the input's or the head's.
    """
    layers = _layers(named, model)
    blocks = _blocks([name for name, _, _ in layers])
    if blocks:
        hidden = [name for name, _, _ in layers if any(block in blocks for block, _ in _numbered(name))]
    else:
        hidden = [name for name, _, _ in layers if not _OUTER.search(name)]
        matrices = [name for name, param in named if param.dim() > 1]
        if model is not None and len(matrices) > 2:
            hidden = [name for name in hidden if name not in (matrices[0], matrices[-1])]

    roles, inside = {id(param): Role(False, 1) for _, param in named}, set(hidden)
    for name, param, _ in layers:
        roles[id(param)] = Role(name in inside, 1)
    whole = [(name, param) for name, param, is_adapter in layers if not is_adapter]
    for place, (name, param) in enumerate(whole):
        following = whole[place + 1][1].shape[1] if place + 1 < len(whole) else 0
        roles[id(param)] = Role(name in inside, _parts(name, param, following))
    return roles


def fused_parts(weight: Tensor, inner: int, *, is_qkv: bool = False) -> Split | None:
    """Return a fused layer's parts, given the ``inner`` width of what they make together, or else None."""
    rows, width = weight.shape[:2]
    if rows == 3 * inner or (rows == 2 * inner and not is_qkv):
        return rows // inner
    mlp = inner - width  # in a block that runs attention and an MLP side by side, as Flux's do
    if mlp > 0 and rows - 3 * width in (mlp, 2 * mlp) and not is_qkv:
        return (width, width, width, *[mlp] * ((rows - 3 * width) // mlp))
    keys = (rows - inner) // 2  # fewer heads of keys and values than of queries
    return (inner, keys, keys) if keys > 0 and inner + 2 * keys == rows and inner % keys == 0 else None


def is_stack(weight: Tensor) -> bool:
    """Tell whether a weight has the shape of several matrices, such as a layer of each expert."""
    return weight.dim() == 3 and len(weight) > 1 and min(weight.shape[1:]) > _LONGEST_KERNEL


def role_of_stack(weight: Tensor, neighbours: Sequence[Tensor]) -> Role:
    """Give each matrix a part, or two if it holds a gate: a neighbour then takes half of its outputs."""
    count, rows, columns = weight.shape
    is_gated = any(other.shape == (count, columns, rows / 2) for other in neighbours)
    return Role(True, count * (1 + is_gated))


def _layers(named: Named, model: nn.Module | None) -> list[tuple[str, Tensor, bool]]:
    """List the weights of layers, as opposed to tables: each with its plain name, and if it is a LoRA's."""
    tables = {
        id(param)
        for module in (() if model is None else model.modules())
        for name, param in module.named_parameters(recurse=False)
        if isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm) or not name.endswith("weight")
    }
    return [
        (_ADDED.sub("", name), param, "lora_" in name)
        for name, param in named
        if id(param) not in tables and suits_muon(tuple(param.shape)) and not _TABLE.search(name)
    ]


def _without_misleading_names(named: Named) -> Named:
    """Rename each module that sounds like an embedding or a head, but holds a body of blocks.

    It does if one of those has as many layers as a transformer's, or if they are most of the model.
    """
    layers, sizes = Counter[tuple[str, str]](), Counter[str]()
    for name, weight in named:
        if suits_muon(tuple(weight.shape)):
            for module in _outer_sounding(name):
                inner = [block for block, _ in _numbered(_ADDED.sub("", name[len(module) :]))]
                layers.update((module, block) for block in inner if "lora_" not in name)
                sizes[module] += weight.numel() * bool(inner)
    half = sum(weight.numel() for _, weight in named) / 2
    bodies = {
        module for (module, _), count in layers.items() if count >= _LAYERS_OF_A_BODY or sizes[module] > half
    }
    aliases = {module: f"body{number}" for number, module in enumerate(bodies)}

    def renamed(name: str) -> str:
        parts = name.split(".")
        return ".".join(aliases.get(".".join(parts[: end + 1]), part) for end, part in enumerate(parts))

    return [(renamed(name), weight) for name, weight in named] if bodies else named


def _outer_sounding(name: str) -> Iterator[str]:
    for part in re.finditer(r"[^.]+(?=\.)", name):
        if _OUTER.search(part[0]) or _TABLE.search(part[0]):
            yield name[: part.end()]


def _by_module(named: Named, depth: int) -> Iterable[Named]:
    """Group weights by the module that many levels up: 1 is their own layer."""
    groups = defaultdict(list)
    for name, weight in named:
        groups[tuple(name.split(".")[:-depth])].append((name, weight))
    return groups.values()


def _split_among(name: str, place: int, siblings: Sequence[Tensor]) -> Split | None:
    """Find a fused layer's parts from the one sibling that brings its result back to the model's width."""
    weight, is_qkv = siblings[place], bool(_QKV.search(name))
    others = siblings if is_qkv else siblings[place:]
    outputs = [other for other in others if other is not weight and len(other) == weight.shape[1]]
    if len(outputs) != 1:
        return None
    split = fused_parts(weight, outputs[0].shape[1], is_qkv=is_qkv)
    # Among many layers, only attention beside an MLP is too particular a shape to be chance.
    return split if is_qkv or len(siblings) == 2 or (isinstance(split, tuple) and len(split) > 3) else None


def _outer_convolutions(named: Named, *, has_blocks: bool) -> Iterator[Tensor]:
    """Yield the convolutions that lie in a numbered module, but read the picture or give the scores.

    The first kind comes first and widens, or has three input channels in a model of blocks. The second is a
    bare convolution that ends a sequence of whole modules, as each branch of a YOLO's head does.
    """
    matrices = [
        (_ADDED.sub("", name), weight) for name, weight in named if weight.dim() > 1 and "lora_" not in name
    ]
    names = {name for name, _ in named}
    for place, (name, weight) in enumerate(matrices):
        if weight.dim() < 4:
            continue
        is_first = not place and (weight.shape[1] == RGB or weight.shape[1] < len(weight))
        if is_first or (has_blocks and weight.shape[1] == RGB):
            yield weight
        elif place and (bare := re.fullmatch(r"(.+\.)(\d+)\.weight", name)):
            follows_a_module = re.fullmatch(
                rf"{re.escape(bare[1])}{int(bare[2]) - 1}\..+\.weight", matrices[place - 1][0]
            )
            if follows_a_module and f"{bare[1]}{int(bare[2]) + 1}.weight" not in names:
                yield weight


def _stacks(named: Named, model: nn.Module | None) -> Named:
    """List the weights that are stacks of matrices."""
    convolutions = [
        m for m in (() if model is None else model.modules()) if isinstance(m, nn.modules.conv._ConvNd)
    ]
    kernels = {id(param) for module in convolutions for param in module.parameters()}
    return [
        (_ADDED.sub("", name), weight)
        for name, weight in named
        if id(weight) not in kernels and not _TABLE.search(name)
        if is_stack(weight) or (weight.dim() == 3 and len(weight) > 1 and re.search(r"experts\.\w+$", name))
    ]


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
