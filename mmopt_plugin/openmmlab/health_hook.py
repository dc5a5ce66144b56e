"""Shows whether a stock mmengine ``Runner``'s optimizer is well, and stops a run that learns nothing."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from mmopt_plugin.errors import ConfigError, first_few
from mmopt_plugin.openmmlab.health_monitor import Diverged, HealthMonitor, Skip, samples_of
from mmopt_plugin.openmmlab.optim_wrapper import skipped_in_a_row, weights_of, wrappers_of
from mmopt_plugin.openmmlab.runner_auto_lr import follow_auto_lr
from mmopt_plugin.state.sharding import local
from mmopt_plugin.values.readers import as_float

# The keys by which OpenMMLab's models, and mmagic's wrappers of diffusers, name the weights to start from.
_PRETRAINED_KEYS = ("pretrained", "from_pretrained", "pretrained_model_name_or_path", "pretrained_model_path")


class HealthHook(HealthMonitor):
    """Log the size of the updates, and name the weights whose gradient is not finite.

    Each log line gets ``update_ratio``, ``max_update_ratio``, ``clipped`` and ``skipped_steps``. The run
    stops once any weight has become NaN, or has been skipped 25 times with no good gradient between.

    Args:
        healthy_range: the lowest and the highest ``update_ratio`` that pass without a warning. The default
            depends on the run's length, and on whether it starts from pretrained weights.

    Example:
        >>> from mmengine.registry import HOOKS
        >>> custom_hooks = [dict(type="HealthHook", healthy_range=(1e-5, 0.1))]  # in the Runner's config
        >>> HOOKS.build(custom_hooks[0]).healthy_range
        (1e-05, 0.1)
    """

    def __init__(self, healthy_range: Sequence[float] | None = None) -> None:
        super().__init__()
        self.healthy_range = None if healthy_range is None else _as_range(healthy_range)

    def before_run(self, runner: Any) -> None:
        follow_auto_lr(runner)

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        follow_auto_lr(runner)  # a FlexibleRunner resumes ahead of before_run

    def before_train(self, runner: Any) -> None:
        for name in wrappers_of(runner):  # the message hub carries the count through a resume
            if so_far := runner.message_hub.log_scalars.get(f"train/{name and name + '.'}skipped_steps"):
                self.skipped_steps[name] = int(so_far.current())
        super().before_train(runner)
        cfg = runner.cfg
        self._is_pretrained = bool(cfg.get("load_from")) or _has_pretrained_part(cfg.get("model"))
        if not self._wrappers:
            runner.logger.warning(f"HealthHook cannot watch a {type(runner.optim_wrapper).__name__}.")
        self._watches = {name: _SkipWatch(wrapper) for name, wrapper in self._wrappers.items()}
        self._unused = set(self._nan_weights())  # some models hold a weight that they never initialise or use

    def after_train(self, runner: Any) -> None:
        for watch in self._watches.values():
            watch.close()
        self._refuse_nan_weights(runner)

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        """Refuse to save NaN weights, whose checkpoints would take the place of the good ones."""
        self._refuse_nan_weights(runner)

    def _refuse_nan_weights(self, runner: Any) -> None:
        if lost := [self._name_of(weight) for weight in self._nan_weights() if weight not in self._unused]:
            raise Diverged(
                f"Stopped at iteration {min(runner.iter + 1, runner.max_iters)}: {first_few(lost)} became "
                "NaN. Lower the lr, or take one of mmopt_plugin's optimizers, which skip a bad gradient."
            )

    def _nan_weights(self) -> Iterator[Tensor]:
        for wrapper in self._wrappers.values():
            if samples := samples_of(wrapper.optimizer):
                device = next(iter(samples.values())).device
                is_nan = torch.stack([sample.isnan().any().to(device) for sample in samples.values()])
                yield from itertools.compress(samples, is_nan.tolist())

    def _log_update_ratio(self, runner: Any, name: str, before: Mapping[Tensor, Tensor]) -> None:
        self._refuse_nan_weights(runner)
        super()._log_update_ratio(runner, name, before)

    def _last_skip(self, runner: Any, name: str) -> Skip | None:
        watch = self._watches[name]
        known = set(watch.culprits)
        if not (in_a_row := watch.after_update()):
            return None
        names = first_few(list(map(self._name_of, watch.culprits)))
        cause = f"{runner.iter + 1}: the gradient{names and f' of {names}'} is not finite"
        # A loss scaler finds its scale by skipping.
        is_worth_a_warning = (in_a_row == 1 or known != set(watch.culprits)) and not watch.is_by_scaler
        return Skip(
            in_a_row,
            warning=f"Iteration {cause}, so {watch.extent} skipped." if is_worth_a_warning else None,
            error=f"Stopped at iteration {cause}, and {watch.extent} skipped {in_a_row} times in a row. "
            "Lower the lr, or look for a NaN in the data or in that layer.",
        )


class _SkipWatch:
    """Finds what one wrapper's updates leave out, whether our optimizer decides that or a loss scaler."""

    def __init__(self, wrapper: Any) -> None:
        self.culprits: list[Tensor] = []
        self.extent = ""
        self.is_by_scaler = False
        self._optimizer = wrapper.optimizer
        self._by_scaler = 0  # updates in a row
        self._has_stepped = False
        has_scaler = hasattr(wrapper, "loss_scaler")
        self._step_hook = self._optimizer.register_step_pre_hook(self._note_step) if has_scaler else None
        self._gradient_hooks: dict[Tensor, RemovableHandle] = {}
        self._bad_in_a_row = Counter[Tensor]()  # of the gradients that were looked at
        self._is_finite: dict[Tensor, Tensor] = {}

    def after_update(self) -> int:
        """Return the most updates in a row that any weight has missed, or 0 if none missed this one."""
        self.is_by_scaler = bool(self._step_hook) and not self._has_stepped
        self._by_scaler, self._has_stepped = self._by_scaler + 1 if self.is_by_scaler else 0, False
        skipped = {} if self.is_by_scaler else skipped_in_a_row(self._optimizer)
        # Clipping spreads one weight's NaN over all, so the next gradients are looked at as they arrive.
        seen, self._is_finite = {weight: bool(each) for weight, each in self._is_finite.items()}, {}
        found = [weight for weight, is_finite in seen.items() if not is_finite]
        for weight in seen:
            self._bad_in_a_row[weight] = 0 if seen[weight] else self._bad_in_a_row[weight] + 1
        if self.is_by_scaler or len(skipped) > 1:
            self._watch_gradients(weights_of(self._optimizer))
        else:  # a weight that had no gradient, such as an unused expert, is not yet cleared
            self._watch_gradients([*found, *(self._gradient_hooks.keys() - seen.keys())])
        self.culprits = found if found and (skipped or self.is_by_scaler) else list(skipped)
        self.extent = f"{len(skipped):,} weights were" if len(skipped) > 1 else "that weight was"
        if self.is_by_scaler:
            self.extent = "all weights were"
        elif len(skipped) > 1 and not found and self._skips_all(skipped):
            self.culprits, self.extent = [], "all weights were"
        by_scaler = [self._bad_in_a_row[weight] for weight in found] if self.is_by_scaler else []
        return max([self._by_scaler, *by_scaler, *skipped.values()])

    def close(self) -> None:
        self._watch_gradients([])
        if self._step_hook:
            self._step_hook.remove()

    def _skips_all(self, skipped: Mapping[Tensor, int]) -> bool:
        return all(weight in skipped for weight in weights_of(self._optimizer) if weight.requires_grad)

    def _note_step(self, optimizer: Any, *_: Any) -> None:
        # torch's fused optimizers are called all the same, and skip by themselves.
        self._has_stepped = not getattr(optimizer, "found_inf", False)

    def _watch_gradients(self, weights: Iterable[Tensor]) -> None:
        wanted, hooks = {weight for weight in weights if weight.requires_grad}, self._gradient_hooks
        for weight in hooks.keys() - wanted:
            hooks.pop(weight).remove()
        for weight in wanted - hooks.keys():
            hooks[weight] = weight.register_post_accumulate_grad_hook(self._note_gradient)

    @torch.no_grad()
    def _note_gradient(self, weight: Tensor) -> None:
        if weight.grad is not None and not weight.grad.is_sparse:
            self._is_finite[weight] = local(weight.grad).isfinite().all()


def _has_pretrained_part(settings: Any) -> bool:
    if isinstance(settings, (list, tuple)):
        return any(map(_has_pretrained_part, settings))
    if not isinstance(settings, Mapping):
        return False
    kind = settings.get("type")
    if getattr(kind, "__name__", str(kind)).rpartition(".")[2] in ("Pretrained", "PretrainedInit"):
        return bool(settings.get("checkpoint"))
    return any(map(settings.get, _PRETRAINED_KEYS)) or _has_pretrained_part(list(settings.values()))


def _as_range(given: Any) -> tuple[float, float]:
    if not isinstance(given, (list, tuple)) or len(given) != 2:
        raise ConfigError(f"HealthHook.healthy_range must be two numbers, got {given!r}.")
    low = as_float("HealthHook.healthy_range.0", given[0], minimum=0)
    return low, as_float("HealthHook.healthy_range.1", given[1], above=low)
