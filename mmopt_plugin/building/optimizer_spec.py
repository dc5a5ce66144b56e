"""An optimizer's config, resolved to a class and checked arguments."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from mmopt_plugin import log
from mmopt_plugin.building.hosts import (
    SCOPE,
    ZERO,
    Host,
    explain_taken_name,
    find_optimizer,
    is_ours,
    look_up,
    package_of,
)
from mmopt_plugin.engine.algorithm import INFERRED_ROLES, STEP_SCALE
from mmopt_plugin.errors import ConfigError, reject_near_misses
from mmopt_plugin.optimizers.base import engine_of
from mmopt_plugin.optimizers.taking_over import TakesOver
from mmopt_plugin.values.readers import as_bool, as_dict
from mmopt_plugin.values.signatures import Signature

_BUILDER_KEYS = ("type", "constructor", "paramwise_cfg")
# What the hosts' constructors note in a group for themselves, or have applied already.
_BOOKKEEPING = frozenset(
    ("params", "name", "param_name", "param_names", "param_roles", "group_name", "layer_id", "initial_lr")
) | {"lr_mult", "decay_mult", "lr_scale", INFERRED_ROLES, STEP_SCALE}


@dataclass(frozen=True)
class OptimizerSpec:
    cls: Any
    arguments: dict[str, Any]
    signature: Signature  # under ZeRO, that of the optimizer inside
    asked_for: Any = None  # the config's name for it; None under mmcv, where we take nobody's name

    @classmethod
    def from_config(cls, optimizer_cfg: Any, host: Host | None) -> OptimizerSpec:
        given = as_dict("optimizer", optimizer_cfg)
        scope = given.pop("_scope_", None)
        if "type" not in given:
            reject_near_misses("optimizer", given, ["type"])
            raise ConfigError("optimizer.type is missing. It names the optimizer, such as 'CAMEWrapper'.")
        if misplaced := given.keys() & _BUILDER_KEYS[1:]:
            raise ConfigError(f"optimizer.{min(misplaced)} belongs one level up here, beside 'optimizer'.")
        name = given.pop("type")
        optimizer_class = inner_class = _find_type(name, host, scope)

        zero_arguments = {}
        if is_ours(optimizer_class) and optimizer_class.__name__ == ZERO:
            reject_near_misses("optimizer", given, ["optimizer_type", "parameters_as_bucket_view"])
            name = given.pop("optimizer_type", None)
            inner_class = find_optimizer("optimizer.optimizer_type", name, host, scope)
            zero_arguments["optimizer_type"] = inner_class
            for flag in given.keys() & {"parameters_as_bucket_view", "overlap_with_ddp"}:
                zero_arguments[flag] = as_bool(f"optimizer.{flag}", given.pop(flag))
            if "process_group" in given:
                zero_arguments["process_group"] = given.pop("process_group")

        signature = Signature(inner_class)
        try:
            if "take_over" in given and isinstance(inner_class, type) and issubclass(inner_class, TakesOver):
                given = inner_class._own_arguments(signature.convert("optimizer", given))
            arguments = signature.read("optimizer", given, also_valid=_BUILDER_KEYS)
            if package_of(inner_class) in ("torch", "came_pytorch"):
                _check_lengths(inner_class, signature, arguments)
        except ConfigError as error:
            raise ConfigError(f"{error}{_inheritance_hint(error, signature, given)}") from None
        return cls(
            optimizer_class, {**zero_arguments, **arguments}, signature, None if host == "mmcv" else name
        )

    @property
    def name(self) -> str:
        return str(getattr(self.cls, "__name__", self.cls))

    def without_zero(self) -> OptimizerSpec:
        """Return the spec of the optimizer inside ZeRO, which gets the same groups in one process."""
        if not (is_ours(self.cls) and self.name == ZERO):
            return self
        kept = {key: value for key, value in self.arguments.items() if key in self.signature.parameters}
        return OptimizerSpec(self.arguments["optimizer_type"], kept, self.signature, self.asked_for)

    def explain_name(self) -> None:
        explain_taken_name(self.asked_for, self.arguments.get("optimizer_type", self.cls))

    @property
    def base_values(self) -> dict[str, Any]:
        """The ``lr`` and ``weight_decay``, as configured or by default, where this optimizer has them."""
        values = {
            name: self.arguments.get(name, self.signature.numeric_default(name))
            for name in ("lr", "weight_decay")
        }
        return {name: value for name, value in values.items() if value is not None}

    def try_out(self) -> None:
        """Build a sample to find bad values now, where another project's constructor builds it later."""
        if package_of(self.cls) in (SCOPE, "torch", "came_pytorch") and self.cls.__name__ != ZERO:
            self._build_sample({})

    def unread(self, fields: dict[str, Any]) -> set[str]:
        """Return those of a group's fields that have no effect. No optimizer reads ``requires_grad``."""
        spec = self.without_zero()
        if fields and is_ours(spec.cls):
            return unread_fields(spec._build_sample(fields))
        return fields.keys() & {"requires_grad"}

    def _build_sample(self, fields: dict[str, Any]) -> Optimizer:
        """Build the optimizer for one weight, which is frozen so that its state draws no advice."""
        return self.build([{**fields, "params": [torch.zeros(2, 2)]}])

    def build(self, groups: list[dict[str, Any]]) -> Optimizer:
        """Build the optimizer for ``groups``, which must not share a parameter."""
        try:
            if getattr(self.cls, "add_param_group", None) is Optimizer.add_param_group:
                return _build_in_linear_time(self.cls, groups, self.arguments)
            return self.cls(groups, **self.arguments)
        except ConfigError:
            raise
        except (ValueError, TypeError, AssertionError, IndexError) as error:
            # Other people's messages do not always name the argument.
            given = "" if is_ours(self.cls) else f" (given {self.arguments})"
            hint = _inheritance_hint(error, self.signature, self.arguments)
            raise ConfigError(f"optimizer: {self.name}: {error}{given}{hint}") from error


def _build_in_linear_time(cls: Any, groups: list[dict[str, Any]], arguments: dict[str, Any]) -> Optimizer:
    """Build another project's optimizer, hiding the earlier groups from its ``add_param_group``.

    torch searches them all for duplicates at each new one. With a group for each of 10,000 parameters, that
    takes half a minute, although ours are known to be disjoint.
    """
    optimizer = cls.__new__(cls)

    def add_param_group(group: dict[str, Any]) -> None:
        earlier, optimizer.param_groups = optimizer.param_groups, []
        cls.add_param_group(optimizer, group)
        earlier.extend(optimizer.param_groups)
        optimizer.param_groups = earlier

    optimizer.add_param_group = add_param_group
    optimizer.__init__(groups, **arguments)
    del optimizer.add_param_group
    return optimizer


def unread_fields(optimizer: Optimizer) -> set[str]:
    """Return the keys in its groups that one of our optimizers never reads. Other classes don't tell."""
    if (engine := engine_of(optimizer)) is None:
        return set()
    present = {key for group in optimizer.param_groups for key in group}
    return present - optimizer.defaults.keys() - engine.algorithm.checks.keys() - _BOOKKEEPING


def warn_of_unread(fields: Iterable[str], optimizer_name: str) -> None:
    if fields := sorted(fields, key=str):
        log.warn(
            f"paramwise_cfg sets {', '.join(map(repr, fields))}, which {optimizer_name} does not read. "
            "Unless a hook of yours reads that from the groups, it has no effect. It may come from a base "
            "config that was written for another optimizer."
        )


def _check_lengths(cls: type, signature: Signature, arguments: dict[str, Any]) -> None:
    """Refuse a tuple of the wrong length. AdamW takes CAME's three betas, and fails only at a step."""
    for name, value in arguments.items():
        default = getattr(signature.parameters.get(name), "default", None)
        if isinstance(default, tuple) and _length(value) != len(default):
            raise ConfigError(
                f"optimizer.{name}: {cls.__name__} takes {len(default)} values, as in {default}, "
                f"got {value!r}."
            )


def _find_type(name: Any, host: Host | None, scope: str | None) -> Any:
    """Return the class that ``optimizer.type`` names, with our ZeRO in place of mmengine's.

    mmengine's knows only torch's optimizers, and a Runner cannot save it. Ours takes the same keys.
    """
    says_zero = isinstance(name, str) and name.strip().removeprefix(f"{SCOPE}.") == ZERO
    if not says_zero or look_up("optimizer", name.strip(), host, scope):
        found = find_optimizer("optimizer.type", name, host, scope)
        if package_of(found) != "mmengine" or found.__name__ != ZERO:
            return found
    from mmopt_plugin.building.zero import ZeroRedundancyOptimizer  # torch.distributed.optim imports slowly

    return ZeroRedundancyOptimizer


def _inheritance_hint(error: Exception, signature: Signature, arguments: dict[str, Any]) -> str:
    """Return a sentence to add, if the error is about an argument that would suit another optimizer."""
    for name in (name for name in arguments if str(name) in str(error)):
        parameter = signature.parameters.get(name)
        if parameter is None or _length(parameter.default) != _length(arguments[name]):
            return (
                f" If {name!r} is inherited from a base config's optimizer, put _delete_=True in the dict of "
                "'optimizer' itself, and restate lr and weight_decay there."
            )
    return ""


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, list | tuple) else None
