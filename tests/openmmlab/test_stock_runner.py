"""``tools/train.py --cfg`` on an ordinary Runner config."""

import json
import shutil

import pytest
import torch
import yaml
from mmengine import Config
from support import toy

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.checkpoints.safe_load import load_checkpoint
from mmopt_plugin.optimizers import OPTIMIZERS
from mmopt_plugin.trainer.cli import main
from mmopt_plugin.trainer.config.config_file import read_config
from mmopt_plugin.trainer.runner.stock_runner import run_stock_config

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
        (dict(train_cfg=None), "train_cfg is missing"),
        (dict(launcher="pytorch"), "needs torchrun"),
        (dict(param_scheduler=[dict(type="LinearLR", start_factor=0)]), "start_factor"),
        (dict(optim_wrapper=dict(optimizer=dict(type="Lion", lr=-0.1))), "Invalid lr"),
        (dict(optim_wrapper=toy.wrapper(clip_grad=dict(max_norm=-1))), "max_norm must be positive"),
        (
            dict(optim_wrapper=toy.wrapper(paramwise_cfg=dict(norm_decay_mul=0))),
            "Did you mean 'norm_decay_mult'",
        ),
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
    text = f"from mmengine.optim import MultiStepLR\n{text}"
    text += "param_scheduler = [dict(type=MultiStepLR, milestones=['9'])]\n"
    for name in ("Lion", "ParamwiseConstructor"):
        text = text.replace(repr(name), name)
    (tmp_path / "pure.py").write_text(f"from mmopt_plugin import Lion, ParamwiseConstructor\n{text}")
    for config, name in (("pure.py", "first"), ("first/pure.py", "again")):
        options = ["--work-dir", str(tmp_path / name), "--cfg-options", f"experiment_name=pure_{name}"]
        assert main(["--cfg", str(tmp_path / config), *options]) == 0
        assert result(tmp_path / name)[1] == 0.02


def test_checkpoints_copied_without_their_record_are_resumed_and_never_overwritten(tmp_path):
    run(toy.settings(tmp_path / "whole"))
    (tmp_path / "copy").mkdir()
    for name in ("epoch_1.pth", "epoch_2.pth"):
        shutil.copy(tmp_path / "whole" / name, tmp_path / "copy")
    written = (tmp_path / "copy/epoch_2.pth").stat().st_mtime_ns
    with pytest.raises(ConfigError, match="another run's checkpoints"):
        run(toy.settings(tmp_path / "copy"))
    run(toy.settings(tmp_path / "copy"), resume=True)
    assert (tmp_path / "copy/epoch_2.pth").stat().st_mtime_ns == written
    torch.testing.assert_close(result(tmp_path / "copy"), result(tmp_path / "whole"), rtol=0, atol=0)


def test_numbers_in_quotes_and_needless_delete_keys_give_the_same_run(tmp_path):
    def settings(name, write, **extra):
        rules = dict(norm_decay_mult=write(0), custom_keys=dict(head=dict(lr_mult=write(2)), **extra))
        optimizer = dict(type="AdamW", lr=0.01, weight_decay=0.1, **extra)
        return toy.settings(
            tmp_path / name,
            batch_size=write(8),
            epochs=write(3),
            optim_wrapper=dict(optimizer=optimizer, paramwise_cfg=rules, **extra),
            param_scheduler=[dict(type="MultiStepLR", milestones=[write(1)], gamma=write(0.5), **extra)],
        )

    toy.train(settings("meant", lambda number: number))
    (tmp_path / "c.json").write_text(json.dumps(settings("written", str, _delete_=True)))
    assert main(["--cfg", str(tmp_path / "c.json")]) == 0
    torch.testing.assert_close(result(tmp_path / "written"), result(tmp_path / "meant"), rtol=0, atol=0)
    assert result(tmp_path / "written")[1] == 0.005


def test_an_override_that_a_runner_would_ignore_is_refused(tmp_path):
    path = tmp_path / "c.json"
    path.write_text(json.dumps(toy.settings(tmp_path)))
    with pytest.raises(ConfigError, match=r"reads optim_wrapper\.optimizer\.lr"):
        read_config(path, {"optimizer.lr": 0.5})
    with pytest.raises(ConfigError, match="unknown key 'max_steps'"):
        read_config(path, {"max_steps": 5})
    assert read_config(path, {"load_from": "a.pth", "auto_lr.rule": "sqrt"}).auto_lr.rule == "sqrt"


@pytest.mark.parametrize("name", [*OPTIMIZERS, "CAMEUpstream"])
def test_a_momentum_scheduler_is_refused_where_mmengine_would_crash(tmp_path, name):
    optimizer = dict(type=f"mmopt_plugin.{name}", lr=0.01)
    schedule = [dict(type="ConstantMomentum", factor=0.5)]
    settings = toy.settings(tmp_path, optim_wrapper=toy.wrapper(optimizer), param_scheduler=schedule)
    if name.startswith(("Lion", "AdamW")) or name.endswith("Muon") or "LARS" in name:
        run(settings, dry_run=True)
    else:
        with pytest.raises(ConfigError, match=f"ConstantMomentum needs .* {name} has neither"):
            run(settings)


def test_a_config_inside_the_work_dir_is_left_alone(tmp_path):
    text = f"// mine\n{json.dumps(toy.settings(tmp_path, auto_lr=AUTO_LR))}"
    (tmp_path / "c.json").write_text(text)
    assert main(["--cfg", str(tmp_path / "c.json")]) == 0
    assert (tmp_path / "c.json").read_text() == text
    (saved,) = tmp_path.glob("*.py")
    assert read_config(saved).model.type == "ToyRegressor"
