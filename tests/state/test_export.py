"""The way back: the original optimizers continue from ``export_state_dict()``."""

import pytest
import torch
from support.one_process import group_of_one
from support.optimizer_cases import (
    BY_NAME,
    CASES,
    DATA,
    REFERENCE,
    Run,
    assert_moved_alike,
    assert_same_bits,
    through_a_file,
)

from mmopt_plugin import build_optimizer

SHAPES = [(9, 40), (7,)]
CONVOLUTIONS = [(6, 15, 1, 1), (4, 3, 3, 3)]


@pytest.mark.parametrize(
    ("name", "settings", "package", "their_name"),
    [
        ("CAME", {}, "came_pytorch", "CAME"),
        ("CAME8BitWrapper", dict(factoring="trailing"), "came_pytorch", "CAME"),
        ("CAME", {}, "pytorch_optimizer", "CAME"),
        ("Lion", {}, "lion_pytorch", "Lion"),
        ("Lion8bit", {}, "lion_pytorch", "Lion"),
        ("AdamW", {}, "torch.optim", "AdamW"),
        ("AdamW8bit", {}, "torch.optim", "AdamW"),
        ("LARS8bit", dict(max_unorm=0), "torch.optim", "SGD"),
    ],
)
def test_the_public_packages_take_our_next_step(name, settings, package, their_name):
    ours, theirs = (Run(BY_NAME[name], REFERENCE, SHAPES + CONVOLUTIONS, **settings) for _ in range(2))
    halfway = ours.steps(4).snapshot()
    theirs.set_weights(halfway)
    theirs.optimizer = getattr(pytest.importorskip(package), their_name)(theirs.params, lr=123.0)
    theirs.optimizer.load_state_dict(through_a_file(ours.optimizer.export_state_dict()))
    assert_moved_alike(theirs.steps(1, first=4).params, ours.steps(1, first=4).params, halfway)


@pytest.mark.parametrize(
    ("name", "recording"),
    [
        ("CAMEWrapper", "sana_came"),
        ("CAME8BitWrapper", "sana_came"),
        ("CautiousCAME", "sana_came"),
        ("CAME", "pixart_came"),
        ("DoWG8bit", "dowg"),
        ("CAdamW", "cadamw"),
    ],
)
def test_the_layout_is_that_of_the_originals_recorded_checkpoints(name, recording):
    recorded = torch.load(DATA / "checkpoints.pt", weights_only=True)[recording]
    run = Run(BY_NAME[name], REFERENCE, [weight.shape for weight in recorded["weights"]]).steps(2)
    exported = run.optimizer.export_state_dict()
    for index, theirs in recorded["state_dict"]["state"].items():
        layouts = [
            {key: getattr(value, "shape", ()) for key, value in s.items()}
            for s in (exported["state"][index], theirs)
        ]
        assert layouts[0] == layouts[1]
    needed = recorded["state_dict"]["param_groups"][0].keys() | (
        {"block_size"} if "came" in recording else set()
    )
    assert needed <= exported["param_groups"][0].keys()


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.algorithm != "Muon"], ids=lambda case: case.name
)
def test_an_export_is_unquantised_changes_nothing_and_loads_back(case):
    run, resumed = (Run(case, REFERENCE, SHAPES) for _ in range(2))
    state, halfway = run.steps(3).state_tensors(), run.snapshot()
    exported = run.optimizer.export_state_dict()
    resumed.optimizer.load_state_dict(through_a_file(exported))
    for tensor in (
        value for each in exported["state"].values() for value in each.values() if torch.is_tensor(value)
    ):
        assert tensor.zero_().dtype == torch.float32
    assert_same_bits(run.state_tensors(), state)
    resumed.set_weights(halfway)
    assert_moved_alike(
        resumed.steps(1, first=3).params, run.steps(1, first=3).params, halfway, case.tolerance
    )


def original(name, params):
    package, _, cls = name.rpartition(".")
    if not hasattr(library := pytest.importorskip(package), cls):
        pytest.skip(f"needs {name}")
    return getattr(library, cls)(params, lr=123.0)


ORIGINALS = {
    "CAME": ["came_pytorch.CAME", "pytorch_optimizer.CAME"],
    "AdamW": ["bitsandbytes.optim.AdamW8bit"],
    "Lion": ["lion_pytorch.Lion", "bitsandbytes.optim.Lion8bit"],
    "LARS": ["bitsandbytes.optim.PytorchLARS", "torch.optim.SGD"],
    "Muon": ["torch.optim.Muon"],
}


@pytest.mark.parametrize("shapes", [SHAPES[:1] * 2, SHAPES + CONVOLUTIONS], ids=["matrices", "convolutions"])
@pytest.mark.parametrize(
    ("name", "their_name"),
    # The Hugging Face Trainer gives any checkpoint to torch's AdamW by default.
    [
        (case.name, each)
        for case in CASES
        for each in (*ORIGINALS.get(case.algorithm, ()), "torch.optim.AdamW")
    ],
)
def test_an_original_reads_our_state_dict_rightly_or_raises_before_a_weight_moves(name, their_name, shapes):
    if their_name.endswith("Muon"):
        shapes = shapes[:1]
    ours, theirs = (Run(BY_NAME[name], REFERENCE, shapes) for _ in range(2))
    halfway = ours.steps(2).snapshot()
    theirs.set_weights(halfway)
    theirs.optimizer = original(their_name, theirs.params)
    theirs.optimizer.load_state_dict(through_a_file(ours.optimizer.state_dict()))
    theirs.optimizer.param_groups[0]["lr"] = ours.optimizer.param_groups[0]["lr"]  # as a scheduler does
    readable = [("AdamW", "torch.optim.AdamW"), ("Lion", "lion_pytorch.Lion")]
    if len(shapes) == 2:
        readable += [("CAMEWrapper", "came_pytorch.CAME"), ("CAME", "pytorch_optimizer.CAME")]
    if (name, their_name) in readable:
        assert_moved_alike(theirs.steps(1, first=2).params, ours.steps(1, first=2).params, halfway)
    else:
        with pytest.raises((KeyError, TypeError, ValueError)):
            theirs.steps(1, first=2)
        assert_same_bits(theirs.params, halfway)


def test_our_zero_guards_its_state_too():
    with group_of_one():
        model = torch.nn.Linear(80, 80)
        cfg = dict(
            type="ZeroRedundancyOptimizer", optimizer_type="mmopt_plugin.AdamW8bit", backend="reference"
        )
        ours, theirs = (
            build_optimizer(model, cfg),
            torch.optim.AdamW([dict(params=p) for p in model.parameters()]),
        )
        model(torch.ones(80)).sum().backward()
        ours.step()
        ours.consolidate_state_dict()
        theirs.load_state_dict(ours.state_dict())
    before = [param.detach().clone() for param in model.parameters()]
    with pytest.raises(ValueError, match="too many values"):  # the guard is in its betas
        theirs.step()
    assert_same_bits(list(model.parameters()), before)


@pytest.mark.parametrize("how", ["export", "load"])
def test_corrected_came_continues_uncorrected_with_steps_of_the_same_size(how):
    ours = Run(BY_NAME["CautiousCAME"], REFERENCE, SHAPES, cautious=False, step_limit=None)
    theirs = Run(BY_NAME["CAMEWrapper"], REFERENCE, SHAPES)
    halfway = ours.steps(100).snapshot()
    theirs.set_weights(halfway)
    if how == "export":
        theirs.optimizer = original("came_pytorch.CAME", theirs.params)
    theirs.optimizer.load_state_dict(getattr(ours.optimizer, "export_" * (how == "export") + "state_dict")())
    assert_moved_alike(theirs.steps(1, first=100).params, ours.steps(1, first=100).params, halfway, 0.03)


@pytest.mark.parametrize("shape", [(7,), (6, 15, 1, 1)], ids=["by AdamW", "a convolution"])
def test_muon_refuses_an_export_that_torchs_cannot_read(shape):
    optimizer = Run(BY_NAME["CautiousMuon"], REFERENCE, [(9, 40), shape]).steps(1).optimizer
    with pytest.raises(ValueError, match=r"torch\.optim\.Muon"):
        optimizer.export_state_dict()


def test_a_convolution_factored_by_rows_gets_sanas_second_moment():
    """On gradients of rank one, the factors lose nothing."""
    grad = torch.outer(torch.arange(1.0, 5), torch.arange(1.0, 28)).view(4, 3, 3, 3)
    runs = [
        Run(BY_NAME["CAMEWrapper"], REFERENCE, [grad.shape], factoring=rule) for rule in ("rows", "matrix")
    ]
    for run in runs:
        run.params[0].grad = grad
        run.optimizer.step()
    torch.testing.assert_close(*(run.optimizer.export_state_dict()["state"][0]["exp_avg_sq"] for run in runs))
