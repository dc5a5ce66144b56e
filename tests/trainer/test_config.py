"""Configs and command lines as people write them."""

import dataclasses
import json
import runpy

import pytest
import torch
from support.manual import example
from support.training import (
    DIGITS,
    ROOT,
    arguments,
    assert_same_run,
    few_samples,
    logged,
    refusal,
    summary,
    train,
)

import mmopt_plugin
from mmopt_plugin.trainer.cli import main
from mmopt_plugin.trainer.config.config_file import read_config
from mmopt_plugin.trainer.config.settings import TrainConfig, parse_config
from mmopt_plugin.trainer.config.shipped import find_config

pytestmark = pytest.mark.usefixtures("no_cpu_kernels")

YAML = """\
# Größe: klein
custom_imports: {imports: [mmopt_plugin]}
data: {type: digits}
model:
  type: SanaTransformer2DModel
  num_layers: "2"
  num_attention_heads: 4
  attention_head_dim: 16
  num_cross_attention_heads: 4
  cross_attention_head_dim: 16
  cross_attention_dim: 64
  caption_channels: 16
  in_channels: 1
  out_channels: 1
  sample_size: 8
  patch_size: 2.0
  interpolation_scale: 1
  norm_eps: 1e-6
  attention_bias: "False"
  qk_norm: null
train:
  optimizer:
    type: CAME8BitWrapper
    lr: 1e-3
    betas: [0.9, 0.999, 0.9999]
    eps: [1e-30, 1e-16]
    min_8bit_size: "1024"
  auto_lr: {rule: SQRT, base_batch_size: "256"}
  train_batch_size: "32"
  max_steps: 3
  num_epochs:
  gradient_clip: 1e0
  lr_schedule: Constant
  lr_schedule_args: {num_warmup_steps: "50"}
  ema_rate: 99e-2
  mixed_precision: no
  weight_dtype: Float32
  use_fsdp: "false"
"""


def python_config(tmp_path, text):
    path = tmp_path / "mine.py"
    path.write_text(f"_base_ = [{str(find_config(DIGITS))!r}]\nwork_dir = 'unused'\n{text}\n")
    return path


def test_python_yaml_and_json_give_the_same_run(tmp_path):
    (tmp_path / "größe.yaml").write_text(YAML.replace("\n", "\r\n"), encoding="utf-8-sig")
    (tmp_path / "a.json").write_text(
        json.dumps({**read_config(find_config(DIGITS)).to_dict(), "max_steps": "3"})
    )
    expected = train(tmp_path / "python", {"max_steps": 3})
    for name in ("größe.yaml", "a.json"):
        assert train(tmp_path / f"{name} run", cfg=tmp_path / name) == expected
        assert_same_run(tmp_path / "python", tmp_path / f"{name} run", 3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"auto_lrr.rule": "sqrt"}, ["auto_lrr", "'auto_lr'"]),
        ({"lr": 1e-3}, ["--cfg-options", "'lr'"]),
        ({"auto_lr.rul": "sqrt"}, ["auto_lr", "'rule'"]),
        ({"auto_lr.rule": "sqr"}, ["auto_lr.rule", "'sqrt'"]),
        ({"optimizer.type": "CAMEWraper"}, ["optimizer.type", "'CAMEWrapper'"]),
        ({"optimizer.lr": "'1,0e-4'"}, ["optimizer.lr", "1.0e-4"]),
        ({"optimizer.lr": "1,0e-4"}, ["optimizer.lr", "1.0e-4"]),
        ({"optimizer.lr": -1}, ["lr", "-"]),
        ({"optimizer.type": "ZeroRedundancyOptimizer"}, ["optimizer.type", "use_fsdp"]),
        ({"optimizer": None}, ["no optimizer"]),
        ({"train_batch_size": 0}, ["train_batch_size", "at least 1"]),
        ({"train_batch_size": 2.5}, ["train_batch_size", "whole"]),
        ({"gradient_clip": -1}, ["gradient_clip", "None to turn it off"]),
        ({"gradient_clip": True}, ["gradient_clip", "number"]),
        ({"gradient_clip": "1e999"}, ["gradient_clip", "finite"]),
        ({"max_steps": "1,000"}, ["max_steps", "1.000 or 1000"]),
        ({"validation_prompts": {"a", "b"}}, ["validation_prompts", "a list"]),
        ({"validation_prompts": ["a", {}]}, ["validation_prompts.1", "text"]),
        ({"lr_schedule_args.warmup_ratio": 0.1}, ["num_warmup_steps=50", "None"]),
        ({"lr_schedule_args.min_lr_ratio": 0.1}, ["'constant'", "min_lr_ratio"]),
        ({"visualizer.vis_backends": [dict(type="WandBVisBackend")]}, ["'WandbVisBackend'"]),
        ({"visualizer.vis_backends": [dict(type="WandbVisBackend", project="a")]}, ["visualizer", "project"]),
        ({"visualizer.type": "WandbVisBackend"}, ["vis_backends=[dict("]),
        ({"custom_hooks": [dict(type="HealthHook")]}, ["leave out HealthHook"]),
        ({"ema_rate": 1}, ["ema_rate"]),
        ({"seed": 2**32}, ["seed"]),
        ({"class_dropout_prob": 10}, ["class_dropout_prob"]),
        ({"max_steps": None}, ["max_steps", "num_epochs"]),
        ({"mixed_precision": "fp61"}, ["mixed_precision", "fp16"]),
        ({"mixed_precision": "fp16", "weight_dtype": "bf16"}, ["weight_dtype", "mixed_precision"]),
        ({"lr_schedule": "cosin"}, ["lr_schedule", "'cosine'"]),
        ({"lr_schedule": "cosine_decay_to_constant"}, ["lr_schedule", "at least 1"]),
        ({"lr_schedule_args.warmup_steps": 5}, ["lr_schedule_args", "'num_warmup_steps'"]),
        ({"model": "PixArt_XL_2"}, ["model must be a dict"]),
        ({"model.type": "SanaTransformer"}, ["model.type", "'SanaTransformer2DModel'"]),
        ({"model.num_layer": 1}, ["model", "'num_layers'"]),
        ({"model.num_layers": "two"}, ["model.num_layers"]),
        ({"model.cross_attention_dim": 8}, ["model: its sizes"]),
        ({"model.in_channels": 4}, ["model: its sizes"]),
        ({"model.caption_channels": 4}, ["model.caption_channels"]),
        ({"data.type": "ImageFolders"}, ["data.type", "'ImageFolder'"]),
        ({"data.type": "ImageFolder"}, ["load_from"]),
        ({"load_from": "somewhere"}, ["load_from", "ImageFolder"]),
        ({"use_fsdp": True}, ["use_fsdp", "torchrun"]),
        ({"model.guidance_embeds": True}, ["model: its sizes"]),
        ({"optimizer": dict(_delete_=True, type="LBFGS", lr=1)}, ["optimizer.type", "closure"]),
        ({"optimizer": dict(_delete_=True, type="Adafactor"), "auto_lr": None}, ["optimizer.lr"]),
    ],
)
def test_a_bad_value_gets_one_message_that_names_the_key(options, words, tmp_path, capsys):
    message = refusal(capsys, tmp_path / "run", options)
    assert all(word in message for word in words), message
    assert not (tmp_path / "run").exists()


def test_a_misspelt_config_is_named(tmp_path, capsys):
    assert "'digits/sana_came8bit.py'" in refusal(capsys, tmp_path, cfg="digits/sana_came8bt.py")


def test_a_file_in_the_work_dirs_way_is_named(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert "work_dir" in refusal(capsys, tmp_path / "file")
    assert str(tmp_path / "file") in refusal(capsys, tmp_path / "file/run")


@pytest.mark.parametrize(
    ("text", "nearest"),
    [
        ("auto_lrr = dict(rule='sqrt')  # not auto_lrr + 1", "auto_lr"),
        ("Max_Steps = 3", "max_steps"),
        ("batch_size = 3", "train_batch_size"),
        ("epochs = 3\nwork_dir = 'run of 3 epochs'", "num_epochs"),
    ],
)
def test_a_misspelt_key_is_refused(text, nearest, tmp_path, capsys):
    message = refusal(capsys, tmp_path / "run", cfg=python_config(tmp_path, text))
    assert text.split()[0] in message and f"Did you mean '{nearest}'" in message


def test_helper_variables_pass_and_other_trainers_keys_are_named(tmp_path, caplog):
    text = """
import pathlib
batch_size = 4
train_batch_size = 2 * batch_size
epochs = 3
work_dir = pathlib.Path(f"run_{epochs}")
_max_step = 1
save_model_epochs = 1
eval_batch_size = 16
fp32_attention = True
"""
    config = parse_config(read_config(python_config(tmp_path, text)))
    assert (config.train_batch_size, config.work_dir, config.max_steps) == (8, "run_3", 600)
    assert "ignores these keys: save_model_epochs, eval_batch_size, fp32_attention." in caplog.text


def test_values_take_their_keys_types_and_prompts_stay_text():
    given = dict(max_steps="1e3", gradient_clip=1, ema_rate="0", use_fsdp="Off", work_dir=7)
    for prompts, expected in [("[a], b", ["[a], b"]), (("1", "none"), ["1", "none"])]:
        config = parse_config(read_config(find_config(DIGITS), dict(given, validation_prompts=prompts)))
        assert repr([getattr(config, key) for key in given]) == "[1000, 1.0, None, False, '7']"
        assert config.validation_prompts == expected


@pytest.mark.parametrize("off", ["None", "null", "False", "{}"])
def test_auto_lr_turns_off(off, tmp_path, capsys):
    path = python_config(tmp_path, "auto_lr = None") if off == "{}" else DIGITS
    assert main(arguments(tmp_path, {"auto_lr": off}, "--dry-run", cfg=path)) == 0
    assert "Learning rate: 0.001 (no auto_lr)" in capsys.readouterr().out


@pytest.mark.slow
def test_a_pure_python_config_names_classes(tmp_path):
    text = "\n".join(
        f"{key} = {value!r}" for key, value in read_config(find_config(DIGITS)).to_dict().items()
    )
    (tmp_path / "pure.py").write_text(
        "from diffusers import SanaTransformer2DModel\nfrom mmopt_plugin import Lion\n"
        f"{text}\nmodel['type'] = SanaTransformer2DModel\n"
        "optimizer = dict(type=Lion, lr=1e-4)\nmax_steps = 2\n"
    )
    summary = train(tmp_path / "run", cfg=tmp_path / "pure.py")
    assert summary["optimizer"] == "Lion"
    assert train(tmp_path / "again", cfg=tmp_path / "run/pure.py") == summary


def test_an_ordinary_runner_config_runs_as_it_is(tmp_path, capsys):
    (tmp_path / "stock.py").write_text(
        """
model = dict(type="support.line_fit.LineFit")
train_dataloader = dict(
    dataset=dict(type="support.line_fit.Points"),
    sampler=dict(type="DefaultSampler"),
    collate_fn=dict(type="default_collate"),
    batch_size=4,
)
train_cfg = dict(by_epoch=True, max_epochs=1)
optim_wrapper = dict(optimizer=dict(type="mmopt_plugin.Lion", lr=1e-2))
auto_lr = dict(rule="sqrt", base_batch_size=16)
"""
    )
    cfg, work_dir = tmp_path / "stock.py", tmp_path / "run"
    assert main(arguments(work_dir, None, "--dry-run", cfg=cfg)) == 0
    assert not work_dir.exists()
    assert main(arguments(work_dir, cfg=cfg)) == 0
    assert main(arguments(work_dir, {"train_cfg.max_epochs": 2}, "--resume", cfg=cfg)) == 0
    assert "resumed epoch: 1" in capsys.readouterr().out
    assert logged(work_dir, "lr") == [0.005, 0.005]


def test_the_manual_lists_every_key():
    manual = (ROOT / "docs/training.md").read_text(encoding="utf-8")
    assert [field.name for field in dataclasses.fields(TrainConfig) if f"`{field.name}`" not in manual] == []


def test_the_readmes_config_runs_by_its_command(tmp_path, monkeypatch):
    script, (_, *flags) = "tools/train.py", example("readme-command").split()
    (tmp_path / flags[-1]).write_text(example("readme-config"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [script, *flags, "--cfg-options", "max_steps=1", "lr_schedule_args=None"])
    with few_samples(), pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / script), run_name="__main__")

    result = summary(tmp_path / "work_dirs/my_config")
    assert (result["optimizer"], result["lr"]) == ("CautiousCAME", pytest.approx(3e-3 * (32 / 64) ** 0.5))
    saved = torch.load(tmp_path / "work_dirs/my_config/iter_1.pth", weights_only=True)
    assert result["mmopt_plugin_version"] == saved["mmopt_plugin_version"] == mmopt_plugin.__version__
    groups = saved["optimizer"]["param_groups"]
    settings = {(group["lr"] / result["lr"], group["weight_decay"]) for group in groups}
    assert settings == {(1, 0.01), (1, 0), (0.5, 0.01)}
