"""Objects that the first release pickled whole. The file is ours, and is never written again."""

import pytest
import torch
from support.optimizer_cases import DATA, RELEASED, Backend, Run, assert_moved_alike


@pytest.fixture(scope="module")
def pickled():
    return torch.load(DATA / "format_1_pickled.pt", weights_only=False)


@pytest.mark.parametrize("case", RELEASED, ids=lambda case: case.name)
def test_a_pickled_optimizer_continues(case, pickled):
    optimizer, expected = pickled[case.name]
    run = Run(case, Backend("cpu"), params=optimizer.param_groups[0]["params"])
    run.optimizer = optimizer
    assert (type(optimizer), optimizer.nonfinite_count) == (case.cls, 1)
    assert_moved_alike(run.steps(2, first=2).params, expected, run.start)


def test_a_pickled_schedule_continues(pickled):
    assert [pickled["scheduler"](step) for step in (0, 1, 4, 99)] == [0, 0.25, 1, 1]
