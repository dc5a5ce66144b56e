"""Config files as people write them and editors save them."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from mmengine import Config
from mmengine.config import config as mmengine_config

import mmopt_plugin
from mmopt_plugin.errors import ConfigError
from mmopt_plugin.trainer.config.config_file import read_config

MEANT = dict(
    optimizer=dict(type="Lion", lr=1e-4, betas=[0.9, 0.99]), auto_lr=None, seed=10, work_dir="runs/été"
)
PYTHON = "# réglages\n" + "".join(f"{key} = {value!r}\n" for key, value in MEANT.items())
JSON = json.dumps(MEANT, indent=2, ensure_ascii=False)
YAML = """\
# réglages
optimizer:
  type: Lion
  lr: 1e-4
  betas: [0.9, 0.99]
auto_lr: null
seed: 10
work_dir: runs/été
"""
FORMATS = {"c.py": PYTHON, "c.yaml": YAML, "c.json": JSON}


@pytest.fixture
def write(tmp_path):
    def write(name, text, encoding="utf-8"):
        path = tmp_path / "mes données" / name
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(text.encode(encoding))
        return path

    return write


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [
        ("utf-8", "\n"),
        ("utf-8", "\r"),
        ("utf-8-sig", "\r\n"),
        ("utf-16", "\r\n"),
        ("utf-32", "\n"),
    ],
)
def test_every_encoding_of_a_file_and_of_its_base(write, name, encoding, newline):
    path = write(name, FORMATS[name].replace("\n", newline), encoding)
    assert read_config(path).to_dict() == MEANT
    assert read_config(write("child.py", f"_base_ = ['{name}']", encoding)).to_dict() == MEANT


FORMS = {
    "sana": ("c.yaml", "train:\n" + textwrap.indent(YAML, "  ")),
    "sana-python": ("c.py", f"train = {MEANT!r}"),
    "sana-json": ("c.json", json.dumps(dict(train=MEANT))),
    "markers": ("c.yml", f"%YAML 1.1\n---\n{YAML}...\n---\n"),
    "none": ("c.yaml", YAML.replace("null", "None")),
    "leading-zero": ("c.yaml", YAML.replace("10", "010")),
    "exponent": ("c.yaml", YAML.replace("1e-4", "1E-04")),
    "merge-key": ("c.yaml", YAML.replace("  type: Lion", "  <<: {type: Lion, lr: 5}")),
    "json-as-yaml": ("c.yaml", JSON),
    "upper-suffix": ("C.YAML", YAML),
    "upper-python": ("C.PY", PYTHON),
    "commented-json": ("c.json", "// a 'note'\n/* and\nanother */" + JSON.replace('été"', 'été", // last')),
    "schema": ("c.json", json.dumps({"$schema": "https://example.org/s.json", **MEANT})),
}


@pytest.mark.parametrize(("name", "text"), FORMS.values(), ids=FORMS)
def test_other_forms_mean_the_same(write, name, text):
    assert read_config(write(name, text)).to_dict() == MEANT


def test_a_code_page_is_read_only_if_it_is_named(write):
    for name, encoding in [*((name, "cp1252") for name in FORMATS), ("c.yaml", "utf-16-be")]:
        with pytest.raises(ConfigError, match=f"{name} is not utf-8.*# coding:"):
            read_config(write(name, FORMATS[name], encoding))
    write("base.yaml", f"# -*- coding: cp1252 -*-\n{YAML}", "cp1252")
    assert read_config(write("c.py", "_base_ = 'base.yaml'")).to_dict() == MEANT
    assert read_config(write("c.py", "# coding: gbk\nname = '学习率'", "gbk")).name == "学习率"
    assert read_config(write("c.py", "# 配置\n# coding: gbk 编码\nname = '学习率'", "gbk")).name == "学习率"
    with pytest.raises(ConfigError, match="reads as UTF-8 too"):
        read_config(write("c.py", "# coding: latin-1\nname = 'é'", "utf-8"))
    with pytest.raises(ConfigError, match="unknown encoding: klingon"):
        read_config(write("c.py", "# coding: klingon\nname = 'é'", "cp1252"))


def test_text_that_only_looks_like_something_else(write):
    assert read_config(write("c.yaml", "a: 2024-01-02\nb: 16:9\nc: none\nd: '1e-4'")).to_dict() == dict(
        a="2024-01-02", b="16:9", c="none", d="1e-4"
    )
    assert read_config(write("c.json", '{"a": "x//y, ]", "b": "/*"}')).to_dict() == dict(a="x//y, ]", b="/*")


def test_yaml_that_mmengine_reads_keeps_its_meaning(write):
    text = "x: &x {p: no}\ny: &y {q:, r:[On]}\nz:\n  <<: [*x, *y]\n"
    assert read_config(write("c.yaml", text)).z == dict(p=False, q=None, r=[True])


def test_a_comment_does_not_change_what_json_strings_mean(write):
    meant = dict(path="C:\\data\\new", prompt='"😀" é\n\u2028')
    for text in (json.dumps(meant), json.dumps(meant, ensure_ascii=False)):
        assert read_config(write("c.json", "// from C:\\users\\\n" + text)).to_dict() == meant


@pytest.mark.parametrize("suffix", ["py", "yaml", "json"])
def test_what_mmengine_dumps_is_read_back(tmp_path, suffix):
    Config(dict(optimizer=dict(lr=1e-30, betas=(0.9, 0.99)))).dump(tmp_path / f"saved.{suffix}")
    optimizer = read_config(tmp_path / f"saved.{suffix}").optimizer
    assert (optimizer.lr, tuple(optimizer.betas)) == (1e-30, (0.9, 0.99))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("child.yaml", "_base_: c.py\ntrain:\n  optimizer: {lr: 1}\n  seed: {{_base_.optimizer.lr}}"),
        ("child.py", "_base_ = 'c.py'\ntrain = dict(optimizer=dict(lr=1), seed=_base_.optimizer.lr)"),
    ],
)
def test_a_train_section_overrides_a_flat_base(write, name, text):
    write("c.py", PYTHON)
    expected = dict(MEANT, optimizer=dict(MEANT["optimizer"], lr=1), seed=1e-4)
    assert read_config(write(name, text)).to_dict() == expected


def test_a_runner_configs_own_train_variable_stays(write):
    assert read_config(write("c.py", "train = dict(seed=1)\noptim_wrapper = dict()")).train == dict(seed=1)


def test_the_pure_python_style(write):
    write("base.py", "from mmopt_plugin import Lion\r\noptimizer = dict(type=Lion, lr=1)", "utf-8-sig")
    text = "from mmengine.config import read_base\nwith read_base():\n    from .base import *\n"
    text += "optimizer.update(lr=2)"
    optimizer = read_config(write("c.py", text, "utf-16"), {"optimizer.weight_decay": 3}).optimizer
    assert (optimizer.type, optimizer.lr, optimizer.weight_decay) == (mmopt_plugin.Lion, 2, 3)


def test_a_base_in_an_installed_package(write, monkeypatch):
    package = write("mmseg/__init__.py", "").parent
    write("mmseg/.mim/model-index.yml", "Import: []")
    write("mmseg/.mim/configs/_base_/runtime.py", "seed = 3")
    monkeypatch.syspath_prepend(package.parent)
    assert read_config(write("c.py", "_base_ = 'mmseg::_base_/runtime.py'")).seed == 3


def test_inheritance_gives_what_mmengines_own_reader_gives(write, monkeypatch):
    monkeypatch.setenv("EPOCHS", "7")
    write("sub/root.json", '{"model": {"type": "A", "head": {"type": "B", "size": 1}}, "steps": [1, 2]}')
    write("sub/a.yaml", "_base_: root.json\nmodel: {depth: {{_base_.model.head.size}}}\nat: {{fileDirname}}")
    write("b.py", "_base_ = []\nimport os\ndef f(): pass\noptimizer = dict(type='SGD', lr=3)\n__own = 1")
    lines = [
        "_base_ = ['sub/a.yaml', './b.py']",
        "_base_.optimizer.lr *= 2",
        "model = dict(head=dict(_delete_=True, type='C'), steps={{_base_.steps}})",
        "name, epochs = '{{fileBasenameNoExtension}}', {{'$EPOCHS:1'}}",
    ]
    for path in [write("c.py", "\n".join(lines)), *(Path(__file__).parents[3] / "configs/sana").glob("*.py")]:
        theirs = Config.fromfile(path).to_dict()
        assert repr(read_config(path).to_dict()) == repr(theirs).replace("'_delete_': True, ", "")
    with pytest.raises(ConfigError, match=r"c\.py: Duplicate key .*: optimizer"):
        read_config(write("c.py", "_base_ = ['b.py', 'b.py']"))


def test_overrides(write):
    overrides = {"train.optimizer.lr": 1, "optimizer.betas.1": 0.5, "auto_lr.rule": "sqrt", "new.deep.key": 2}
    assert read_config(write(*FORMS["sana"]), overrides).to_dict() == dict(
        MEANT,
        optimizer=dict(type="Lion", lr=1, betas=[0.9, 0.5]),
        auto_lr=dict(rule="sqrt"),
        new=dict(deep=dict(key=2)),
    )


@pytest.mark.parametrize("key", ["seed.x", "optimizer.betas.2", "optimizer..lr"])
def test_an_override_that_leads_nowhere_is_named(key, write):
    with pytest.raises(ConfigError, match=f"--cfg-options.*{key}"):
        read_config(write("c.py", PYTHON), {key: 1})


def test_custom_imports_are_imported(write, monkeypatch):
    monkeypatch.syspath_prepend(write("users_module.py", "ANSWER = 42").parent)
    read_config(write("c.yaml", "custom_imports: {imports: users_module}"))
    assert sys.modules.pop("users_module").ANSWER == 42


MISTAKES = [
    ("c.yaml", YAML + "seed: 2", "'seed' is given twice, on lines 7 and 9"),
    ("c.json", '{"a": {"lr": 1, "lr": 2}}', "'lr' is given twice"),
    ("c.json", '{"a": {"lr": 1, "lr": 2},}', "c.json: the key 'lr' is given twice"),
    ("c.json", r'{"root": "C:\data"}', ":1 .*each backslash in a path twice"),
    ("c.json", '{"seed": 010}', "not valid JSON .*:1 "),
    ("c.py", "a = {'lr': 1, 'lr': 2}", "line 1: the key 'lr' is given twice"),
    ("c.py", "\na = dict(lr=1, lr=2)", "line 2.*lr"),
    ("c.yaml", "seed: 1\ntrain: {seed: 2}", "seed and train.seed"),
    ("c.py", "seed = 1\ntrain = dict(seed=2)", "seed and train.seed"),
    ("c.yaml", YAML.replace("  ", "\t"), "line 3 .*spaces, not tabs"),
    ("c.yaml", YAML.replace("  ", "\xa0\xa0"), "non-breaking spaces"),
    ("c.yaml", YAML + "---\nseed: 2", "2 YAML documents"),
    ("c.yaml", "a: !!python/object/apply:os.getcwd []", "line 1 .*could not determine a constructor"),
    ("c.yaml", "- a\n- b", "must hold keys and their values"),
    ("c.yaml", "# nothing", "is empty"),
    ("c.json", '{\n"lr": 1,0e-4}', "not valid JSON .*:2 "),
    ("c.py", "a = 1\nb = dict(lr=1,0e-4)", r"line 2 \('b = dict\(lr=1,0e-4\)'\)"),
    ("c.py", "a = 1\nb = null", "line 2: NameError: name 'null'"),
    ("c.py", "_base_ = 'gone.py'", r"c\.py: .*gone\.py does not exist"),
    ("c.py", "_base_ = 'c.py'", "goes in a circle"),
    ("c.py", "_base_ = 'mmdet::a/x.py'", "mmdet, which is not installed"),
    ("c.py", "data = dict(root=2024_05_01)", "line 1: root is a path, so put 2024_05_01 in quotes"),
    ("c.toml", "a = 1", "must end in .py, .yaml"),
    (
        "c.yaml",
        "custom_imports: {imports: [no_such_module]}",
        "custom_imports: cannot import 'no_such_module'",
    ),
    ("c.yaml", "custom_imports: {import: [os]}", "Did you mean 'imports'"),
    ("c.yaml", "custom_imports: [os]", "custom_imports.* must be a dict"),
]


@pytest.mark.parametrize(("name", "text", "message"), MISTAKES, ids=[m[2][:30] for m in MISTAKES])
def test_mistakes_are_named(write, name, text, message):
    with pytest.raises(ConfigError, match=message):
        read_config(write(name, text))


def test_a_mistake_in_a_base_names_that_file(write):
    write("base.yaml", "a: [1")
    with pytest.raises(ConfigError, match=r"base\.yaml: line 1"):
        read_config(write("c.py", "_base_ = 'base.yaml'"))


@pytest.mark.parametrize(
    ("owner", "name"), [(Config, "_substitute_base_vars"), (mmengine_config, "get_installed_path")]
)
def test_a_rename_in_mmengine_fails_loudly(write, monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    before = dict(vars(Config)), dict(vars(mmengine_config))
    with pytest.raises((ConfigError, KeyError), match=name):
        read_config(write("c.yaml", YAML))
    assert (dict(vars(Config)), dict(vars(mmengine_config))) == before


@pytest.mark.slow
def test_optimizers_are_built_without_the_readers_libraries():
    program = """
import sys
sys.modules.update(dict.fromkeys(["json5", "yaml", "mmengine", "mmcv"]))
import mmopt_plugin, torch
settings = dict(type="Lion", lr="1e-4", betas="(0.5, 0.75)")
group = mmopt_plugin.build_optimizer(torch.nn.Linear(1, 1), settings).param_groups[0]
assert (group["lr"], group["betas"]) == (1e-4, (0.5, 0.75))
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[3], check=True)


def test_mmengine_is_left_as_it_was(write, tmp_path):
    before = dict(vars(Config)), dict(vars(mmengine_config))
    with pytest.raises(ConfigError, match="does not exist"):
        read_config(tmp_path / "gone.yaml")
    read_config(write("c.yaml", YAML))
    assert (dict(vars(Config)), dict(vars(mmengine_config))) == before
    assert Config.fromfile(write("c.yaml", YAML)).optimizer.lr == "1e-4"
