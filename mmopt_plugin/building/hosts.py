"""Finds the installed hosts, mmengine and mmcv 1.x, and the class that a config means by a name."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any, Literal

import torch

from mmopt_plugin.errors import ConfigError, did_you_mean
from mmopt_plugin.log import logger
from mmopt_plugin.optimizers import OPTIMIZERS, catalogue

SCOPE = "mmopt_plugin"
# The packages whose optimizers mmengine registers unasked: our prefix for them, and mmengine's list.
AUTO_REGISTERED = {
    "lion_pytorch": ("lion_pytorch_", "LION_OPTIMIZERS"),
    "bitsandbytes": ("bnb_", "BITSANDBYTES_OPTIMIZERS"),
}

Host = Literal["mmengine", "mmcv"]
Kind = Literal["optimizer", "constructor", "wrapper"]

# host -> (the module whose import fills its registries, the module that holds them, their names there)
_REGISTRIES: dict[Host, tuple[str, str, dict[Kind, str]]] = {
    "mmengine": (
        "mmengine.optim",
        "mmengine.registry",
        {"optimizer": "OPTIMIZERS", "constructor": "OPTIM_WRAPPER_CONSTRUCTORS", "wrapper": "OPTIM_WRAPPERS"},
    ),
    "mmcv": ("mmcv.runner", "mmcv.runner", {"optimizer": "OPTIMIZERS", "constructor": "OPTIMIZER_BUILDERS"}),
}
# These answer only to "mmopt_plugin.NAME", since the bare name is torch's or bitsandbytes'.
SCOPED_OPTIMIZERS: dict[str, type] = {name: OPTIMIZERS[name] for name in catalogue.SCOPED_ONLY}
OWN_OPTIMIZERS: dict[str, type] = {
    name: cls for name, cls in {**OPTIMIZERS, **catalogue.ALIASES}.items() if name not in SCOPED_OPTIMIZERS
}
with contextlib.suppress(ImportError):  # a checkout's optimizers must import with torch and NumPy alone
    OWN_OPTIMIZERS["CAMEUpstream"] = importlib.import_module("came_pytorch").CAME
ZERO = "ZeroRedundancyOptimizer"


def is_installed(host: Host) -> bool:
    """Tell whether a host is installed, without importing it. mmcv 2.x has no runner, and is no host."""
    spec = importlib.util.find_spec(host)
    folders = spec.submodule_search_locations if spec else None
    return any(Path(folder, "runner", "__init__.py").is_file() for folder in folders or ())


def registry_of(host: Host, kind: Kind) -> Any:
    _, holder, names = _REGISTRIES[host]
    if not sys.modules.get(holder):
        raise ConfigError(f"An optimizer's {kind} needs {host}, which is not installed or fails to import.")
    return getattr(sys.modules[holder], names[kind])


def host_of(config: Any) -> Host | None:
    """Return the library whose ``Config`` or ``ConfigDict`` this is."""
    return next((host for host in _REGISTRIES if host == package_of(type(config))), None)


def package_of(entry: Any) -> str:
    return getattr(entry, "__module__", "").partition(".")[0]


def is_ours(entry: Any) -> bool:
    return package_of(entry) == SCOPE


def look_up(
    kind: Kind, name: str, preferred: Host | None, scope: str | None = None
) -> tuple[Any, Host] | None:
    """Return what the hosts' registries hold under a name, and which host that is."""
    found = [(entry, host) for host in loaded_hosts() if (entry := _get(host, kind, name, scope))]
    # The config's own host comes first. A plain dict has none, and then a user's class comes before ours.
    return min(found, key=lambda pair: (pair[1] != preferred, is_ours(pair[0])), default=None)


def registered_names(kind: Kind) -> set[str]:
    return {name for host in loaded_hosts() for name in registry_of(host, kind).module_dict}


def loaded_hosts() -> list[Host]:
    return [host for host, (filled_by, _, _) in _REGISTRIES.items() if sys.modules.get(filled_by)]


def _get(host: Host, kind: Kind, name: str, scope: str | None) -> Any:
    registry = registry_of(host, kind)
    entry = None
    if host == "mmengine":
        # RuntimeError: it tries an unknown name as an import path, which this may not even resemble.
        with registry.switch_scope_and_registry(scope) as scoped, contextlib.suppress(RuntimeError):
            entry = scoped.get(name)
    elif "." not in name or name.partition(".")[0] in (*registry.children, registry.scope):
        entry = registry.get(name)  # which crashes on a scope that it doesn't know
    return entry if callable(entry) else None


def find_optimizer(key: str, name: Any, host: Host | None = None, scope: str | None = None) -> Any:
    """Return the class that a config means by ``name``. Ours and torch's are found without a host too."""
    if not isinstance(name, str):
        if not callable(name):
            raise ConfigError(f"{key} must name an optimizer, such as 'CAMEWrapper', got {name!r}.")
        return name

    name = name.strip()
    torch_optimizers = {
        torch_name: cls
        for torch_name, cls in vars(torch.optim).items()
        if isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)
    }
    if found := look_up("optimizer", name, host, scope):
        return found[0]
    unscoped = name.removeprefix(f"{SCOPE}.")
    ours = OWN_OPTIMIZERS if unscoped == name else OWN_OPTIMIZERS | SCOPED_OPTIMIZERS
    if known := ours.get(unscoped) or torch_optimizers.get(name):
        return known

    if unscoped == "CAMEUpstream":
        raise ConfigError(f"{key}: CAMEUpstream is came-pytorch's class, and that package is not installed.")

    valid = {*ours, ZERO}
    if unscoped == name:
        valid |= {*torch_optimizers, *registered_names("optimizer")}
    raise ConfigError(f"{key}: unknown optimizer {name!r}. {did_you_mean(unscoped, valid)}")


def explain_taken_name(name: Any, cls: Any) -> None:
    """Say so if a config got our class by a name that, without this package, means another in mmengine."""
    if not isinstance(name, str) or not is_ours(cls) or "mmengine" not in loaded_hosts():
        return
    name, entries = name.strip(), registry_of("mmengine", "optimizer").module_dict
    others = [
        f"for that of {package}, write {prefix + name!r}"
        for package, (prefix, _) in AUTO_REGISTERED.items()
        if prefix + name in entries
    ]
    if others:
        logger.info("%r means the class of %s; %s.", name, SCOPE, "; ".join(others))
