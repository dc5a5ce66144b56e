"""How deep each parameter lies in its model, for layer-wise lr decay."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any

from torch import nn

from mmopt_plugin.building.model_walk import ModelParam, join_path, unwrap, walk
from mmopt_plugin.errors import ConfigError, did_you_mean

Stack = dict[str, nn.Module]  # repeated blocks, such as a transformer's layers, in order and by path

# A stack is the model's main one if it holds this share of the weights in all stacks.
_MAIN_SHARE = 0.9
# The order of definition misleads for these. diffusers defines PixArt's conditioning after the blocks
# that it feeds, and a module's own parameters always come before its children's.
_INPUTS = re.compile(
    r"(patch|pos|position|time|timestep|text|token|word|context|caption|label|[txy])_?(emb|proj|norm).*"
    r"|adaln_single|t_block|stem"
)
_OUTPUTS = re.compile(r"scale_shift_table|final_layer|(norm|proj)_out|(\w+_)?head|classifier")
_CURE = (
    "Name the module or modules that hold the blocks, first to last, in paramwise_cfg.layer_blocks; or give "
    "the model a method get_layer_depth(name) that returns (depth, count)."
)


def layer_depths(model: nn.Module, parameters: list[ModelParam], holders: list[str]) -> list[tuple[int, int]]:
    """Return each parameter's ``(depth, count)``, by ``holders``, by the model's method or by its stack."""
    if not holders and (method := getattr(unwrap(model), "get_layer_depth", None)):
        with contextlib.suppress(NotImplementedError):  # mmpretrain's, if the backbone has no such method
            return [_ask(method, param.name) for param in parameters]
    blocks = list(_named_stack(model, holders) if holders else _main_stack(model))
    return [(depth, len(blocks) + 2) for depth in _depths_around(blocks, parameters)]


def _ask(method: Callable[[str], Any], name: str) -> tuple[int, int]:
    match answer := method(name):
        case (Integral() as depth, Integral() as count):
            return int(depth), int(count)
    raise ConfigError(f"The model's get_layer_depth({name!r}) must return (depth, count), got {answer!r}.")


def _depths_around(blocks: list[str], parameters: list[ModelParam]) -> Iterator[int]:
    """Yield each parameter's depth, given the paths of the transformer blocks.

    Inputs lie at 0, the transformer blocks from 1 up, and outputs on top. The rest joins the one before it.
    """
    depth_of = {path: index + 1 for index, path in enumerate(blocks)}
    ancestors = {prefix for path in blocks for prefix in _prefixes(path)}
    inside = [next(filter(None, map(depth_of.get, _prefixes(p.name))), None) for p in parameters]
    last = max((index for index, depth in enumerate(inside) if depth), default=-1)
    latest, top = 0, len(blocks) + 1
    for index, (param, depth) in enumerate(zip(parameters, inside, strict=True)):
        if depth:
            yield (latest := depth)
            continue
        branch = next(prefix for prefix in _prefixes(param.name) if prefix not in ancestors)
        if _INPUTS.fullmatch(branch.rpartition(".")[2]):
            yield 0
        else:
            yield top if index > last or _OUTPUTS.fullmatch(branch.rpartition(".")[2]) else latest


def _named_stack(model: nn.Module, holders: list[str]) -> Stack:
    modules = {path: module for path, module, _ in walk(model)}
    stack: Stack = {}
    for holder in holders:
        if holder not in modules or not (blocks := _children(holder, modules[holder])):
            hint = did_you_mean(holder, [path for path in modules if _is_container(modules[path])] or modules)
            raise ConfigError(f"paramwise_cfg.layer_blocks: no module {holder!r} holds blocks. {hint}")
        stack.update({path: block for path, block in blocks.items() if _size(block)})
    return stack


def _main_stack(model: nn.Module) -> Stack:
    stacks = list(_outermost_stacks("", unwrap(model)))
    if not stacks:
        raise ConfigError(f"paramwise_cfg.layer_decay_rate: the model has no stack of like blocks. {_CURE}")
    main = max(stacks, key=_stack_size)
    if _stack_size(main) >= _MAIN_SHARE * sum(map(_stack_size, stacks)):
        stacks = _stages_of(main)
        if not stacks:
            return main
    holders = list(dict.fromkeys(next(iter(stack)).rpartition(".")[0] for stack in stacks))
    raise ConfigError(
        f"paramwise_cfg.layer_decay_rate: the model has several stacks of blocks, in {holders}. {_CURE}"
    )


def _stages_of(stack: Stack) -> list[Stack]:
    """Return the stacks inside, if this one consists of unlike stages that are mostly stacks themselves."""
    if len(stack) > 1 and len(set(map(_size, stack.values()))) == 1:
        return []
    inner = [found for path, block in stack.items() for found in _outermost_stacks(path, block)]
    inner = [found for found in inner if any(_children("", block) for block in found.values())]
    return inner if 2 * sum(map(_stack_size, inner)) > _stack_size(stack) else []


def _outermost_stacks(path: str, module: nn.Module) -> Iterator[Stack]:
    """Yield each run of one class within a list of modules."""
    children = _children(path, module)
    is_list = _is_container(module)
    for _, members in itertools.groupby(children.items(), lambda item: type(item[1]).__name__):
        run = dict(members)
        is_repeated = len(run) > 1 or (len(children) == 1 and isinstance(module, nn.ModuleList))
        if is_list and is_repeated and all(map(_size, run.values())):
            yield run
        else:
            for child_path, child in run.items():
                yield from _outermost_stacks(child_path, child)


def _is_container(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.Sequential)


def _children(path: str, module: nn.Module) -> Stack:
    return {join_path(path, name): unwrap(child) for name, child in module.named_children()}


def _prefixes(name: str) -> Iterator[str]:
    return itertools.accumulate(name.split("."), join_path)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _stack_size(stack: Stack) -> int:
    return sum(map(_size, stack.values()))
