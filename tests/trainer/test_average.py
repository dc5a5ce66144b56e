"""The moving average, against its equations over the checkpoints' weights."""

import math

import pytest
import torch
from support.training import SHORT, assert_same_run, checkpoint, fork, train


@pytest.mark.parametrize(("every", "updates"), [(1, range(1, 8)), (3, [1, 3, 6, 7])])
def test_fewer_updates_have_the_matching_rate_and_resume_exactly(every, updates, tmp_path):
    options = {**SHORT, "max_steps": 7, "save_model_steps": 1, "ema_rate": 0.3, "ema_every": every}
    options |= {"model.num_layers": 1, "gradient_accumulation_steps": 1}
    train(whole := tmp_path / "whole", options)
    name, expected, last = "proj_out.weight", None, 0
    for step in updates:
        weight = checkpoint(whole, step)["state_dict"][name].double()
        rate = math.prod(min(0.3, (1 + t) / (10 + t)) for t in range(last, step))
        expected, last = rate * expected + (1 - rate) * weight if last else weight, step
    torch.testing.assert_close(
        checkpoint(whole, 7)["ema_state_dict"][name], expected.float(), rtol=0, atol=1e-7
    )

    train(fork(whole, 5, tmp_path / "resumed"), options, "--resume")
    assert_same_run(whole, tmp_path / "resumed", 7)
