"""An algorithm as a value, and what it gives for an optimizer's groups."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from mmopt_plugin.backends.choice import BACKENDS
from mmopt_plugin.backends.rule import Rule
from mmopt_plugin.state import foreign
from mmopt_plugin.state.codes import Int8Code
from mmopt_plugin.state.spec import Shape, scale_key, takes_8_bits
from mmopt_plugin.state.storage import Packing
from mmopt_plugin.values import validation

Group = Mapping[str, Any]
State = Mapping[str, Any]

# In a group, in place of `param_roles`: roles that checkpoints leave out, and each build works out again.
INFERRED_ROLES = "inferred_roles"
# In a group that has taken over another algorithm's run: multiplies its steps, but not its decay.
STEP_SCALE = "step_scale"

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
    """An optimizer's settings, state and equations, as plain functions that know nothing of torch's class.

    Attributes:
        name: algorithms of one name load each other's checkpoints.
        rule: gives the update of a weight of this global shape, from its group and its state so far.
        hyperparameters: gives a named tuple of numbers from a group. The engine fills in the first, ``lr``.
        checks: for each setting of its own, what is valid.
        state_names: every key that any of its rules declares. Other keys in a state are other people's.
        structure: gives a value that changes whenever one of its own settings changes ``rule``.
        for_weight: gives one weight's settings, from the weight, its group, its state and its item of the
            group's ``param_roles``. ``rule`` must also do without them, for a weight that has state.
        at_step: fills in what depends on the step count. It gets floats or NumPy arrays, and must give
            the same bits for both: ``np.float_power`` does, and ``**`` does not.
        probe_settings: for the kernels' check at first use, where a user's might be ill-conditioned.
        is_quantised: tells whether a group has asked for quantised state.
        modes: settings that come from the constructor on loading, and are in a group only while they are on.
        unsaved: other settings that come from the constructor, since released checkpoints have no such key.
        packing: what its 8-bit codes hold in place of the plain state.
        resume: completes loaded state that depends on the weight, which may be loaded after it.
    """

    name: str
    rule: Callable[[Shape, Group, State], Rule]
    hyperparameters: Callable[[Group], Any]
    checks: Mapping[str, validation.Check]
    state_names: tuple[str, ...]
    structure: Callable[[Group], Hashable] = lambda group: None
    for_weight: Callable[[Tensor, Group, State, Any], Group] = lambda param, group, state, role: group
    at_step: Callable[[Any, Any], Any] | None = None
    probe_settings: Group = field(default_factory=dict)
    is_quantised: Callable[[Group], bool] = lambda group: False
    modes: tuple[str, ...] = ()
    unsaved: tuple[str, ...] = ()
    packing: Packing = field(default_factory=Packing)
    resume: Callable[[Tensor, State], State] = lambda param, state: state

    @cached_property
    def all_checks(self) -> dict[str, validation.Check]:
        common = {"lr": validation.learning_rate, "weight_decay": validation.non_negative}
        common |= {STEP_SCALE: validation.positive} if self.modes else {}
        return {**common, **STORAGE_CHECKS, **ROUNDING_CHECKS, **self.checks}

    @cached_property
    def own_keys(self) -> frozenset[str]:
        return frozenset(("step", "block_size", *self.state_names, *map(scale_key, self.state_names)))

    @cached_property
    def unsaved_keys(self) -> tuple[str, ...]:
        """The group keys that checkpoints leave out, so that a distributed one fits any mode and class."""
        return (*self.modes, *self.unsaved, STEP_SCALE, "optim_bits") if self.modes else self.unsaved

    def uses_modes(self, groups: Sequence[Group]) -> bool:
        """Tell whether any mode is on in any of an optimizer's groups."""
        return any(group.get(mode) for group in groups for mode in self.modes)

    def label(self, group: Group) -> str:
        """Return a checkpoint's name for it, with modes and scale: a new key breaks distributed ones."""
        scale = [f"{STEP_SCALE}={group[STEP_SCALE]}"] if STEP_SCALE in group else []
        return "+".join([self.name, *filter(group.get, self.modes), *scale])


def has_mode(group: Group, mode: str) -> bool:
    """Tell whether a mode is on in a group. A saved one says so in its label, unless ZeRO wrote it."""
    return mode in str(group.get("algorithm")).split("+") or bool(group.get(mode))


def saved_step_scale(group: Group) -> dict[str, float]:
    """Return a saved group's scale as a setting, if it has one. Like a mode, it may be in the label."""
    value = group.get(STEP_SCALE) or str(group.get("algorithm")).partition(f"+{STEP_SCALE}=")[2]
    return {STEP_SCALE: float(value)} if value else {}


def decay_of(group: Group) -> float:
    """Return the weight decay for the lr that the kernels get, which includes the group's scale."""
    return group["weight_decay"] / group.get(STEP_SCALE, 1)


def int8_code(shape: Shape, group: Group, *, stochastic: bool = False) -> Int8Code | None:
    """Return the group's 8-bit code, if a tensor of this shape is large enough for it."""
    return Int8Code(group["block_size"], stochastic) if takes_8_bits(shape, group["min_8bit_size"]) else None


def with_bitsandbytes_overrides(param: Tensor, group: Group, state: State, role: Any) -> Group:
    """Serve as ``for_weight`` in an algorithm whose classes stand in for bitsandbytes'."""
    return {**group, **foreign.bitsandbytes_overrides(param)}


def role_of(group: Group, position: int) -> Any:
    """Return a weight's item of ``param_roles``, unless there are none or the group has changed since."""
    roles = group.get("param_roles") or group.get(INFERRED_ROLES, ())
    return roles[position] if len(roles) == len(group["params"]) else None


def describe_parameter(group: Group, position: int, index: int) -> str:
    names = group.get("param_names") or [group.get("name")]  # under ZeRO, those of all ranks' parameters
    name = names[position] if len(names) == len(group["params"]) else None
    is_named = isinstance(name, str)
    return f"parameter {index}{f' ({name!r})' * is_named} of shape {tuple(group['params'][position].shape)}"


def trained_rules(
    algorithm: Algorithm, groups: Sequence[Group], states: Mapping[Tensor, State]
) -> Iterator[tuple[Tensor, Group, Rule]]:
    """Yield each weight that trains, with its group and its rule."""
    for group in groups:
        for position, param in enumerate(group["params"]):
            if param.requires_grad:
                state = states.get(param, {})
                own = algorithm.for_weight(param, group, state, role_of(group, position))
                yield param, group, algorithm.rule(tuple(param.shape), own, state)


def nbytes(rule: Rule, param: Tensor) -> int:
    return sum(spec.nbytes(param.dtype) for spec in rule.state.values())
