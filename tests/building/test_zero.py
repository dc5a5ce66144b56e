"""ZeRO-1 on two real ranks. What each of them checks is in support/zero_ranks.py."""

import pytest
import torch
from support import zero_ranks as on_rank
from support.processes import Ranks
from support.zero_ranks import EXACT

from mmopt_plugin import build_optimizer
from mmopt_plugin.openmmlab.checkpoints.safe_load import load_checkpoint
from mmopt_plugin.optimizers import OPTIMIZERS


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as ranks:
        yield ranks


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_two_ranks_step_and_resume_as_one(name, ranks):
    assert ranks.run(on_rank.check_class, name) == [None, None]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_two_ranks_step_and_resume_as_one_in_the_kernels(dtype, ranks):
    model = on_rank.network(dtype)  # compile once, not on every rank
    on_rank.advance(model, build_optimizer(model, on_rank.config("CautiousCAME", False, "cpu")), [0])
    assert ranks.run(on_rank.check_optimizer, "CautiousCAME", dtype, "cpu") == [None, None]


def test_accelerate_saves_and_resumes(tmp_path):
    with Ranks(2) as ranks:
        assert ranks.run(on_rank.check_accelerate, tmp_path) == [None, None]
        for take_over in (False, True):
            assert ranks.run(on_rank.check_resume_before_prepare, take_over) == [None, None]


def test_a_runner_resumes_on_as_many_ranks_or_fewer(tmp_path):
    start = tmp_path / "whole/epoch_1.pth"
    for size, name, checkpoint in [
        (2, "whole", None),
        (2, "resumed on 2", start),
        (1, "resumed on 1", start),
    ]:
        with Ranks(size, in_a_group=False) as ranks:
            ranks.run(on_rank.runner, tmp_path / name, checkpoint)

    whole, same, fewer = (
        load_checkpoint(tmp_path / name / "epoch_3.pth") for name in ("whole", "resumed on 2", "resumed on 1")
    )
    assert whole["optimizer"]["param_groups"][0]["lr"] == 0.02  # both processes are counted
    assert len(whole["optimizer"]["state"]) == len(whole["state_dict"])
    for resumed, tolerance in ((same, EXACT), (fewer, {})):
        torch.testing.assert_close(resumed["state_dict"], whole["state_dict"], **tolerance)
        torch.testing.assert_close(resumed["optimizer"]["state"], whole["optimizer"]["state"], **tolerance)
