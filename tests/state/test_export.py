"""The way back: the original optimizers continue from ``export_state_dict()``."""

import pytest
import torch
from support.optimizer_cases import (
    BY_NAME,
    DATA,
    Backend,
    Run,
    assert_moved_alike,
    assert_same_bits,
    every_case,
    through_a_file,
)

CPU = Backend("cpu")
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
    ours, theirs = (Run(BY_NAME[name], CPU, SHAPES + CONVOLUTIONS, **settings) for _ in range(2))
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
    run = Run(BY_NAME[name], CPU, [weight.shape for weight in recorded["weights"]]).steps(2)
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


@every_case
def test_an_export_is_unquantised_changes_nothing_and_loads_back(case):
    run, resumed = (Run(case, CPU, SHAPES) for _ in range(2))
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


def test_a_convolution_factored_by_rows_gets_sanas_second_moment():
    """On gradients of rank one, the factors lose nothing."""
    grad = torch.outer(torch.arange(1.0, 5), torch.arange(1.0, 28)).view(4, 3, 3, 3)
    runs = [Run(BY_NAME["CAMEWrapper"], CPU, [grad.shape], factoring=rule) for rule in ("rows", "matrix")]
    for run in runs:
        run.params[0].grad = grad
        run.optimizer.step()
    torch.testing.assert_close(*(run.optimizer.export_state_dict()["state"][0]["exp_avg_sq"] for run in runs))
