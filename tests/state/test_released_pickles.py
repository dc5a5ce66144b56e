"""Objects that the first release pickled whole. The file is ours, and is never written again."""

import pytest
import torch
from support.optimizer_cases import BF16, DATA, RELEASED, WITHOUT_TRITON, Run, assert_moved_alike, sampled


@pytest.fixture
def pickled():
    return torch.load(DATA / "format_1_pickled.pt", weights_only=False)


@sampled("case", RELEASED, WITHOUT_TRITON, dtype=BF16)
def test_a_pickled_optimizer_continues(case, backend, pickled):
    optimizer, expected = pickled[case.name]
    run = Run(case, backend, params=optimizer.param_groups[0]["params"])
    run.optimizer, optimizer.param_groups[0]["backend"] = optimizer, backend.name
    assert (type(optimizer), optimizer.nonfinite_count) == (case.cls, 1)
    assert_moved_alike(run.steps(2, first=2).params, expected, run.start)


def test_a_pickled_schedule_continues(pickled):
    assert [pickled["scheduler"](step) for step in (0, 1, 4, 99)] == [0, 0.25, 1, 1]
