"""Measures a run on a simulated card: the peak and the waits of each step, and the peak of all else."""

import contextlib
import gc
import types

from mmengine.hooks import Hook
from mmengine.registry import HOOKS

METER = dict(type="CardMeter")


@HOOKS.register_module(force=True)
class CardMeter(Hook):
    priority = 52  # after the trainer's average, and before its validation, checkpoint and samples
    card = found = None

    def before_train_iter(self, runner, **_):
        self.found.between = max(self.found.between, self.restart())

    def after_train_iter(self, runner, **_):
        self.found.last_step = self.restart()  # the first also holds the kernels' check, about 17 MB
        self.found.training = max(self.found.training, self.found.last_step)
        self.found.waits.append(self.card.waits.copy())
        self.card.waits.clear()

    @classmethod
    def restart(cls):
        peak, cls.card.peak.value = cls.card.peak.value, cls.card.live.value
        return peak - cls.found.before


@contextlib.contextmanager
def measured(card):
    """Around a run that has ``METER`` among its hooks. A step's waits are all those since the step before."""
    gc.collect()
    card.reset()
    found = types.SimpleNamespace(before=card.live.value, training=0, between=0, waits=[])
    CardMeter.card, CardMeter.found = card, found
    yield found
    found.between = max(found.between, CardMeter.restart())
