"""How an algorithm's checkpoints convert from and to those of the optimizers that it replaces."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mmopt_plugin.engine.algorithm import Group, State


@dataclass(frozen=True)
class Conversion:
    """What is particular to an algorithm's originals. ``state/foreign.py`` knows torch's and bitsandbytes'.

    Attributes:
        is_original: tells whether an original saved this group, given all keys of the state.
        import_state: converts the original's state to ours, unquantised; and ``import_group`` a group.
        export_state: converts a weight's unquantised state to the original's; and ``export_group`` a group.
        adapt: changes loaded state in place, given its group now and its group as it was saved.
        is_portable: tells whether the originals read a group's 32-bit state rightly, while no mode is on.
        guarded: the settings that the originals compute with before they move a weight.
    """

    is_original: Callable[[Group, set[str]], bool] = lambda group, state_keys: False
    import_state: Callable[[dict[str, Any]], dict[str, Any]] = dict
    import_group: Callable[[dict[str, Any]], dict[str, Any]] = dict
    export_state: Callable[[Tensor, dict[str, Any], Group], dict[str, Any]] = lambda param, state, group: (
        state
    )
    export_group: Callable[[dict[str, Any], Group], dict[str, Any]] = lambda saved, group: saved
    adapt: Callable[[State, Group, Group], None] = lambda state, group, saved: None
    is_portable: Callable[[Group], bool] = lambda group: False
    guarded: tuple[str, ...] = ("weight_decay", "betas", "momentum")
