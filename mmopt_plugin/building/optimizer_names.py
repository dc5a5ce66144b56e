"""The names that we give our optimizers, and the class that a config means by a name."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

import torch

from mmopt_plugin.building.hosts import (
    AUTO_REGISTERED,
    SCOPE,
    Host,
    is_ours,
    loaded_hosts,
    look_up,
    registered_names,
    registry_of,
)
from mmopt_plugin.errors import ConfigError, did_you_mean
from mmopt_plugin.log import logger
from mmopt_plugin.optimizers import OPTIMIZERS, catalogue

# These answer only to "mmopt_plugin.NAME", since the bare name is torch's or bitsandbytes'.
SCOPED_OPTIMIZERS: dict[str, type] = {name: OPTIMIZERS[name] for name in catalogue.SCOPED_ONLY}
OWN_OPTIMIZERS: dict[str, type] = {
    name: cls for name, cls in {**OPTIMIZERS, **catalogue.ALIASES}.items() if name not in SCOPED_OPTIMIZERS
}
with contextlib.suppress(ImportError):  # a checkout's optimizers must import with torch and NumPy alone
    OWN_OPTIMIZERS["CAMEUpstream"] = importlib.import_module("came_pytorch").CAME
ZERO = "ZeroRedundancyOptimizer"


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
