"""Chooses the task for a config's ``data``."""

from __future__ import annotations

from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.data.settings import DigitsSettings
from mmopt_plugin.trainer.tasks.digits import Digits
from mmopt_plugin.trainer.tasks.task import Task


def build_task(config: TrainConfig) -> Task:
    if isinstance(config.dataset, DigitsSettings):
        return Digits(config)
    from mmopt_plugin.trainer.tasks.fine_tuning import FineTuning  # slow: it loads transformers and mmcv

    return FineTuning(config)
