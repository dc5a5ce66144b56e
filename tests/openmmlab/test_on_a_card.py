"""A Runner's resume on a simulated card."""

import shutil

import pytest
import torch
from mmengine import Config
from mmengine.registry import MODELS
from support import toy
from support.card_meter import METER, measured

from mmopt_plugin.trainer.runner.stock_runner import run_stock_config

pytestmark = pytest.mark.gpu


@MODELS.register_module(force=True)
class WideRegressor(toy.ToyRegressor):
    def __init__(self):
        super().__init__()
        layers = [torch.nn.Linear(256, 256) for _ in range(16)]
        self.backbone = torch.nn.Sequential(torch.nn.Linear(4, 256), *layers, torch.nn.Linear(256, 16))


def run(work_dir, epochs, wrapper, *hooks):
    config = toy.settings(work_dir, size=16, epochs=epochs, hooks=hooks, optim_wrapper=wrapper)
    config["model"] = dict(type="WideRegressor")
    run_stock_config(Config(config, format_python_code=False), resume=True, dry_run=False)


@pytest.mark.parametrize(
    ("wrapper", "hooks"),
    [
        (dict(optimizer=dict(type="AdamW", foreach=False)), [dict(type="EMAHook")]),
        (toy.wrapper(dict(type="mmopt_plugin.AdamW", backend="reference")), []),
    ],
)
def test_a_resume_peaks_no_higher_than_training(wrapper, hooks, card, tmp_path):
    with measured(card) as whole:
        run(tmp_path / "whole", 2, wrapper, METER, *hooks)
    (tmp_path / "resumed").mkdir()
    shutil.copy(tmp_path / "whole/epoch_1.pth", tmp_path / "resumed")
    with measured(card) as resumed:
        run(tmp_path / "resumed", 2, wrapper, METER, *hooks)
    assert len(resumed.waits) == 2 and max(resumed.between, resumed.training) <= 1.05 * whole.training


def test_a_full_card_is_no_damage(card, tmp_path):
    run(tmp_path, 1, toy.wrapper())
    with measured(card), pytest.raises(torch.cuda.OutOfMemoryError):
        card.capacity.value = card.live.value + 6_000_000  # the weights and half of their state
        run(tmp_path, 2, toy.wrapper())
