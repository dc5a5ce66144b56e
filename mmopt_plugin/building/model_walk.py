"""Lists a model's parameters under the names that its author gave them, and tells what they are."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from mmopt_plugin import log
from mmopt_plugin.engine.matching import WRAPPED_MODULE_NAMES
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.values.readers import as_float

_TORCH_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
_PROJECTIONS = (nn.Linear, nn.Embedding, nn.modules.conv._ConvNd)
_KIND_OF_NORM = re.compile(r"(batch|instance|group|layer|rms)_?norm", re.IGNORECASE)
_ANY_NORM = re.compile(r"Norm(ali[sz]ation)?(?![a-z])")


@dataclass(frozen=True)
class ModelParam:
    """A parameter with its place in the model, which tells what kind of parameter it is."""

    parameter: nn.Parameter
    module_path: str
    local_name: str
    module: nn.Module
    parent: nn.Module | None
    is_embedding: bool  # also where a head that is tied to it comes first

    @property
    def name(self) -> str:
        return join_path(self.module_path, self.local_name)

    @property
    def in_norm(self) -> bool:
        if isinstance(self.module, _TORCH_NORMS):
            return True
        if isinstance(self.module, _PROJECTIONS):
            return False
        # A hand-written norm shares no base class with torch's, so its name and shape have to tell.
        class_names = _class_names(type(self.module))
        is_leaf = next(self.module.children(), None) is None
        is_vector = sum(size > 1 for size in self.parameter.shape) <= 1
        if _KIND_OF_NORM.search(class_names):
            return is_leaf or is_vector
        return is_leaf and is_vector and bool(_ANY_NORM.search(class_names))

    @property
    def is_bias(self) -> bool:
        return self.local_name in ("bias", "in_proj_bias")

    @property
    def in_depthwise_conv(self) -> bool:
        return isinstance(self.module, nn.Conv2d) and self.module.in_channels == self.module.groups

    @property
    def under_deformable_conv(self) -> bool:
        return "DeformConv2d" in _class_names(type(self.parent))


def unwrap(module: nn.Module) -> nn.Module:
    """Return the model inside any DDP, FSDP, ``torch.compile`` or activation-checkpoint wrappers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(module.module)
    inner = [child for name, child in module.named_children() if name in WRAPPED_MODULE_NAMES]
    return unwrap(inner[0]) if inner else module


def locate_parameters(model: nn.Module) -> list[ModelParam]:
    """List the model's parameters in its own order. A tied weight comes once, under its first name."""
    found: dict[int, ModelParam] = {}
    tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    for path, module, parent in walk(model):
        for local_name, parameter in module.named_parameters(recurse=False):
            param = ModelParam(parameter, path, local_name, module, parent, id(parameter) in tables)
            found.setdefault(id(parameter), param)
    return list(found.values())


def declared_without_decay(model: nn.Module) -> set[int]:
    """Return the ``id`` of each parameter that some module's ``zero_weight_decay`` names."""
    exempt = set()
    for path, module, _ in walk(model):
        declared = getattr(module, "zero_weight_decay", None)
        for word in _words(join_path(path, "zero_weight_decay"), declared or ()):
            exempt |= _containing(word, module)
    return exempt


def declared_lr_scales(model: nn.Module, longest_wins: bool) -> dict[int, float]:
    """Return the multipliers in the modules' ``lr_scale``, by each parameter's ``id``.

    Where several name one parameter, the longest wins, or else the last in the model's order.
    """
    scales, unread = [], []
    for path, module, _ in walk(model):
        declared, attribute = getattr(module, "lr_scale", None), join_path(path, "lr_scale")
        if isinstance(declared, Mapping):
            for written, words in declared.items():
                where = f"{attribute}[{written!r}]"
                for word in _words(where, words):
                    multiplier = as_float(f"The multiplier in {where}", written, minimum=0)
                    if not (named := _containing(word, module)):
                        log.warn(f"{where}: {word!r} matches no parameter.")
                    scales.append((len(path + word), named, multiplier))
        elif declared is not None and not isinstance(declared, Tensor | nn.Module):
            unread.append(attribute)
    if unread:  # no error, since a layer may use this name for a number of its own
        log.warn(
            f"The model's {unread[0]} sets no learning rate. For that, it must map multipliers to parts of "
            "parameter names, as in {0.1: ['attn']}."
        )
    if longest_wins:
        scales.sort(key=lambda scale: scale[0])
    return {parameter: multiplier for _, named, multiplier in scales for parameter in named}


def _words(where: str, declared: Any) -> list[str]:
    is_several = isinstance(declared, Iterable) and not isinstance(declared, str)
    words = list(declared) if is_several else [declared]
    if not all(isinstance(word, str) for word in words):
        raise ConfigError(f"{where} must be a string or a collection of strings, got {declared!r}.")
    return words


def _containing(word: str, module: nn.Module) -> set[int]:
    """Return the ``id`` of each parameter whose name, relative to the module, contains the word."""
    return {
        id(parameter)
        for path, inner, _ in walk(module)
        for local_name, parameter in inner.named_parameters(recurse=False)
        if word in join_path(path, local_name)
    }


def walk(model: nn.Module) -> Iterator[tuple[str, nn.Module, nn.Module | None]]:
    """Yield each module's path, the module and its parent, leaving out wrappers at any depth."""
    seen = set()
    pending: list[tuple[str, nn.Module, nn.Module | None]] = [("", model, None)]
    while pending:
        path, module, parent = pending.pop()
        module = unwrap(module)
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module, parent
            children = [(join_path(path, name), child, module) for name, child in module.named_children()]
            pending.extend(reversed(children))


def join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _class_names(cls: type) -> str:
    return " ".join(base.__name__ for base in cls.__mro__)
