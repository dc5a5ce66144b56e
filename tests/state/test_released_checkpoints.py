"""What a release saved goes on to that release's numbers. The archives are never written again."""

import tarfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.optimizer_cases import DATA, assert_moved_alike
from support.released_runs import NAMED, OTHERS, PLAIN, RECORDED, ZERO, advance, build, group_of_one
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

NAMES = ["0.weight", "0.bias", "1.weight", "1.bias"]


def runs(*chosen):
    return pytest.mark.parametrize("run", chosen, ids="-".join)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    for release in RECORDED:
        with tarfile.open(DATA / f"{release}_optimizers.tar.xz") as file:
            file.extractall(root, filter="data")
    return root


@pytest.fixture(params=["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def folder(request, archive, run, fp32_products):
    if request.param == "reference":  # the programs and the pickles say backend="auto"
        request.getfixturevalue("no_cpu_kernels")
    with group_of_one():
        yield archive / "-".join(run)


def state_dicts(folder, run):
    # torch's ZeRO copies the keys of live groups, and torch 2.4 refuses how that release pickled some.
    return torch.load(folder / "state_dicts.pt", weights_only=torch.__version__ >= "2.5" or run not in ZERO)


def assert_continues(model, optimizer, folder):
    """The tolerance leaves room for another processor's last bit, and for no other rounding or code."""
    start, expected = advance(model, optimizer, []), torch.load(folder / "expected.pt", weights_only=True)
    assert_moved_alike(advance(model, optimizer, range(3, 6)), expected, start, 1e-5)


@runs(*PLAIN, *NAMED, *ZERO, *OTHERS[1:])
def test_the_same_program_gives_the_same_numbers(run, folder):
    """The run that clips is left out: its release let the share of a weight with a bad gradient decay."""
    changelogs_step = dict(ns_steps=5) if run[0] == "CautiousMuon" else {}
    model, optimizer = build(*run, **changelogs_step)
    advance(model, optimizer, range(3))
    assert_continues(model, optimizer, folder)


@runs(*PLAIN, *NAMED, *ZERO, *OTHERS)
def test_a_state_dict_continues(run, folder):
    (model, optimizer), saved = build(*run, lr=123.0), state_dicts(folder, run)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    if run not in ZERO:
        expected = state_dicts(folder, run)["optimizer"]["state"]
        torch.testing.assert_close(optimizer.state_dict()["state"], expected, rtol=0, atol=0)
    assert_continues(model, optimizer, folder)


@runs(*PLAIN, *NAMED)
def test_a_pickled_optimizer_continues(run, folder):
    model, optimizer = torch.load(folder / "pickled.pt", weights_only=False)
    assert type(optimizer) is type(build(*run)[1])
    if run[0] != "torch.AdamW":
        assert optimizer.nonfinite_count == 1
    if run in NAMED:
        assert [group["name"] for group in optimizer.param_groups] == NAMES
    assert_continues(model, optimizer, folder)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch reads only the distributed files of older ones")
@pytest.mark.parametrize("layout", ["nested", "flat"])
@runs(*NAMED, *OTHERS)
def test_a_distributed_checkpoint_continues(run, layout, folder):
    model, optimizer = build(*run, lr=123.0)
    model.load_state_dict(state_dicts(folder, run)["model"])
    options = StateDictOptions(flatten_optimizer_state_dict=layout == "flat")
    state = get_optimizer_state_dict(model, optimizer, options=options)
    dcp.load(state, checkpoint_id=folder / layout)
    set_optimizer_state_dict(model, optimizer, state, options=options)
    if run in NAMED:
        assert [group["name"] for group in optimizer.param_groups] == NAMES
    assert_continues(model, optimizer, folder)


@runs(("CautiousCAME4bit", "with_names", "float32"))
def test_an_export_loads_back(run, folder):
    """That release exported CAME's statistics without their bias correction."""
    (_, optimizer), saved = build(*run), state_dicts(folder, run)
    optimizer.load_state_dict(torch.load(folder / "exported.pt", weights_only=True))
    torch.testing.assert_close(optimizer.state_dict()["state"][0], saved["optimizer"]["state"][0])
