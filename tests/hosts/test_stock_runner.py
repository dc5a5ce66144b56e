"""``tools/train.py --cfg`` on an ordinary Runner config."""

import json
import shutil

import pytest
import torch
import yaml
from hosts import toy
from mmengine import Config

from mmopt_plugin.mm.config_file import read_config
from mmopt_plugin.mm.safe_load import load_checkpoint
from mmopt_plugin.mm.stock_runner import run_stock_config
from mmopt_plugin.settings import ConfigError
from mmopt_plugin.training.cli import main

AUTO_LR = dict(rule="SQRT", base_batch_size="2")


def run(settings, resume=False, dry_run=False):
    run_stock_config(Config(settings, format_python_code=False), resume=resume, dry_run=dry_run)


def result(work_dir):
    checkpoint = load_checkpoint(work_dir / "epoch_3.pth")
    return checkpoint["state_dict"], checkpoint["optimizer"]["param_groups"][0]["lr"]


def test_three_formats_and_the_saved_config_give_the_same_run(tmp_path):
    def settings(**others):
        schedule = [dict(type="CosineAnnealingLR", eta_min=1e-6, T_max=6)]
        return toy.settings(tmp_path, param_scheduler=schedule, **others)

    toy.train(
        dict(
            settings(optim_wrapper=dict(optimizer=dict(type="AdamW", lr=0.02))),
            work_dir=str(tmp_path / "meant"),
        )
    )
    written = dict(
        auto_lr=AUTO_LR, optim_wrapper=dict(optimizer=dict(type="AdamW", lr="1e-2", betas=[0.9, 0.999]))
    )
    texts = {
        "c.py": "".join(f"{key} = {value!r}\n" for key, value in settings(**written).items()),
        "c.yaml": yaml.safe_dump(settings(**written)).replace("1.0e-06", "1e-6"),
        "c.json": json.dumps(settings(**written)),
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
        first, again = tmp_path / f"{name}.first", tmp_path / f"{name}.again"
        assert main(["--cfg", str(tmp_path / name), "--work-dir", str(first)]) == 0
        assert "auto_lr" not in read_config(first / name)
        assert (
            main(
                [
                    "--cfg",
                    str(first / name),
                    "--work-dir",
                    str(again),
                    "--cfg-options",
                    f"experiment_name={name}",
                ]
            )
            == 0
        )
        for work_dir in (first, again):
            torch.testing.assert_close(result(work_dir), result(tmp_path / "meant"))


def test_resume_also_in_a_moved_folder_and_never_overwrite(tmp_path):
    run(toy.settings(tmp_path / "whole", auto_lr=AUTO_LR), resume=True)
    run(toy.settings(tmp_path / "part", auto_lr=AUTO_LR, epochs=1))
    shutil.move(tmp_path / "part", tmp_path / "moved")
    with pytest.raises(ConfigError, match="another run's checkpoints"):
        run(toy.settings(tmp_path / "moved"))
    run(toy.settings(tmp_path / "moved", auto_lr=AUTO_LR, load_from="pretrained.pth"), resume=True)
    torch.testing.assert_close(result(tmp_path / "moved"), result(tmp_path / "whole"), rtol=0, atol=0)
    assert result(tmp_path / "moved")[1] == 0.02


@pytest.mark.parametrize("constructor", ["ParamwiseConstructor", "DefaultOptimWrapperConstructor"])
@pytest.mark.parametrize(
    "optimizer", [dict(type="Lion"), dict(type="ZeroRedundancyOptimizer", optimizer_type="Lion")]
)
def test_a_dry_run_prints_and_writes_nothing(tmp_path, capsys, constructor, optimizer):
    wrapper = toy.wrapper(
        dict(optimizer, lr="1e-2", weight_decay=0.1), constructor=constructor, accumulative_counts=4
    )
    run(toy.settings(tmp_path / "out", auto_lr=AUTO_LR, optim_wrapper=wrapper), dry_run=True)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["2", "17", "0.08", "0.1"] in [row[:4] for row in rows if "head.bias" in row]
    assert " ".join(rows[-1]).endswith("= 32; lr 0.01 x sqrt(32 / 2) = 0.01 x 4 = 0.04")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (dict(auto_lrr=AUTO_LR), "'auto_lrr'. Did you mean 'auto_lr'"),
        (dict(auto_lr=dict(rule="root")), "auto_lr.rule"),
        (dict(auto_lr=AUTO_LR, hooks=[dict(type="AutoScaleLRHook")]), "one setting"),
        (dict(auto_lr=AUTO_LR, auto_scale_lr=dict(enable=True)), "would both scale"),
        (dict(optim_wrapper=dict(optimizer=dict(type="CAMEWraper"))), "Did you mean 'CAMEWrapper'"),
        (dict(model=dict(type="ToyRegresor")), "Did you mean 'ToyRegressor'"),
        (dict(hooks=[dict(type="AutoScaleLrHook")]), "Did you mean 'AutoScaleLRHook'"),
        (dict(train_cfg=None), "train_cfg is missing"),
        (dict(launcher="pytorch"), "needs torchrun"),
        (dict(param_scheduler=[dict(type="LinearLR", start_factor=0)]), "start_factor"),
    ],
)
def test_mistakes_are_config_errors(tmp_path, mistake, message):
    with pytest.raises(ConfigError, match=message):
        run(toy.settings(tmp_path, **mistake))


def test_variables_of_the_configs_own_are_no_misspellings(tmp_path, capsys):
    own = dict(auto_lr=None, auto_scale_lr=dict(enable=False), param_scheduler_2=[], test_dataloader=None)
    run(toy.settings(tmp_path, **own), dry_run=True)
    assert "not scaled" in capsys.readouterr().out


def test_a_pure_python_config_and_its_saved_copy(tmp_path):
    text = "".join(f"{key} = {value!r}\n" for key, value in toy.settings(tmp_path, auto_lr=AUTO_LR).items())
    for name in ("Lion", "ParamwiseConstructor"):
        text = text.replace(repr(name), name)
    (tmp_path / "pure.py").write_text(f"from mmopt_plugin import Lion, ParamwiseConstructor\n{text}")
    for config, name in (("pure.py", "first"), ("first/pure.py", "again")):
        options = ["--work-dir", str(tmp_path / name), "--cfg-options", f"experiment_name=pure_{name}"]
        assert main(["--cfg", str(tmp_path / config), *options]) == 0
        assert result(tmp_path / name)[1] == 0.02
