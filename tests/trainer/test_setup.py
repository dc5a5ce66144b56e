"""The trainer where two features meet: frozen adapters, other constructors, earlier runs and the log."""

import pytest
import torch
from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS
from support.recipes import LORA_RECIPES, quick
from support.training import arguments, assert_same_run, checkpoint, exported, fork, refusal, train

from mmopt_plugin.trainer.cli import main
from mmopt_plugin.trainer.tasks.digits import Digits

pytestmark = pytest.mark.usefixtures("no_cpu_kernels")

SANA = LORA_RECIPES["sana"]
ADAMW = "digits/sana_adamw.py"


@OPTIM_WRAPPER_CONSTRUCTORS.register_module(force=True)
class OwnOptionsConstructor(DefaultOptimWrapperConstructor):
    def __init__(self, optim_wrapper_cfg, paramwise_cfg):
        optim_wrapper_cfg["optimizer"]["lr"] *= paramwise_cfg.pop("own_option")
        super().__init__(optim_wrapper_cfg, paramwise_cfg)


@pytest.fixture
def no_room_for_samples(monkeypatch):
    def sample(*_):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(Digits, "denoise", sample)


@pytest.mark.slow
def test_frozen_adapters_stay_in_the_result(pipelines, photos, tmp_path, capsys):
    first, second = tmp_path / "first", tmp_path / "second"
    train(first, quick(pipelines["sana"], photos, freeze="lora_A"), cfg=SANA)
    earlier = exported(first)
    assert sum(".lora_A." in name for name in earlier) == sum(".lora_B." in name for name in earlier) == 8

    options = quick(first / "lora", photos, freeze="attn1", ema_rate=0.9, save_model_steps=1)
    train(second, options, cfg=SANA)
    unchanged = {name for name, weight in exported(second).items() if weight.equal(earlier[name])}
    assert unchanged == {name for name in earlier if ".attn1." in name}
    assert not any("attn1" in name for name in checkpoint(second, 2)["optimizer"]["state"])
    train(fork(second, 1, tmp_path / "resumed"), options, "--resume", cfg=SANA)
    assert_same_run(second, tmp_path / "resumed", 2)

    assert "--export" in refusal(capsys, tmp_path / "third", quick(first / "iter_2.pth", photos), cfg=SANA)


@pytest.mark.usefixtures("no_room_for_samples")
def test_another_projects_constructor_keeps_its_options_and_frozen_weights_stay(tmp_path):
    rules = dict(own_option=0.5, custom_keys={"proj_out": dict(requires_grad=False)})
    options = {"max_steps": 3, "save_model_steps": 2, "optimizer.lr": 0.01}
    options |= {"optimizer.constructor": "OwnOptionsConstructor", "optimizer.paramwise_cfg": rules}
    assert train(tmp_path / "whole", options, cfg=ADAMW)["lr"] == 0.005
    train(fork(tmp_path / "whole", 2, tmp_path / "resumed"), options, "--resume", cfg=ADAMW)
    assert_same_run(tmp_path / "whole", tmp_path / "resumed", 3)
    before, after = (checkpoint(tmp_path / "whole", step)["state_dict"] for step in (2, 3))
    assert before["proj_out.weight"].equal(after["proj_out.weight"])


@pytest.mark.usefixtures("no_room_for_samples")
def test_the_log_has_what_was_said_before_it_opened_and_after_the_last_step(tmp_path):
    options = {"max_steps": 1, "optimizer.paramwise_cfg.custom_keys": {"nowhere": dict(lr_mult=2)}}
    assert train(tmp_path, options, cfg=ADAMW)["steps"] == 1
    (log,) = tmp_path.glob("*/*.log")
    for line in ("'nowhere' matches no parameter", "parameter group(s)", "no room on the GPU"):
        assert log.read_text().count(line) == 1, line


def test_mistakes_are_found_before_anything_is_encoded(pipelines, photos, tmp_path, capsys):
    rules = {"optimizer.paramwise_cfg": dict(layer_decay_rate=0.5, layer_blocks="blocks")}
    assert "layer_blocks" in refusal(
        capsys, tmp_path / "run", quick(pipelines["sana"], photos, **rules), cfg=SANA
    )
    assert not (tmp_path / "run").exists()
    assert "multiple of 32" in refusal(capsys, tmp_path, {"image_size": 1000}, "--dry-run", cfg=SANA)


def test_a_dry_run_warns_once(tmp_path, caplog):
    options = {"optimizer.paramwise_cfg.custom_keys": {"nowhere": dict(lr_mult=2)}}
    assert main(arguments(tmp_path, options, "--dry-run")) == 0
    assert caplog.text.count("matches no parameter") == 1


def test_it_says_that_apples_gpu_is_not_used(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    train(tmp_path, {"max_steps": 1}, cfg=ADAMW)
    assert caplog.text.count("does not use Apple's GPU") == 1
