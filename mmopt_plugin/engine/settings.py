"""Reads a group at every step. Values that have been checked once are only looked up."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter, mul
from typing import Any

import numpy as np
from torch import Tensor

from mmopt_plugin.engine.algorithm import ROUNDING_CHECKS, STEP_SCALE, STORAGE_CHECKS, Algorithm, Group
from mmopt_plugin.engine.conversion import unguarded
from mmopt_plugin.values import validation

_LR = itemgetter("lr")
_REMEMBERED = 4096  # a momentum schedule brings new values at every step
_LEAST_LR = -1e-9  # a schedule may end a rounding error below zero, and that must not cost the run


@dataclass(frozen=True, eq=False, slots=True)
class Settings:
    """All of a group's settings but its lr, checked."""

    group: dict[str, Any]
    structure: Hashable  # a weight's ParamInfo holds while this does
    hyperparameters: Any
    packed: bytes  # the same, as float64
    look_up: Callable[[Group], Any]  # gives `values` for a group that has these settings
    values: Any


class SettingsReader:
    def __init__(self, algorithm: Algorithm, optimizer_name: str) -> None:
        self._algorithm, self._optimizer_name = algorithm, optimizer_name
        self._checks = {name: check for name, check in algorithm.all_checks.items() if name != "lr"}
        self._names = tuple(self._checks)
        self._known: dict[tuple[Any, ...], Settings] = {}
        self._last: list[Settings] = []
        self._last_sizes: list[int] = []
        self._last_values: list[Any] = []
        self._last_scales: list[float] = []  # unless they are all 1

    def read_all(self, groups: Sequence[Group]) -> tuple[list[Settings], list[Any]]:
        """Return each group's settings and scaled lr. Usually only the lr has changed since the last step."""
        sizes = list(map(len, groups))
        with suppress(KeyError, RuntimeError, ValueError):  # a setting is gone, or has become an array
            if sizes == self._last_sizes and self._look_up(groups) == self._last_values:
                lrs = list(map(_LR, groups))
                if set(map(type, lrs)) == {float} and min(lrs) > _LEAST_LR and sum(lrs) < math.inf:
                    return self._last, list(map(mul, lrs, self._last_scales)) or lrs
        read = [self.read(group, number) for number, group in enumerate(groups)]
        self._last, self._last_sizes = [settings for settings, _ in read], sizes
        self._last_values = [settings.values for settings in self._last]
        scales = [settings.group.get(STEP_SCALE, 1) for settings in self._last]
        self._last_scales = scales if set(scales) != {1} else []
        return self._last, [lr for _, lr in read]

    def _look_up(self, groups: Sequence[Group]) -> list[Any]:
        return [last.look_up(group) for last, group in zip(self._last, groups, strict=True)]

    def read(self, group: Group, number: int) -> tuple[Settings, float | Tensor]:
        try:
            settings, lr = self.settings_of(group), _learning_rate(group)
        except ValueError as error:
            raise ValueError(
                f"{self._optimizer_name} cannot step parameter group {number}. {error}"
            ) from None
        return settings, lr * settings.group[STEP_SCALE] if STEP_SCALE in settings.group else lr

    def settings_of(self, group: Group) -> Settings:
        try:
            return self._known[tuple(map(group.get, self._names))]
        except (KeyError, TypeError):  # new values, or a list or a tensor, which may change in place
            given = {name: _current(group[name]) for name in self._names if name in group}
        key = tuple(map(given.get, self._names))
        try:
            return self._known[key]
        except (KeyError, TypeError):
            settings = self._check(given)
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        self._known[key] = settings
        return settings

    def _check(self, given: Group) -> Settings:
        group = validation.checked(given, self._checks)
        try:
            hyperparameters = self._algorithm.hyperparameters(group)
            structure = self._algorithm.structure(group), *map(group.get, (*STORAGE_CHECKS, *ROUNDING_CHECKS))
        except KeyError as error:
            raise ValueError(f"The setting {error} is missing.") from None
        packed, look_up = np.array(hyperparameters, np.float64).tobytes(), itemgetter(*group)
        return Settings(group, structure, hyperparameters, packed, look_up, look_up(group))


def _learning_rate(group: Group) -> float | Tensor:
    """Return the group's checked lr.

    A tensor on a GPU stays one: reading it would make the host wait.
    """
    lr = group.get("lr")
    if type(lr) is not float:
        if isinstance(lr, Tensor) and lr.device.type != "cpu" and lr.numel() == 1:
            return lr.reshape(())
        lr = lr.item() if isinstance(lr, (Tensor, np.ndarray)) and math.prod(lr.shape) == 1 else lr
    return lr if isinstance(lr, float) and _LEAST_LR < lr < math.inf else validation.learning_rate("lr", lr)


def _current(value: Any) -> Any:
    value = unguarded(value)  # a wrapper such as torch's ZeRO copies saved groups into the live ones
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        value = value.item() if math.prod(value.shape) == 1 else value.tolist()
    return tuple(map(_current, value)) if isinstance(value, (list, tuple)) else value
