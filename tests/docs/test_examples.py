"""The examples in the docs and under examples/ run, and do what the text says."""

import ast
import copy
import doctest
import inspect
import logging
import math
import re
import runpy

import pytest
import torch
from mmengine.optim import build_optim_wrapper
from mmengine.registry import OPTIMIZERS
from support import toy
from support.manual import PAGES, example, rows
from support.one_process import group_of_one
from torch import nn

import mmopt_plugin
from mmopt_plugin.building.hosts import is_installed
from mmopt_plugin.optimizers import OPTIMIZERS as CLASSES
from mmopt_plugin.trainer.cli import main
from mmopt_plugin.trainer.config.config_file import read_config
from tools.benchmarks.sharding import cost_per_rank
from tools.model_shapes import shapes_of

pytestmark = pytest.mark.usefixtures("no_cpu_kernels")

FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def text_of(page):
    return (toy.ROOT / "docs" / page).read_text(encoding="utf-8")


def links_of(page):
    found = re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text_of(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text_of(page)), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def train_with(block, tmp_path):
    (tmp_path / "edits.py").write_text(block)
    cfg = read_config(tmp_path / "edits.py")
    for key, value in toy.settings(tmp_path / "run", epochs=1).items():
        cfg.setdefault(key, value)
    return toy.train(cfg)


@pytest.mark.parametrize(
    "public",
    [
        *(mmopt_plugin.auto_scale_lr, mmopt_plugin.build_optimizer, mmopt_plugin.build_lr_scheduler),
        *(mmopt_plugin.MyOptimizerConstructor, mmopt_plugin.ParamwiseConstructor),
        *(mmopt_plugin.AutoScaleLRHook, mmopt_plugin.SafeResumeHook, mmopt_plugin.StepInBackwardOptimWrapper),
        OPTIMIZERS.get("mmopt_plugin.ZeroRedundancyOptimizer"),
    ],
)
def test_docstrings_name_every_argument_and_their_examples_run(public):
    for argument in inspect.signature(public).parameters:
        assert re.search(rf"^ +\**{argument}: \S", public.__doc__, re.MULTILINE), argument
    names = dict(vars(inspect.getmodule(public)))
    session = doctest.DocTestParser().get_doctest(public.__doc__, names, public.__name__, None, None)
    failed, attempted = doctest.DocTestRunner().run(session)
    assert attempted > 0 == failed


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^\.\. auto\w+:: mmopt_plugin\.(\w+)$", text_of("reference.md"), re.MULTILINE)
    assert sorted(listed) == sorted([*mmopt_plugin.__all__, "ZeroRedundancyOptimizer"])


@pytest.mark.parametrize("name", ["muon", "came", "adamw", "lion", "dowg", "lars"])
def test_each_familys_example_learns(name):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8)), torch.randn(64, 8)
    exec(example(name), names := dict(model=model))
    losses = []
    for _ in range(20):
        names["optimizer"].zero_grad()
        losses.append((model(inputs) - inputs).square().mean())
        losses[-1].backward()
        names["optimizer"].step()
    assert losses[-1] < losses[0]


def test_the_changelog_begins_with_this_version():
    assert re.findall(r"^## (.*)", text_of("../CHANGELOG.md"), re.MULTILINE)[0] == mmopt_plugin.__version__


def test_no_message_names_a_file_that_a_wheel_lacks():
    for path in (toy.ROOT / "mmopt_plugin").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        texts = [str(n.value) for n in nodes if isinstance(n, ast.Constant) and id(n) not in docstrings]
        assert not [text for text in texts if re.search(r"\b(docs|tools|examples)/\w", text)], path


@pytest.mark.parametrize(("fine_tuning", "name"), [(True, "CautiousCAME"), (False, "CautiousMuon")])
def test_the_readmes_loop(fine_tuning, name):
    exec(example("readme-loop"), names := dict(model=nn.Linear(2, 2), fine_tuning=fine_tuning))
    assert type(names["optimizer"]) is CLASSES[name]
    assert names["optimizer"].param_groups[0].get("step_limit") == (1 if fine_tuning else None)


def test_a_loop_of_your_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(example("own-loop"), names := {})
    assert names["loss"] < 0.1


def test_memory():
    torch.manual_seed(0)
    names = {}
    exec(example("step-in-backward") + example("own-hook"), names)
    model, before = names["model"], copy.deepcopy(names["model"].state_dict())
    model(names["inputs"]).sum().backward()
    assert all(p.grad is None and not torch.equal(p, before[name]) for name, p in model.named_parameters())


def test_the_table_of_state_sizes():
    models = [shapes_of("sana-1.6b"), [(512, 512, 1, 1)], [(512, 512, 3, 3)]]
    for names, *stated in rows("| Optimizer | All of Sana-1.6B"):
        for name in re.findall(r"`(\w+)`", names):
            bits = dict(optim_bits=4) if names.endswith("4 bits") else {}
            sizes = [cost_per_rank(name, each, 1, **bits)[0] / sum(map(math.prod, each)) for each in models]
            assert [f"{size:.2f}" for size in sizes] == stated, name


@pytest.mark.slow
@pytest.mark.skipif(is_installed("mmcv"), reason="the trainer needs mmcv 2")
@pytest.mark.parametrize("row", rows("| Card |"), ids=lambda row: f"{row[0]} {row[1]}")
def test_each_cards_row_is_a_plan_that_fits(row, capsys):
    card, recipe, options, total, _ = (cell.strip("`") for cell in row)
    overrides = ["--cfg-options", *options.split()] if options else []
    assert main(["--cfg", recipe, "--dry-run", "--device-memory", card, *overrides]) == 0
    assert re.search(rf"total +{total}\nThat fits in {card}", capsys.readouterr().out)


def test_parameter_groups(caplog):
    with caplog.at_level(logging.INFO, "mmopt_plugin"):
        exec(example("groups"), {})
    assert caplog.messages == [example("groups-log").strip()]


def test_openmmlab_in_pure_python(tmp_path):
    wrapper = train_with(example("openmmlab-pure-python"), tmp_path).optim_wrapper
    assert type(wrapper.optimizer) is mmopt_plugin.Lion
    assert wrapper.param_groups[-1]["lr"] == pytest.approx(1e-4 * math.sqrt(8 / 256))


def test_openmmlab_with_our_constructor(tmp_path):
    single, several = example("openmmlab-constructor"), example("openmmlab-several")
    exec(single + several.replace("optim_wrapper", "several"), names := {})
    model = nn.ModuleDict(dict(generator=nn.Linear(2, 2), discriminator=nn.Linear(2, 1)))
    assert list(build_optim_wrapper(model, names["several"]).keys()) == list(model)
    wrapper = build_optim_wrapper(model, dict(names["optim_wrapper"], optimizer=dict(type="Lion")))
    assert [len(group["params"]) for group in wrapper.param_groups] == [4]


def test_the_distributed_checkpoint_loads_what_it_saved(tmp_path):
    save, _, load = example("distributed-checkpoint").rpartition("\n\n")
    model = nn.Linear(64, 64)
    optimizer = mmopt_plugin.CautiousCAME(model.parameters())

    def step():
        optimizer.zero_grad()
        model(torch.ones(64)).square().sum().backward()
        optimizer.step()
        return copy.deepcopy(model.state_dict())

    step()
    exec(save, names := dict(model=model, optimizer=optimizer, folder=tmp_path))
    uninterrupted = step()
    exec(load, names)
    torch.testing.assert_close(step(), uninterrupted, rtol=0, atol=0)


def test_zero(tmp_path):
    with group_of_one():
        runner = train_with(example("zero"), tmp_path)
    assert type(runner.optim_wrapper.optimizer.optim) is mmopt_plugin.CautiousCAME
    assert (tmp_path / "run/epoch_1.pth").exists()


def test_the_accelerate_loop_learns_and_resumes_exactly(tmp_path):
    from accelerate.state import AcceleratorState

    train = runpy.run_path(str(toy.ROOT / "examples/accelerate_loop.py"))["train"]
    try:
        whole, losses = train(tmp_path)
        resumed, later_losses = train(tmp_path, resume_step=15)  # in the middle of an epoch
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert sum(losses[-10:]) < 0.7 * sum(losses[:10])
    assert later_losses == losses[30:]
    toy.assert_same_weights(resumed, whole)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links_of(page)
        if not target.is_file() or (anchor and anchor not in anchors_of(target))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    assert {target for target, _ in links_of(PAGES[0])} >= set(PAGES[1:])


def test_the_files_that_pages_and_messages_name_exist():
    code = [
        path for folder in ("mmopt_plugin", "configs", "tools") for path in (toy.ROOT / folder).rglob("*.py")
    ]
    named = {
        name
        for paths, pattern in ((code, r"docs/[\w-]+\.md"), (PAGES, r"(?<![\w/])(?:tests|tools)/[\w/]+\.py"))
        for path in paths
        for name in re.findall(pattern, path.read_text(encoding="utf-8"))
    }
    assert named and [name for name in named if not (toy.ROOT / name).is_file()] == []


def test_every_marked_example_is_used_by_a_test():
    tests = "".join(path.read_text(encoding="utf-8") for path in (toy.ROOT / "tests").rglob("*.py"))
    names = [name for page in PAGES for name in re.findall("<!-- example: (.*) -->", text_of(page))]
    assert names and [name for name in names if f'"{name}"' not in tests] == []
