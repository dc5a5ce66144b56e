"""Any tensor can be stepped at any time, also inside the backward pass, with a plain step's bits."""

import copy
import doctest
import math

import pytest
import torch
from support.optimizer_cases import (
    BY_NAME,
    DTYPES,
    REFERENCE,
    Backend,
    Run,
    assert_same_bits,
    every_backend,
    every_case,
    noise,
    weights,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from mmopt_plugin import Lion, step_in_backward
from mmopt_plugin.engine.in_backward import _active

CPU = Backend("cpu")


class Network(nn.Module):
    """Its embedding is its head, and its middle is checkpointed."""

    def __init__(self, reentrant=False, shared_middle=False):
        super().__init__()
        self.table, self.middle, self.bias = (
            nn.Parameter(0.3 * noise(s, 1)) for s in [(9, 12), (12, 12), (12,)]
        )
        self.reentrant, self.passes = reentrant, 1 + shared_middle

    def forward(self, step=0):
        hidden = self.table[(torch.arange(5) + step) % 9]
        for _ in range(self.passes):
            hidden = checkpoint(
                lambda x: (x @ self.middle + self.bias).tanh(), hidden, use_reentrant=self.reentrant
            )
        return (hidden @ self.table.T).float().square().mean()


def train(case, backend, dtype, *, in_backward, steps=2, **options):
    model = Network(**options).to(backend.device, dtype)
    run = Run(case, backend, params=list(model.parameters()))
    schedule = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)
    handle = step_in_backward(run.optimizer) if in_backward else None
    for step in range(steps):
        model(step).backward()
        assert all((param.grad is None) == in_backward for param in run.params)
        run.optimizer.step()
        schedule.step()
        run.optimizer.zero_grad()
    if handle:
        handle.remove()
    return run


@pytest.fixture
def stepping():
    """A model and an optimizer that steps in its backward pass."""
    model = Network()
    optimizer = Lion(model.parameters(), lr=0.01)
    handle = step_in_backward(optimizer)
    yield model, optimizer, handle
    handle.remove()


def assert_same_run(actual, expected):
    assert_same_bits(actual.params, expected.params)
    assert_same_bits(actual.state_tensors(), expected.state_tensors())
    assert not any(torch.equal(*pair) for pair in zip(actual.snapshot(), actual.start, strict=True))


@every_case
@every_backend
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_steps_in_backward_equal_plain_steps(case, backend, dtype):
    options = dict(reentrant=dtype == torch.bfloat16, shared_middle=dtype == torch.float16)
    steps = 1 if backend.interpreted else 3
    runs = [train(case, backend, dtype, in_backward=flag, steps=steps, **options) for flag in (True, False)]
    assert_same_run(*runs)
    assert getattr(runs[0].optimizer, "step_sizes", None) == getattr(runs[1].optimizer, "step_sizes", None)


@every_case
@pytest.mark.parametrize("backend", [REFERENCE, CPU], ids=["reference", "cpu"])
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


def test_each_gradient_is_freed_before_the_next_layers_exists():
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(4)))
    alive = []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: alive.append(sum(p.grad is not None for p in model.parameters()))
        )
    handle = step_in_backward(Lion(model.parameters()))
    model(torch.ones(4)).sum().backward()
    handle.remove()
    assert alive == [1] * 4


def test_remove_goes_back_to_plain_steps(stepping):
    model, optimizer, handle = stepping
    with pytest.raises(RuntimeError, match="already"):
        step_in_backward(optimizer)
    for other in set(_active) - {handle}:  # which other tests have dropped
        other.remove()
    handle.remove()
    model().backward()
    assert not optimizer.state and nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 0
    assert nn.utils.clip_grad_norm_ is nn.utils.clip_grad.clip_grad_norm_


def test_a_weight_unfrozen_later_is_stepped_and_then_hooked():
    model = Network()
    model.bias.requires_grad_(False)
    optimizer = Lion(model.parameters())
    handle = step_in_backward(optimizer)
    model.bias.requires_grad_()
    for is_hooked in (False, True):
        model().backward()
        assert (model.bias.grad is None) == is_hooked
        optimizer.step()
        optimizer.zero_grad()
    handle.remove()
    assert optimizer.state[model.bias]["step"] == 2


def test_hooks_follow_a_loaded_checkpoint(stepping):
    model, optimizer, _ = stepping
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 0.5
    optimizer.load_state_dict(saved)
    before = model.bias.detach().clone()
    model().backward()
    torch.testing.assert_close((model.bias - before).abs(), torch.full_like(before, 0.5))


def test_accumulation_is_refused_before_a_second_step(stepping):
    model, *_ = stepping
    model().backward()
    once = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="cannot be accumulated"):
        model().backward()
    assert_same_bits(model.state_dict(), once)


def test_a_weight_in_two_reentrant_checkpoints_is_refused():
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        train(BY_NAME["Lion"], CPU, torch.float32, in_backward=True, reentrant=True, shared_middle=True)


def mmengines_clipping(params, limit):
    wrapper = pytest.importorskip("mmengine.optim").OptimWrapper
    wrapper(torch.optim.SGD(params), clip_grad=dict(max_norm=limit))._clip_grad()


def mmcvs_clipping(params, limit):
    pytest.importorskip("mmcv.runner").OptimizerHook(grad_clip=dict(max_norm=limit)).clip_grads(iter(params))


@pytest.mark.parametrize(
    "clip",
    [
        lambda params, limit: nn.utils.clip_grad_norm_(params, limit),
        lambda params, limit: nn.utils.clip_grad_value_(params, limit),
        lambda params, limit: nn.utils.clip_grad.clip_grad_norm_(iter(params), limit),
        lambda params, limit: nn.utils.clip_grad_norm_([p for p in params if p.grad is not None], limit),
        mmengines_clipping,
        mmcvs_clipping,
    ],
    ids=["norm", "value", "from its module", "of those with a gradient", "mmengine", "mmcv"],
)
def test_clipping_is_refused_for_these_weights_alone(clip):
    other = torch.ones(1, requires_grad=True)
    other.grad = torch.ones(1)
    clip([other], 1.0)  # imports its host
    model = Network()
    handle = step_in_backward(Lion(model.parameters()))
    try:
        model().backward()
        with pytest.raises(RuntimeError, match="global norm"):
            clip(list(model.parameters()), 1.0)
        other.grad.fill_(9)
        clip([other], 1.0)
    finally:
        handle.remove()
    assert other.grad.item() == pytest.approx(1)


def test_measuring_the_norm_is_allowed_and_explained_once(stepping, caplog):
    model, *_ = stepping
    model().backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), math.inf) == 0
    assert nn.utils.clip_grad_norm_(parameters=model.parameters(), max_norm=math.inf) == 0
    assert sum("reads 0" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("plain_steps_before", [0, 1])
def test_a_loss_scaler_is_refused_before_any_weight_changes(plain_steps_before, stepping):
    model, optimizer, _ = stepping
    for _ in range(plain_steps_before):
        model().backward()
        optimizer.step()
    before, held = copy.deepcopy(model.state_dict()), dict(scaler=torch.amp.GradScaler("cpu"))
    with pytest.raises(RuntimeError, match="loss scaler"):
        held["scaler"].scale(model()).backward()
    assert_same_bits(model.state_dict(), before)


def test_a_loss_scaled_by_hand_is_refused_at_the_scalers_step(stepping):
    model, optimizer, _ = stepping
    scaler = torch.amp.GradScaler("cpu")
    (model() * scaler.scale(torch.ones(()))).backward()
    with pytest.raises(RuntimeError, match="loss scaler"):
        scaler.step(optimizer)
    optimizer.step()


def test_another_models_scaler_is_no_obstacle(stepping):
    model, optimizer, _ = stepping
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(Network()()).backward()
    model().backward()
    assert [state["step"] for state in optimizer.state.values()] == [1] * 3


def test_two_optimizers_of_one_weight_are_refused(stepping):
    model, optimizer, _ = stepping
    second = step_in_backward(Lion(model.parameters()))
    with pytest.raises(RuntimeError, match="two optimizers"):
        model().backward()
    second.remove()
    assert not optimizer.state


def test_an_lr_that_comes_after_the_backward_pass_is_reported_once(stepping, caplog):
    model, optimizer, _ = stepping
    with pytest.warns(UserWarning, match="one step late"):
        for lr in (0.1, 0.2):
            model().backward()
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
    assert caplog.text.count("one step late") == 1


@pytest.mark.parametrize("name", ["CautiousCAME", "AdamW"])
def test_bias_corrections_have_the_same_bits_for_one_weight_and_for_many(name):
    single, plain = (Run(BY_NAME[name], REFERENCE, [(3, 4), (7,)] * 8, torch.float64) for _ in range(2))
    for step in range(30):
        single.set_gradients(step)
        for param in single.params:
            single.optimizer.step_parameter(param)
    assert_same_bits(single.params, plain.steps(30).params)


def test_single_steps_make_one_step_size_after_weights_are_unfrozen():
    run = Run(BY_NAME["DoWG"], CPU, [(7,)] * 3)
    for step, trained in enumerate([1, 3, 3]):
        run.set_gradients(step)
        for index, param in enumerate(run.params):
            param.requires_grad_(index < trained)
        for param in run.params[:trained]:
            run.optimizer.step_parameter(param)
    assert len(run.optimizer.step_sizes) == 3


def test_a_disabled_scaler_is_no_obstacle(stepping):
    model, optimizer, _ = stepping
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    scaler.scale(model()).backward()
    scaler.step(optimizer)
    assert [state["step"] for state in optimizer.state.values()] == [1] * 3


def test_what_cannot_step_in_backward_says_why():
    (param,) = weights([(3,)])
    with pytest.raises(TypeError, match=r"mmopt_plugin\.AdamW"):
        step_in_backward(torch.optim.AdamW([param]))
    with pytest.raises(RuntimeError, match="share their memory"):
        step_in_backward(Lion([param, nn.Parameter(param.data)]))


def test_the_example_runs():
    (example,) = doctest.DocTestFinder().find(step_in_backward, globs={})
    assert doctest.DocTestRunner().run(example) == (0, 9)
