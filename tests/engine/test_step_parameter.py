"""Any tensor can be stepped at any time, with a plain step's bits."""

import math

import pytest
import torch
from support.optimizer_cases import (
    BF16,
    BY_NAME,
    CASES,
    CPU,
    REFERENCE,
    WITHOUT_TRITON,
    Run,
    assert_same_bits,
    sampled,
    weights,
)

from mmopt_plugin import Lion


@sampled("case", CASES, WITHOUT_TRITON, dtype=BF16)
def test_single_steps_in_any_order_equal_a_plain_step(case, backend):
    """On tensors of several tiles and threads, under both conventions, and between plain steps."""
    shapes = [(1100, 130), (7,), (0, 3), (140_001,), (4, 3, 3, 3)]
    single, plain = (Run(case, backend, shapes, torch.bfloat16) for _ in range(2))
    (group,) = single.optimizer.param_groups
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        single.set_gradients(0)
        for index, param in reversed(list(enumerate(single.params))):
            single.optimizer.step_parameter(param, group, index)
        single.steps(1, first=1).set_gradients(2)
        for param in single.params:
            single.optimizer.step_param(param, group)
        plain.steps(3)
    finally:
        torch.set_num_threads(threads)
    assert_same_bits(single.params, plain.params)
    assert_same_bits(single.state_tensors(), plain.state_tensors())
    assert {state["step"] for state in single.optimizer.state.values()} == {3}


def test_a_single_step_needs_a_parameter_of_the_optimizer_and_a_gradient():
    run = Run(BY_NAME["Lion"], CPU)
    run.optimizer.step_parameter(run.params[0])
    assert not run.optimizer.state
    with pytest.raises(ValueError, match="does not hold this parameter"):
        run.optimizer.step_parameter(torch.ones(3))


def test_a_group_kept_from_before_a_load_does_not_freeze_the_schedule(caplog):
    param = torch.zeros(3)
    param.grad = torch.ones(3)
    optimizer = Lion([param], lr=1.0)
    (stale,) = optimizer.param_groups
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["lr"] = 0.25
    optimizer.step_parameter(param, stale, 0)
    assert param.tolist() == [-0.25] * 3 and "param_groups" in caplog.text


def test_single_steps_count_and_report_bad_gradients():
    run = Run(BY_NAME["CAMEWrapper"], CPU, [(9, 40), (7,)])
    run.set_gradients(0)
    run.params[0].grad[0, 0] = math.nan
    with pytest.warns(RuntimeWarning, match="non-finite"):
        for param in run.params:
            run.optimizer.step_parameter(param)
    assert run.optimizer.nonfinite_count == 1


def test_an_optimizer_for_each_parameter_is_pointed_to_these_methods(caplog):
    class Fresh(Lion):  # it is said once for each class
        pass

    optimizers = [Fresh([param]) for param in weights([(3,)] * 3, torch.bfloat16)]
    for optimizer in optimizers:
        (param,) = optimizer.param_groups[0]["params"]
        param.grad = torch.ones_like(param)
        optimizer.step()
    assert sum("step_in_backward" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("name", ["CautiousCAME", "AdamW"])
def test_bias_corrections_have_the_same_bits_for_one_weight_and_for_many(name):
    single, plain = (Run(BY_NAME[name], REFERENCE, [(3, 4), (7,)] * 8, torch.float64) for _ in range(2))
    for step in range(30):
        single.set_gradients(step)
        for param in single.params:
            single.optimizer.step_parameter(param)
    assert_same_bits(single.params, plain.steps(30).params)


def test_single_steps_make_one_step_size_after_weights_are_unfrozen():
    run = Run(BY_NAME["DoWG"], REFERENCE, [(7,)] * 3)
    for step, trained in enumerate([1, 3, 3]):
        run.set_gradients(step)
        for index, param in enumerate(run.params):
            param.requires_grad_(index < trained)
        for param in run.params[:trained]:
            run.optimizer.step_parameter(param)
    assert len(run.optimizer.step_sizes) == 3
