"""Gives mmengine's ``EarlyStoppingHook``, which saves nothing, its scores back on a resume."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import EarlyStoppingHook, Hook

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.checkpoints.writing import atomic_write

_FILE = "early_stopping.json"


def replay(runner: Any, history: Sequence[Mapping[str, float]], *, on_copies: bool = False) -> None:
    """Show past scores to the early-stopping hooks, or only to copies of them.

    A run that had stopped stays stopped, unless the hook's settings now let it go on.
    """
    hooks = [copy.copy(hook) if on_copies else hook for hook in _stateless_hooks(runner)]
    for metrics in history:
        runner.train_loop.stop_training = False
        for hook in hooks:
            hook.after_val_epoch(runner, metrics)


def _stateless_hooks(runner: Any) -> list[EarlyStoppingHook]:
    """Return the early-stopping hooks that load no state from a checkpoint."""
    hooks = (hook for hook in runner.hooks if isinstance(hook, EarlyStoppingHook))
    return [hook for hook in hooks if type(hook).after_load_checkpoint is Hook.after_load_checkpoint]


class ScoreHistoryHook(Hook):
    """Keeps a Runner's scores in a file of their own, since it validates only after it has saved."""

    def __init__(self) -> None:
        self._history: list[tuple[int, dict[str, float]]] = []  # each with its iteration

    def before_train(self, runner: Any) -> None:
        path = Path(runner.work_dir, _FILE)
        if not (runner.iter and _stateless_hooks(runner) and path.exists()):
            return
        try:
            history = [(int(at), dict(scores)) for at, scores in json.loads(path.read_bytes())]
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{path} is damaged. Delete it, and EarlyStoppingHook counts anew.") from error
        # The run may have ended after its last checkpoint. If it has not, the later scores will come again.
        replay(runner, [scores for _, scores in history], on_copies=True)
        if not runner.train_loop.stop_training:
            self._history = [(at, scores) for at, scores in history if at <= runner.iter]
            replay(runner, [scores for _, scores in self._history])

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        monitored = {hook.monitor for hook in _stateless_hooks(runner)} & set(metrics or ())
        if monitored and is_main_process():
            self._history.append((runner.iter, {name: float(metrics[name]) for name in monitored}))
            with atomic_write(Path(runner.work_dir, _FILE)) as file:
                file.write(json.dumps(self._history).encode())
