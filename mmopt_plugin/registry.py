"""Private. Puts our names into the registries of mmengine and mmcv 1.x, and settles collisions.

mmengine imports this module by itself when a config says ``type="mmopt_plugin.Lion"``.
"""

from __future__ import annotations

import importlib
from collections import defaultdict
from typing import Any

from mmopt_plugin import log, patches
from mmopt_plugin.building.hosts import (
    OWN_OPTIMIZERS,
    SCOPE,
    SCOPED_OPTIMIZERS,
    ZERO,
    Host,
    is_installed,
    is_ours,
    registry_of,
)
from mmopt_plugin.errors import opencv_cure
from mmopt_plugin.openmmlab.constructors import CONSTRUCTORS


def register_all() -> set[Host]:
    """Register with each installed host, and return those hosts. Doing it again changes nothing."""
    registered: set[Host] = set()
    hosts: dict[Host, Any] = {"mmengine": _register_with_mmengine, "mmcv": _register_with_mmcv}
    for host, register in hosts.items():
        if is_installed(host):
            try:
                register()
                registered.add(host)
            except ImportError as error:
                log.warn(
                    f"{host} is installed but fails to import, so it lacks names of {SCOPE}: {error}."
                    + opencv_cure(error)
                )
    return registered


def _register_with_mmengine() -> None:
    from mmengine.registry import HOOKS, OPTIM_WRAPPERS, OPTIMIZERS

    patches.free_names(OPTIMIZERS, OWN_OPTIMIZERS)
    _register_names("mmengine")

    # These need mmengine. They come last because its hooks need OpenCV, which a server may fail to load.
    from mmopt_plugin.building.zero import ZeroRedundancyOptimizer
    from mmopt_plugin.openmmlab.auto_scale_hook import AutoScaleLRHook
    from mmopt_plugin.openmmlab.empty_groups_hook import EmptyGroupsHook
    from mmopt_plugin.openmmlab.health_hook import HealthHook
    from mmopt_plugin.openmmlab.in_backward_wrapper import StepInBackwardOptimWrapper
    from mmopt_plugin.openmmlab.safe_resume_hook import SafeResumeHook

    _warn_of(
        _register(HOOKS, {hook.__name__: hook for hook in (AutoScaleLRHook, HealthHook, SafeResumeHook)})
    )
    _warn_of(_register(OPTIM_WRAPPERS, {StepInBackwardOptimWrapper.__name__: StepInBackwardOptimWrapper}))
    _own_scope(HOOKS).register_module(module=EmptyGroupsHook, force=True)
    _own_scope(OPTIMIZERS).register_module(name=ZERO, module=ZeroRedundancyOptimizer, force=True)


def _register_with_mmcv() -> None:
    importlib.import_module("mmcv.runner")
    _register_names("mmcv")


def _register_names(host: Host) -> None:
    for name, cls in SCOPED_OPTIMIZERS.items():
        _own_scope(registry_of(host, "optimizer")).register_module(name=name, module=cls, force=True)
    optimizers = _register(registry_of(host, "optimizer"), OWN_OPTIMIZERS)
    _warn_of(optimizers | _register(registry_of(host, "constructor"), CONSTRUCTORS))


def _register(registry: Any, entries: dict[str, Any]) -> dict[str, str]:
    """Register our entries, and return the names that others hold, each with the holder's module."""
    held = {}
    own_scope = _own_scope(registry)
    for name, entry in entries.items():
        own_scope.register_module(name=name, module=entry, force=True)
        holder = registry.module_dict.get(name)
        if holder is None or holder is entry or (is_ours(holder) and holder.__name__ == entry.__name__):
            registry.register_module(name=name, module=entry, force=True)
        else:
            held[name] = holder.__module__
    return held


def _warn_of(held: dict[str, str]) -> None:
    names_of = defaultdict(list)
    for name, module in held.items():
        names_of[module].append(name)
    for module, names in names_of.items():
        log.warn(
            f"{', '.join(map(repr, names))}: already registered by {module}. Such a name stays theirs, so "
            f"importing {SCOPE} changes nothing for a config that uses it. "
            f"For ours, write {', '.join(repr(f'{SCOPE}.{name}') for name in names)}."
        )


def _own_scope(registry: Any) -> Any:
    """Return the child registry that answers to ``mmopt_plugin.NAME``."""
    if SCOPE not in registry.children:
        type(registry)(registry.name, parent=registry, scope=SCOPE)
    return registry.children[SCOPE]
