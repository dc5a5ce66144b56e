"""The base class: torch's ``Optimizer`` interface, over an engine that runs the class's algorithm."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from mmopt_plugin import log
from mmopt_plugin.engine import exporting, loading, notices, state_size, validation
from mmopt_plugin.engine.algorithm import Algorithm, Group
from mmopt_plugin.engine.engine import Engine
from mmopt_plugin.engine.flattening import Flattening
from mmopt_plugin.engine.history import History, outside_inference_mode
from mmopt_plugin.engine.in_backward import BackwardHooks, loss_scaler_refusal
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.state.spec import FORMAT_VERSION

# History's fields, by the names that they have in a pickle.
_PICKLED = {
    "_nonfinite": "nonfinite",
    "_already_said": "already_said",
    "_step_sizes": "step_sizes",
}


def arguments(scope: Mapping[str, Any], *but: str) -> dict[str, Any]:
    """A constructor's ``locals()`` as group defaults, so that no class lists its arguments twice."""
    return {name: value for name, value in scope.items() if name not in ("self", "params", "__class__", *but)}


class FusedOptimizer(Optimizer):
    """A subclass names its ``_algorithm``, and passes its arguments on as the groups' defaults."""

    _algorithm: ClassVar[Algorithm]
    _backward_hooks: BackwardHooks | None = None
    _has_original: ClassVar[bool] = True  # a class of someone else's that takes the same steps
    _sized_elements = 0  # of all weights, when the state's size was last looked at

    def __init__(self, params: ParamsT, defaults: dict[str, Any], history: History | None = None) -> None:
        self._start_engine(history or History())
        for mode in self._algorithm.modes:
            if not self._algorithm.checks[mode](mode, defaults[mode]):
                del defaults[mode]
        defaults.update(self._checked(defaults))

        self._is_constructed = False
        super().__init__(params, defaults)
        self._is_constructed = True
        members = [{id(param) for param in group["params"]} for group in self.param_groups]
        if len(set().union(*members)) != sum(map(len, members)):
            raise ValueError("some parameters appear in more than one parameter group")
        if len({"param_names" in group for group in self.param_groups if group["params"]}) > 1:
            raise ValueError("either all parameter groups have names, or none")
        self._engine.flattening.check(self.param_groups)
        self._after_adding_groups()

    @property
    def nonfinite_count(self) -> int:
        """How many times a tensor had a bad gradient, which was skipped. Reading it waits for the GPU."""
        return self._history().nonfinite.read()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            respelt = self._respell(param_group)
            respelt.update(self._checked(respelt))
            param_group.clear()
            param_group.update(respelt)
        if self._is_constructed:
            super().add_param_group(param_group)
            self._after_adding_groups()
        else:
            # torch compares each new group with all earlier ones, which takes minutes for 10,000 of them.
            # The constructor compares them all at once instead.
            earlier, self.param_groups = self.param_groups, []
            super().add_param_group(param_group)
            earlier.append(param_group)
            self.param_groups = earlier
        self._engine.flattening.add(param_group)

    @torch._disable_dynamo  # a compiler cannot see writes through addresses
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what ``closure`` returned.

        Ctrl-C takes effect once all of them are updated.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._backward_hooks:
            if hasattr(self, "found_inf"):
                vars(self).pop("grad_scale", None)  # the scaler takes these back only if step() returns
                del self.found_inf
                raise loss_scaler_refusal()
            self._backward_hooks.end_iteration()
        self._engine.step(self.param_groups, self.state)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self._backward_hooks:
            self._backward_hooks.discard_gradients()

    @torch._disable_dynamo
    def step_parameter(self, param: Tensor, group: Group | None = None, index: int | None = None) -> None:
        """Update one parameter exactly as ``step()`` would. Free its gradient before the next ``step()``.

        Args:
            param: one of this optimizer's parameters. Without a gradient, it is left alone.
            group: its group, as OneTrainer and kohya pass it. The optimizer's current one always decides,
                because ``load_state_dict`` replaces the dicts that a hook may have kept.
            index: its position in that group, which the optimizer knows too.
        """
        current = self.param_groups[self._engine.place_of(param, self.param_groups)[0]]
        if param.grad is not None:
            self._engine.step_some([param], self.param_groups, self.state)
        self._opt_called = True  # or torch's schedulers would warn that no step was taken
        if group is not None and group is not current and self._engine.history.is_news("another group"):
            log.logger.warning(
                f"{type(self).__name__}.step_parameter was given a group other than the parameter's own in "
                "param_groups, as happens after load_state_dict and in OneTrainer. "
                "It uses the parameter's own."
            )

    def step_param(self, param: Tensor, group: Group | None = None) -> None:
        """``step_parameter`` under kohya's name."""
        self.step_parameter(param, group)

    def state_dict(self) -> dict[str, Any]:
        """Return the state as tensors and plain values, which load under ``weights_only=True``.

        An original optimizer that would misread it raises at its first step. See ``export_state_dict``.
        """
        saved = super().state_dict()
        for group in saved.get("param_groups", ()):
            group.update({key: _plain(value) for key, value in group.items()})
            group["algorithm"] = self._algorithm.label(group)
            # A distributed checkpoint must have every entry that this has, and in its flattened form this
            # must have every key of the live group. An empty dict is a key that makes no entry.
            group.update({key: {} for key in self._algorithm.unsaved_keys if key in group})
        exporting.guard(self._algorithm, self.param_groups, saved.get("param_groups", ()))
        return saved

    def export_state_dict(self) -> dict[str, Any]:
        """Return a state dict that the original optimizer continues from: unquantised, and on the CPU.

        Under FSDP2, call this on every rank; the tensors then stay sharded on their devices.
        """
        try:
            with outside_inference_mode():
                exported = exporting.exported(self._algorithm, self.param_groups, self.state_dict())
        except ValueError as error:
            raise ValueError(f"{type(self).__name__} cannot export its state: {error}.") from error
        self._announce_new_modes(self.param_groups, [{}] * len(self.param_groups))
        return exported

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this algorithm, ours or an original's. On an error, nothing has changed."""
        states: dict[Any, Any] = {}
        saved_groups: list[Group] = []

        def withhold_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            try:
                with outside_inference_mode():
                    groups, converted = loading.read(self._algorithm, self.param_groups, saved, self._respell)
            except ValueError as error:
                raise ConfigError(f"{type(self).__name__} cannot load this checkpoint: {error}.") from error
            states.update(converted)
            saved_groups.extend(saved["param_groups"])
            return {"state": {}, "param_groups": groups}

        # torch would cast state to the weights' dtype. As hooks, these two leave users' hooks their turn.
        with (
            self.register_load_state_dict_pre_hook(withhold_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(dict(state_dict))
        self._announce_new_modes(list(map(self._algorithm.saved_modes, saved_groups)), self.param_groups)
        self._after_loading()

    def __getstate__(self) -> dict[str, Any]:
        history = self._history()
        return {**super().__getstate__(), **{key: getattr(history, name) for key, name in _PICKLED.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """For a pickle, and for the end of torch's ``load_state_dict``."""
        pickled = {name: state[key] for key, name in _PICKLED.items() if key in state}
        history = self._history() if hasattr(self, "_engine") and not pickled else History(**pickled)
        super().__setstate__({key: value for key, value in state.items() if key not in _PICKLED})
        self._is_constructed = True
        self._start_engine(history)

    def _start_engine(self, history: History) -> None:
        name = type(self).__name__
        if hasattr(self, "_engine"):  # a load keeps the weights, flattened or not
            flattening = self._engine.flattening
        else:
            flattening = Flattening(self._algorithm, name, self._has_original)
            for group in getattr(self, "param_groups", ()):
                flattening.add(group)
        self._engine = Engine(self._algorithm, name, history, flattening)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If so, a GradScaler sets ``found_inf`` and calls ``step()``, which can then say what is wrong."""
        return self._backward_hooks is not None

    def _history(self) -> History:
        return self._engine.current_history()

    def _checked(self, settings: Group) -> dict[str, Any]:
        # A group may come from another optimizer, and still carry that one's name.
        ours = dict(algorithm=self._algorithm.name, format_version=FORMAT_VERSION)
        return {**validation.checked(settings, self._algorithm.all_checks), **ours}

    def _respell(self, settings: Group) -> dict[str, Any]:
        """A copy of a group's settings, under the names that this class uses."""
        return dict(settings)

    def _announce_new_modes(self, before: Sequence[Group], after: Sequence[Group]) -> None:
        notices.announce_new_modes(
            self._algorithm, type(self).__name__, self.param_groups, self.state, before, after
        )

    def _after_adding_groups(self) -> None:
        said = self._engine.history.already_said
        elements = sum(param.numel() for group in self.param_groups for param in group["params"])
        if "state size" in said or elements < 1.01 * self._sized_elements:  # groups may come one by one
            return
        self._sized_elements = elements
        if surprise := state_size.surprise(
            self._algorithm, type(self).__name__, self.param_groups, self.state
        ):
            said.add("state size")
            (log.warn if surprise.exceeds_adamw else log.logger.warning)(surprise.message)

    def _after_loading(self) -> None:
        pass


def engine_of(optimizer: Optimizer) -> Engine | None:
    """None for other people's optimizers."""
    return optimizer._engine if isinstance(optimizer, FusedOptimizer) else None


def _plain(value: Any) -> Any:
    """Schedulers may put NumPy scalars in a group, which ``weights_only=True`` would refuse."""
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value
