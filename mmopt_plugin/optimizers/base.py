"""The base class: torch's ``Optimizer`` interface, over an engine that runs the class's algorithm."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from mmopt_plugin import log
from mmopt_plugin.engine import loading
from mmopt_plugin.engine.algorithm import STEP_SCALE, Algorithm, Group, has_mode, nbytes, trained_rules
from mmopt_plugin.engine.conversion import Conversion, exported, guard
from mmopt_plugin.engine.engine import Engine
from mmopt_plugin.engine.flattening import Flattening, OnFlatWeights
from mmopt_plugin.engine.history import History, outside_inference_mode
from mmopt_plugin.engine.in_backward import BackwardHooks, loss_scaler_refusal
from mmopt_plugin.engine.replicas import Replicas
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.state.spec import FORMAT_VERSION
from mmopt_plugin.values import validation

# History's fields, by the names that they have in a pickle.
_PICKLED = {
    "_nonfinite": "nonfinite",
    "_already_said": "already_said",
    "_step_sizes": "step_sizes",
}


def arguments(scope: Mapping[str, Any], *but: str) -> dict[str, Any]:
    """Turn a constructor's ``locals()`` into group defaults, so that no class lists its arguments twice."""
    return {name: value for name, value in scope.items() if name not in ("self", "params", "__class__", *but)}


class FusedOptimizer(Optimizer):
    """The base of all our optimizers, which hands their steps and checkpoints to an engine.

    A subclass names its ``_algorithm``, and passes its arguments on as the groups' defaults.
    """

    _algorithm: ClassVar[Algorithm]
    _engine: Engine
    _backward_hooks: BackwardHooks | None = None
    _replicas: Replicas | None = None
    _conversion: ClassVar[Conversion] = Conversion()
    _on_flat_weights: ClassVar[OnFlatWeights] = "like the original"
    _size_advice: ClassVar[str] = ""  # which of its own settings make the state large
    _sized_elements = 0  # of all weights, when the state's size was last looked at
    _state_owners: Sequence[Tensor | None] = ()  # by place, from a load until the next step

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

    @classmethod
    def _see_model(
        cls,
        model: torch.nn.Module,
        settings: Mapping[Tensor, dict[str, Any]],
        form_groups: Callable[[], list[list[Tensor]]],
        arguments: Mapping[str, Any],
    ) -> str:
        """Add to each weight's settings what only the model can tell, and return a text for the log.

        Our constructors call this, with the class's ``arguments``. ``form_groups`` fixes their groups by the
        settings so far.
        """
        return ""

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
            if isinstance(param_group, dict) and self.param_groups and STEP_SCALE in self.param_groups[0]:
                param_group.setdefault(STEP_SCALE, self.param_groups[0][STEP_SCALE])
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
        self._follow_sharding()
        self._state_owners = ()
        self._engine.step(self.param_groups, self.state, self._replicas)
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
            if param not in self.state:
                self._follow_sharding()
            self._engine.step_some([param], self.param_groups, self.state)
        self._opt_called = True  # or torch's schedulers would warn that no step was taken
        if (
            group is not None
            and group is not current
            and self._engine.history.is_first_mention("another group")
        ):
            log.logger.warning(
                f"{type(self).__name__}.step_parameter was given a group other than the parameter's own in "
                "param_groups, as happens after load_state_dict and in OneTrainer. "
                "It uses the parameter's own."
            )

    def step_param(self, param: Tensor, group: Group | None = None) -> None:
        """Do what ``step_parameter`` does, under kohya's name for it."""
        self.step_parameter(param, group)

    def state_dict(self) -> dict[str, Any]:
        """Return the state as tensors and plain values, which load under ``weights_only=True``.

        An original optimizer that would misread it raises at its first step. See ``export_state_dict``.
        """
        self._follow_sharding()
        saved = super().state_dict()
        for group in saved.get("param_groups", ()):
            group.update({key: _plain(value) for key, value in group.items()})
            group["algorithm"] = self._algorithm.label(group)
            # A distributed checkpoint must have every entry that this has, and in its flattened form this
            # must have every key of the live group. An empty dict is a key that makes no entry.
            group.update({key: {} for key in self._algorithm.unsaved_keys if key in group})
        self._guard(self.param_groups, saved)
        return saved

    def export_state_dict(self) -> dict[str, Any]:
        """Return a state dict that the original optimizer continues from: unquantised, and on the CPU.

        Under FSDP2, call this on every rank; the tensors then stay sharded on their devices.
        """
        try:
            with outside_inference_mode():
                result = exported(self._algorithm, self._conversion, self.param_groups, self.state_dict())
        except ValueError as error:
            raise ValueError(f"{type(self).__name__} cannot export its state: {error}.") from error
        self._announce_new_modes(self.param_groups, [{}] * len(self.param_groups))
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this algorithm, ours or an original's. On an error, nothing has changed."""
        states: dict[Any, Any] = {}
        saved_groups: list[Group] = []

        def withhold_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            try:
                with outside_inference_mode():
                    saved = self._converted(self.param_groups, saved)
                    groups, converted = loading.read(
                        self._algorithm, self._conversion, self.param_groups, saved, self._respell
                    )
            except ValueError as error:
                message = f"{type(self).__name__} cannot load this checkpoint: {error}."
                raise ConfigError(message + self._advice_on(error, saved)) from error
            states.update(converted)
            saved_groups.extend(saved["param_groups"])
            return {"state": {}, "param_groups": groups}

        # torch would cast state to the weights' dtype. As hooks, these two leave users' hooks their turn.
        with (
            self.register_load_state_dict_pre_hook(withhold_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(dict(state_dict))
        self._announce_new_modes(saved_groups, self.param_groups)
        self._note_places()
        self._after_loading()

    def __getstate__(self) -> dict[str, Any]:
        history = self._history()
        return {**super().__getstate__(), **{key: getattr(history, name) for key, name in _PICKLED.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the optimizer and start a new engine, after unpickling and after torch's load."""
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
            flattening = Flattening(self._algorithm, name, self._on_flat_weights)
            for group in getattr(self, "param_groups", ()):
                flattening.add(group)
        self._engine = Engine(self._algorithm, name, history, flattening)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Have a GradScaler call ``step()`` while we step in backward, so that it can be refused there."""
        return self._backward_hooks is not None

    def _guard(self, groups: Sequence[Group], saved: dict[str, Any]) -> None:
        guard(self._algorithm, self._conversion, groups, saved.get("param_groups", ()))

    def _history(self) -> History:
        return self._engine.current_history()

    def _checked(self, settings: Group) -> dict[str, Any]:
        # A group may come from another optimizer, and still carry that one's name.
        ours = dict(algorithm=self._algorithm.name, format_version=FORMAT_VERSION)
        return {**validation.checked(settings, self._algorithm.all_checks), **ours}

    def _respell(self, settings: Group) -> dict[str, Any]:
        """Return a copy of a group's settings, under the names that this class uses."""
        return dict(settings)

    def _announce_new_modes(self, before: Sequence[Group], after: Sequence[Group]) -> None:
        """Warn if a run that has stepped is loaded or exported into an optimizer with other modes."""
        changes = {}
        for group, old, new in zip(self.param_groups, before, after, strict=True):
            step = max((self.state.get(param, {}).get("step", 0) for param in group["params"]), default=0)
            for mode in self._algorithm.modes:
                if step and has_mode(old, mode) != has_mode(new, mode):
                    changes[mode] = self._describe_new_mode(mode, new, step)
        if changes:
            log.warn(f"{type(self).__name__}: {'. '.join(changes.values())}.")

    def _describe_new_mode(self, mode: str, group: Group, step: int) -> str:
        value = group.get(mode, False if self._algorithm.checks[mode] is validation.flag else None)
        return f"The run had {mode} {'off' if value else 'on'}, and continues with {mode}={value}"

    def _after_adding_groups(self) -> None:
        """Warn once if the state is larger than AdamW's, or than half of that where it is quantised."""
        said, groups = self._engine.history.already_said, self.param_groups
        elements = sum(param.numel() for group in groups for param in group["params"])
        if "state size" in said or elements < 1.01 * self._sized_elements:  # groups may come one by one
            return
        self._sized_elements = elements
        share = 0.5 if all(map(self._algorithm.is_quantised, groups)) else 1.0
        total, adamw, excess = 0, 0, Counter[Any]()
        for param, _, rule in trained_rules(self._algorithm, groups, self.state):
            ours, theirs = nbytes(rule, param), 2 * max(param.element_size(), 4) * param.numel()
            total, adamw = total + ours, adamw + theirs
            excess[tuple(param.shape)] += ours - int(share * theirs)
        if total > share * adamw:
            said.add("state size")
            small = f", or below min_8bit_size={groups[0].get('min_8bit_size')}"
            (log.warn if total > adamw else log.logger.warning)(
                f"{type(self).__name__} needs {total:,} bytes of state for these weights, more than "
                f"{'half of ' * (total <= adamw)}AdamW's {adamw:,}. The main cause is tensors such as "
                f"{excess.most_common(1)[0][0]}. {self._size_advice}Little is saved on vectors and thin "
                f"matrices{small * (share < 1)}. Lion keeps 4 bytes per parameter on any shape."
            )

    def _after_loading(self) -> None:
        pass

    def _converted(self, groups: Sequence[Group], saved: Any) -> Any:
        """Return the state dict to load into ``groups`` in place of ``saved``."""
        return saved

    def _advice_on(self, error: ValueError, saved: Any) -> str:
        """Return what to add to the message of a load that has failed."""
        return ""

    def _note_places(self) -> None:
        """Remember where the weights with state stand, in case shards replace them."""
        weights = (param for group in self.param_groups for param in group["params"])
        self._state_owners = (
            [param if param in self.state else None for param in weights] if self.state else ()
        )

    def _follow_sharding(self) -> None:
        """Hand loaded state on to the shards that have replaced its weights, as under accelerate's FSDP2."""
        if self._state_owners:
            with outside_inference_mode():
                loading.hand_to_shards(self._algorithm, self._state_owners, self.param_groups, self.state)
            self._note_places()


def engine_of(optimizer: Optimizer) -> Engine | None:
    """Return the engine of one of our optimizers, and None for other people's."""
    return optimizer._engine if isinstance(optimizer, FusedOptimizer) else None


def _plain(value: Any) -> Any:
    """Return a group's value with NumPy's numbers as Python's.

    Schedulers may put NumPy scalars in a group, which ``weights_only=True`` would refuse.
    """
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value
