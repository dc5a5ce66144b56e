"""An algorithm, as a value."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from mmopt_plugin.backends.choice import BACKENDS
from mmopt_plugin.backends.rule import Rule
from mmopt_plugin.engine import validation
from mmopt_plugin.state import foreign
from mmopt_plugin.state.codes import Int8Code
from mmopt_plugin.state.spec import Shape, scale_key, takes_8_bits
from mmopt_plugin.state.storage import Packing

Group = Mapping[str, Any]
State = Mapping[str, Any]

# These say how a process stores and computes, not where its run stands.
STORAGE_CHECKS: dict[str, validation.Check] = {
    "backend": validation.one_of(*BACKENDS),
    "optim_bits": validation.number(lambda x: x in (8, 32), "8 or 32", whole=True),
    "block_size": validation.size,
    "min_8bit_size": validation.count,
}
ROUNDING_CHECKS: dict[str, validation.Check] = {
    "stochastic_rounding": validation.flag,
    "seed": validation.integer,
}


@dataclass(frozen=True)
class Algorithm:
    """
    Attributes:
        name: algorithms of one name load each other's checkpoints.
        rule: how a weight of this global shape is updated, given its group and the state that it has so far.
        hyperparameters: a named tuple of numbers from a group. The engine fills in the first, ``lr``.
        checks: for each setting of its own, what is valid.
        state_names: every key that any of its rules declares. Other keys in a state are other people's.
        structure: changes whenever one of its own settings changes ``rule``.
        for_weight: one weight's settings, from its shape, its group, its state and its item of the group's
            ``param_roles``. ``rule`` must also do without them, for a weight that has state.
        at_step: fills in what depends on the step count. It gets floats or NumPy arrays, and must give
            the same bits for both: ``np.float_power`` does, and ``**`` does not.
        probe_settings: for the first-use check, where a user's settings might be ill-conditioned.
        is_quantised: whether a group has asked for quantised state.
        explain_size: why a weight's state is large, and the cure, if one of its own settings is the cause.
        needs_whole_tensors: whether flattened weights would change a group's steps or its state's size.
        modes: settings that come from the constructor on loading, and are in a group only while they are on.
            Each has the factor by which turning it on changes a step, given a group and a step count.
        bias_corrections: what ``bias_correction`` divides each state by, given a group and a step count.
        is_portable: whether the originals read a group's 32-bit state rightly, while no mode is on.
        guarded: the settings that its originals compute with before they move a weight.
        follows_bitsandbytes: whether bitsandbytes' overrides for single weights apply to it.
        is_original: whether the original saved this group, given all keys of the state. torch's and
            bitsandbytes' optimizers are recognised without it.
        import_state: from the original's layout to unquantised state; and ``import_group`` for a group.
        resume: finishes any conversion of loaded state that had to wait for the weights.
        export_state: from unquantised state to the original's layout; and ``export_group`` for a group.
    """

    name: str
    rule: Callable[[Shape, Group, State], Rule]
    hyperparameters: Callable[[Group], Any]
    checks: Mapping[str, validation.Check]
    state_names: tuple[str, ...]
    structure: Callable[[Group], Hashable] = lambda group: None
    for_weight: Callable[[Shape, Group, State, Any], Group] = lambda shape, group, state, role: group
    at_step: Callable[[Any, Any], Any] | None = None
    probe_settings: Group = field(default_factory=dict)
    is_quantised: Callable[[Group], bool] = lambda group: False
    explain_size: Callable[[Shape, Group, Rule], str | None] = lambda shape, group, rule: None
    needs_whole_tensors: Callable[[Group], bool] = lambda group: True
    modes: Mapping[str, Callable[[Group, int], float] | None] = field(default_factory=dict)
    bias_corrections: Callable[[Group, int], Mapping[str, float]] = lambda group, step: {}
    is_portable: Callable[[Group], bool] = lambda group: False
    guarded: tuple[str, ...] = ("weight_decay", "betas", "momentum")
    follows_bitsandbytes: bool = False
    packing: Packing = field(default_factory=Packing)
    is_original: Callable[[Group, set[str]], bool] = lambda group, state_keys: False
    import_state: Callable[[dict[str, Any]], dict[str, Any]] = dict
    import_group: Callable[[dict[str, Any]], dict[str, Any]] = dict
    resume: Callable[[Tensor, State], State] = lambda param, state: state
    export_state: Callable[[Tensor, dict[str, Any]], dict[str, Any]] = lambda param, state: state
    export_group: Callable[[Group], dict[str, Any]] = dict

    @cached_property
    def all_checks(self) -> dict[str, validation.Check]:
        common = {"lr": validation.learning_rate, "weight_decay": validation.non_negative}
        return {**common, **STORAGE_CHECKS, **ROUNDING_CHECKS, **self.checks}

    @cached_property
    def own_keys(self) -> frozenset[str]:
        return frozenset(("step", "block_size", *self.state_names, *map(scale_key, self.state_names)))

    @cached_property
    def unsaved_keys(self) -> tuple[str, ...]:
        """Left out of checkpoints, so that a distributed one loads into any mode and any class."""
        return (*self.modes, "optim_bits") if self.modes else ()

    def settings_of(self, param: Tensor, group: Group, state: State, role: Any = None) -> Group:
        """The settings that one weight of the group steps with."""
        if self.follows_bitsandbytes:
            group = {**group, **foreign.bitsandbytes_overrides(param)}
        return self.for_weight(tuple(param.shape), group, state, role)

    def label(self, group: Group) -> str:
        """What a checkpoint calls it. Modes go in here, since a new key breaks distributed checkpoints."""
        return "+".join([self.name, *filter(group.get, self.modes)])

    def saved_modes(self, old: Group) -> dict[str, bool]:
        """By a checkpoint's label, or by its keys where a wrapper such as ZeRO wrote the groups."""
        labelled = str(old.get("algorithm")).split("+")
        return {mode: mode in labelled or bool(old.get(mode)) for mode in self.modes}


def int8_code(shape: Shape, group: Group, *, stochastic: bool = False) -> Int8Code | None:
    """The group's 8-bit code, if a tensor of this shape is large enough for it."""
    return Int8Code(group["block_size"], stochastic) if takes_8_bits(shape, group["min_8bit_size"]) else None


def role_of(group: Group, position: int) -> Any:
    """None if the group lists no roles, or if other code has changed its parameters since."""
    roles = group.get("param_roles", ())
    return roles[position] if len(roles) == len(group["params"]) else None


def describe_parameter(group: Group, position: int, index: int) -> str:
    names = group.get("param_names") or [group.get("name")]  # under ZeRO, those of all ranks' parameters
    name = names[position] if len(names) == len(group["params"]) else None
    is_named = isinstance(name, str)
    return f"parameter {index}{f' ({name!r})' * is_named} of shape {tuple(group['params'][position].shape)}"
