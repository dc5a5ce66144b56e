"""``--dry-run``: describes a run from a model that has no weights."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from mmengine import Config
from mmengine.optim import OptimWrapperDict, build_optim_wrapper
from mmengine.registry import MODELS
from torch.optim import Optimizer

from mmopt_plugin.core import (
    OptimizerSpec,
    ScalingRule,
    describe_built,
    finds_own_lr,
    left_unscaled,
    report,
)
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.auto_scale_hook import describe_scaling
from mmopt_plugin.openmmlab.constructors import Constructor, find_constructor
from mmopt_plugin.openmmlab.wrapper_config import (
    WHOLE_MODEL,
    is_entry,
    module_at,
    naming_entry,
    read_wrapper_settings,
    wrapper_class,
)
from mmopt_plugin.trainer.process.processes import is_first_process
from mmopt_plugin.values.readers import as_int
from mmopt_plugin.values.signatures import Signature


def print_dry_run(build_model: Callable[[], Any], describe: Callable[[Any], Iterable[str]]) -> None:
    """Build the model, without weights if it can be, and print the lines that describe it."""
    try:
        with torch.device("meta"):
            model = build_model()
    except (RuntimeError, NotImplementedError) as error:  # many read a tensor's value while they are built
        print(f"The model cannot be built on the meta device ({error}); building it on the CPU.")
        model = build_model()
    text = "\n".join(describe(model))
    if is_first_process():
        print(text)


def describe_state(optimizer: Optimizer) -> str:
    """Return a line with the size of the optimizer's state, beside AdamW's."""
    weights = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    twins = [torch.empty(p.shape, dtype=p.dtype, device="meta", requires_grad=True) for p in weights]
    count = sum(p.numel() for p in weights)
    ours, theirs = (
        "unknown before a step"
        if size is None
        else f"{as_size(size)} ({size / max(count, 1):.2f} B per parameter)"
        for size in map(report.state_bytes, (optimizer, torch.optim.AdamW([dict(params=twins)])))
    )
    return f"Optimizer state for {count:,} parameters: {type(optimizer).__name__} {ours}; AdamW {theirs}"


def as_size(size: float) -> str:
    """Format a number of bytes to three digits, as in "1.5 GB"."""
    units = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("bytes", 0))
    unit, scale = next(pair for pair in units if size >= pair[1])
    return f"{float(f'{size / (scale or 1):.3g}'):g} {unit}"


def dry_run_runner_config(cfg: Config, scaling: ScalingRule | None, processes: int) -> None:
    """Print each optimizer's groups and the size of its state, and then how its lr is scaled."""
    wrapper = copy.deepcopy(cfg.optim_wrapper)
    constructor = find_constructor(wrapper.get("constructor") or "DefaultOptimWrapperConstructor")
    is_ours = isinstance(constructor, type) and issubclass(constructor, Constructor)
    entries = {name: entry for name, entry in {WHOLE_MODEL: wrapper, **wrapper}.items() if is_entry(entry)}
    arithmetic = []
    for name, entry in entries.items():
        with naming_entry(name):
            spec = OptimizerSpec.from_config(entry["optimizer"], "mmengine")
            if (inner := spec.without_zero()) is not spec:
                entry["optimizer"] = dict(type=inner.cls, **inner.arguments)
            if scaling:
                arithmetic.append(f"{name and name + ': '}{_scale(entry, spec, scaling, cfg, processes)}")
            _use_plain_wrapper(entry, check=is_ours)

    def describe(model: torch.nn.Module) -> Iterator[str]:
        built = (_built_by_ours if is_ours else _built_by_theirs)(constructor, wrapper, model)
        for name, optimizer, table in built:
            yield f"{name and name + ':'}\n{table}\n{describe_state(optimizer)}\n".lstrip("\n")
        yield from arithmetic or ["The lr is not scaled by auto_lr."]

    print_dry_run(lambda: MODELS.build(copy.deepcopy(cfg.model)), describe)


def _scale(entry: Any, spec: OptimizerSpec, scaling: ScalingRule, cfg: Config, processes: int) -> str:
    if finds_own_lr(cls := spec.without_zero().cls):
        return left_unscaled(cls)
    batch = as_int("train_dataloader.batch_size", cfg.train_dataloader.get("batch_size", 1), minimum=1)
    accumulation = as_int("optim_wrapper.accumulative_counts", entry.get("accumulative_counts", 1))
    if (lr := spec.base_values.get("lr")) is None:
        raise ConfigError("auto_lr needs optim_wrapper.optimizer.lr.")
    entry["optimizer"]["lr"] = lr * scaling.ratio(batch * processes * accumulation)
    return describe_scaling(scaling, lr, (batch, processes, accumulation))


def _use_plain_wrapper(entry: Any, *, check: bool) -> None:
    """Drop the settings of the config's wrapper, which may need a GPU and has no say in the groups."""
    if check:
        others = ("optimizer", "constructor", "paramwise_cfg")
        read_wrapper_settings({k: v for k, v in entry.items() if k not in others and not is_entry(v)})
    cls = wrapper_class(entry)
    # Signature leaves out the first argument, which for AmpOptimWrapper is loss_scale.
    for key in {"type", *Signature(cls).parameters, *inspect.signature(cls).parameters} - {"optimizer"}:
        entry.pop(key, None)


def _built_by_ours(cls: Any, wrapper: Any, model: torch.nn.Module) -> Iterator[tuple[str, Optimizer, str]]:
    settings = {key: value for key, value in wrapper.items() if key not in ("constructor", "paramwise_cfg")}
    constructor = cls(optim_wrapper_cfg=settings, paramwise_cfg=wrapper.get("paramwise_cfg"))
    for path, recipe in constructor.recipes.items():
        module = module_at(model, path)
        with naming_entry(path):
            optimizer, table = recipe.build_with_table(module)
        yield path, optimizer, table


def _built_by_theirs(cls: Any, wrapper: Any, model: torch.nn.Module) -> Iterator[tuple[str, Optimizer, str]]:
    built = build_optim_wrapper(model, {**wrapper, "constructor": cls})
    for name, each in built.items() if isinstance(built, OptimWrapperDict) else [(WHOLE_MODEL, built)]:
        yield name, each.optimizer, describe_built(each.optimizer, model, cls.__name__)
