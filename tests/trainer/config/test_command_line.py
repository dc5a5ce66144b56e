"""The values of ``--cfg-options``, and what reaches the terminal."""

import json
import logging

import pytest
from support import toy
from support.training import DIGITS, arguments, refusal

from mmopt_plugin import log
from mmopt_plugin.building.hosts import is_installed
from mmopt_plugin.errors import ConfigError, listing
from mmopt_plugin.trainer.cli import main
from mmopt_plugin.trainer.config.command_line import Unread
from mmopt_plugin.trainer.config.config_file import read_config
from mmopt_plugin.trainer.config.settings import text_type_of
from mmopt_plugin.trainer.config.shipped import find_config

needs_the_trainer = pytest.mark.skipif(is_installed("mmcv"), reason="the trainer needs mmcv 2")


def value_of(path, key, text):
    value = read_config(path, {key: Unread(text)}, text_type_of).to_dict()
    for part in key.split("."):
        value = value[part]
    return value


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        *[
            ("data.root", text, text)
            for text in ("2024_05_01", "1e3", "1.50", "0x10", "1,2,3", "[a]", "True")
        ],
        ("data.root", "'a b'", "a b"),
        ("data.validation_root", "None", None),
        ("data.default_caption", "1984 # a poster", "1984 # a poster"),
        ("data.default_caption", '"Love" #1 poster', '"Love" #1 poster'),
        ("data.default_caption", "['a', 'b']", ["a", "b"]),
        ("data.default_caption", "[a cat, a dog]", ["a cat", "a dog"]),
        ("data.caption_extension", ".001", ".001"),
        ("work_dir", "1_000", "1_000"),
        ("variant", "16", "16"),
        ("freeze", "[0, 1.10]", ["0", "1.10"]),
        ("lora.target_modules", "[to_q, 0]", ["to_q", "0"]),
        ("validation_prompts", '["a cat, sitting", a dog]', ["a cat, sitting", "a dog"]),
        ("validation_prompts", "[1984, none, True,]", ["1984", "none", "True"]),
        ("validation_prompts", "[a dog's bone, the dogs' bowl]", ["a dog's bone", "the dogs' bowl"]),
        ("validation_prompts", "[a (red, blue) kite, sad :(, b]", ["a (red, blue) kite", "sad :(", "b"]),
        ("validation_prompts", '[a sign saying "1, 2", b]', ['a sign saying "1, 2"', "b"]),
        ("validation_prompts", "[ohwx] a cat, [photo]", "[ohwx] a cat, [photo]"),
        ("validation_prompts", "[]", []),
        ("max_steps", "10_000", 10000),
        ("optimizer.betas", "(0.9, 0.99)", (0.9, 0.99)),
        ("model.sizes", "[[a, 1], [true]]", [["a", 1], [True]]),
    ],
)
def test_a_value_takes_the_type_of_the_trainers_key(key, text, expected):
    assert repr(value_of(find_config(DIGITS), key, text)) == repr(expected)


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("model.root", "2024", "2024"),
        ("model.root", "None", None),
        ("model.root", "[bbox, segm]", ["bbox", "segm"]),
        ("model.classes", "[007, cat]", ["007", "cat"]),
        ("model.new", "2024_05_01", "2024_05_01"),
        ("model.eps", "1e-5", 1e-5),
        ("load_from", "1.0", "1.0"),
        ("optim_wrapper.loss_scale", "512", 512),
    ],
)
def test_in_a_runner_config_the_old_value_tells(key, text, expected, tmp_path):
    model = dict(root="data", classes=["dog"], eps="1e-6")
    (tmp_path / "c.json").write_text(json.dumps(dict(model=model, optim_wrapper=dict(loss_scale="dynamic"))))
    assert repr(value_of(tmp_path / "c.json", key, text)) == repr(expected)


@pytest.mark.parametrize(
    ("suffix", "text"),
    [("yaml", text) for text in ("007", "1.10", "1e3", "0x1F", "1_000", "no", "On", ".inf")]
    + [("json", text) for text in ("1.10", "1e3", "0x1F")],
)
def test_a_file_keeps_text_as_it_was_typed(suffix, text, tmp_path):
    def read(template):
        (tmp_path / f"base.{suffix}").write_text(template.replace("X", text))
        (tmp_path / "c.py").write_text(f"_base_ = 'base.{suffix}'\nload_from = _base_.n")
        return read_config(tmp_path / "c.py", {}, text_type_of)

    ours = read(
        '{"n": X, "train": {"work_dir": X}, "data": {"root": X, "default_caption": [X]}, "freeze": [X]}'
    )
    assert [ours.load_from, ours.work_dir, ours.data.root, *ours.data.default_caption, *ours["freeze"]] == [
        text
    ] * 5
    theirs = read(
        '{"n": X, "work_dir": X, "train_dataloader": {"dataset": {"data_root": X, "drop_path": X}}}'
    )
    assert [theirs.load_from, theirs.work_dir, theirs.train_dataloader.dataset.data_root] == [text] * 3
    assert {type(ours.n), type(theirs.train_dataloader.dataset.drop_path)} <= {int, float, bool}


def test_a_date_in_yaml_is_no_number(tmp_path):
    (tmp_path / "c.yaml").write_text("root: 2024_05_01\nsteps: 10_000")
    assert read_config(tmp_path / "c.yaml").to_dict() == dict(root="2024_05_01", steps=10000)


@needs_the_trainer
def test_through_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["--cfg", DIGITS, "--export", "1", "--cfg-options", "work_dir=1.50"]) == 1
    assert "Steps saved in 1.50: none" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.py", "base_lr = 1e-3\nnote = 1\noptim_wrapper = dict(optimizer=dict(type='SGD', lr=base_lr))"),
        ("c.yaml", "base_lr: &lr 1e-3\nnote: 1\noptim_wrapper: {optimizer: {type: SGD, lr: *lr}}"),
    ],
)
def test_a_variable_that_is_already_used_is_refused_with_the_keys_that_hold_it(name, text, tmp_path, capsys):
    (tmp_path / name).write_text(text)
    (path := tmp_path / "child.py").write_text(f"_base_ = ['{name}']")
    for cfg in (path, tmp_path / name):
        assert "or set optim_wrapper.optimizer.lr." in refusal(capsys, tmp_path, {"base_lr": 1e-5}, cfg=cfg)
    both = dict.fromkeys(("base_lr", "optim_wrapper.optimizer.lr"), 1e-5)
    assert read_config(path, both).optim_wrapper.optimizer.lr == 1e-5
    with pytest.warns(UserWarning, match="does not read note"):
        assert read_config(path, {"note": 2}).note == 2


@needs_the_trainer
def test_a_dry_run_plans_for_several_processes(tmp_path, capsys):
    (path := tmp_path / "c.json").write_text(json.dumps(toy.settings(tmp_path, auto_lr=dict(rule="linear"))))
    assert main(arguments(tmp_path, None, "--dry-run", "--processes", "4", cfg=path)) == 0
    assert "batch 8 x 4 process(es)" in capsys.readouterr().out
    assert main(arguments(tmp_path, {"use_fsdp": True}, "--dry-run", "--processes", "8")) == 0
    output = capsys.readouterr().out
    assert "Effective batch size: 256" in output and f"{4 * 187_012 / 8000:.3g} kB" in output
    for flags in (["--processes", "2"], ["--dry-run", "--processes", "0"]):
        with pytest.raises(SystemExit, match="2"):
            main(arguments(tmp_path, None, *flags))


def test_no_name_reaches_the_terminal_raw(tmp_path, capsys, caplog):
    name, shown = "a\nb\x1b[2J\r\x9b\u202e\udcffé 猫.png", r"a\nb\x1b[2J\r\x9b\u202e\udcffé 猫.png"
    assert shown in refusal(capsys, tmp_path, cfg=name)
    assert str(ConfigError(listing([name, "x\n  y"]))) == f"\n  {shown}\n  x\\n  y"
    with pytest.warns(UserWarning) as warned:
        log.warn(f"{name}:{listing(['one'])}")
    assert str(warned[0].message) == f"{shown}:\n  one"
    caplog.clear()
    log.logger.warning("%s is damaged", name)
    assert caplog.record_tuples == [("mmopt_plugin", logging.WARNING, f"{shown} is damaged")]
