"""Gives mmengine's ``EarlyStoppingHook``, which saves nothing, its scores back on a resume."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import EarlyStoppingHook, Hook

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.checkpoints.writing import atomic_write

_FILE = "early_stopping.json"


def replay(runner: Any, history: Sequence[Mapping[str, float]]) -> None:
    """A run that had stopped stays stopped, unless the hook's settings now let it go on."""
    for metrics in history:
        runner.train_loop.stop_training = False
        for hook in _forgetful_hooks(runner):
            hook.after_val_epoch(runner, metrics)


def _forgetful_hooks(runner: Any) -> list[EarlyStoppingHook]:
    hooks = (hook for hook in runner.hooks if isinstance(hook, EarlyStoppingHook))
    return [hook for hook in hooks if type(hook).after_load_checkpoint is Hook.after_load_checkpoint]


class ScoreHistoryHook(Hook):
    """Keeps a Runner's scores in a file of their own, since it validates only after it has saved."""

    def __init__(self) -> None:
        self._history: list[tuple[int, dict[str, float]]] = []  # each with its iteration

    def before_train(self, runner: Any) -> None:
        path = Path(runner.work_dir, _FILE)
        if not (runner.iter and _forgetful_hooks(runner) and path.exists()):
            return
        try:
            history = [(int(at), dict(scores)) for at, scores in json.loads(path.read_bytes())]
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{path} is damaged. Delete it, and EarlyStoppingHook counts anew.") from error
        fresh = {hook: dict(vars(hook)) for hook in _forgetful_hooks(runner)}
        replay(runner, [scores for _, scores in history])
        if runner.train_loop.stop_training:  # the run has ended, if only after its last checkpoint
            return
        for hook, values in fresh.items():
            vars(hook).update(values)
        self._history = [(at, scores) for at, scores in history if at <= runner.iter]
        replay(runner, [scores for _, scores in self._history])

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        monitored = {hook.monitor for hook in _forgetful_hooks(runner)} & set(metrics or ())
        if monitored and is_main_process():
            self._history.append((runner.iter, {name: float(metrics[name]) for name in monitored}))
            with atomic_write(Path(runner.work_dir, _FILE)) as file:
                file.write(json.dumps(self._history).encode())
