"""Stepping inside the backward pass gives a plain step's bits, or an error that says why not."""

import copy
import doctest
import faulthandler
import gc
import itertools
import math
import random
import signal
import weakref

import pytest
import torch
from support.one_process import group_of_one
from support.optimizer_cases import (
    BY_NAME,
    CASES,
    CPU,
    DTYPES,
    Backend,
    Run,
    assert_same_bits,
    noise,
    sampled,
    weights,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import mmopt_plugin
from mmopt_plugin import Lion, step_in_backward
from mmopt_plugin.engine.bucket import Bucket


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
    handle = step_in_backward(run.optimizer, max_grad_norm=None) if in_backward else None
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
    handle = step_in_backward(optimizer, max_grad_norm=None)
    yield model, optimizer, handle
    handle.remove()


def assert_same_run(actual, expected):
    assert_same_bits(actual.params, expected.params)
    assert_same_bits(actual.state_tensors(), expected.state_tensors())
    assert not any(torch.equal(*pair) for pair in zip(actual.snapshot(), actual.start, strict=True))


@sampled("case, dtype", itertools.product(CASES, DTYPES), simulated=["AdamW", "Lion", "DoWG", "LARS"])
def test_steps_in_backward_equal_plain_steps(case, backend, dtype):
    options = dict(reentrant=dtype == torch.bfloat16, shared_middle=dtype == torch.float16)
    steps = 1 if backend.interpreted else 3
    runs = [train(case, backend, dtype, in_backward=flag, steps=steps, **options) for flag in (True, False)]
    assert_same_run(*runs)
    assert getattr(runs[0].optimizer, "step_sizes", None) == getattr(runs[1].optimizer, "step_sizes", None)


def deep_network(layers=12, width=512, device="cpu"):
    """Each weight has 1 MiB, so three fill a bucket."""
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers))).to(device)


def deep_loss(model, step=0):
    return model(noise((2, 512), step).to(model[0].weight)).square().mean()


def steps_of(optimizer):
    return [optimizer.state[p].get("step", 0) for group in optimizer.param_groups for p in group["params"]]


@pytest.mark.parametrize(("layers", "bucket"), [(13, 3), (125, 5)], ids=["3 MiB", "4% of the model"])
def test_gradients_wait_until_they_fill_a_bucket_and_none_outlasts_backward(layers, bucket):
    model, alive = deep_network(layers), []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: alive.append(sum(p.grad is not None for p in model.parameters()))
        )
    step_in_backward(optimizer := Lion(model.parameters()), max_grad_norm=None)
    deep_loss(model).backward()
    assert alive == [1 + number % bucket for number in range(layers)]
    assert steps_of(optimizer) == [1] * layers and all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("micro_batches", [1, 3])
def test_buckets_and_accumulation_keep_a_plain_steps_bits(micro_batches, device):
    """The second step is one micro-batch short, as at the end of an epoch."""
    runs = []
    for in_backward in (True, False):
        model = deep_network(4, device=device)
        runs.append(run := Run(BY_NAME["CautiousCAME"], Backend("auto"), params=list(model.parameters())))
        if in_backward:
            step_in_backward(run.optimizer, accumulation_steps=micro_batches, max_grad_norm=None)
        for count in (micro_batches, max(micro_batches - 1, 1), micro_batches):
            for number in range(1, count + 1):
                deep_loss(model, number).backward()
                assert (model[0].weight.grad is None) == (in_backward and number == micro_batches)
            run.optimizer.step()
            run.optimizer.zero_grad()
    assert_same_run(*runs)


@pytest.mark.parametrize("owner", ["optimizer", "model", "optimizer, in place"])
def test_zero_grad_starts_an_accumulation_again(owner):
    model = Network()
    step_in_backward(optimizer := Lion(model.parameters()), accumulation_steps=2, max_grad_norm=None)
    model().backward()
    (model if owner == "model" else optimizer).zero_grad(set_to_none="in place" not in owner)
    for steps in (0, 1):
        model().backward()
        assert steps_of(optimizer) == [steps] * 3


@pytest.mark.parametrize("owner", ["optimizer", "model"])
@pytest.mark.parametrize("layer", [3, 4, 10], ids=["two wait", "none waits", "none has stepped"])
def test_training_goes_on_after_an_error_in_backward(layer, owner, caplog):
    def run_out_of_memory(*_):
        raise torch.cuda.OutOfMemoryError

    model = deep_network(14)
    step_in_backward(optimizer := Lion(model.parameters()), max_grad_norm=1.0)
    with model[layer + 1].register_forward_hook(lambda _, __, y: y.register_hook(run_out_of_memory) and None):
        loss = deep_loss(model)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        loss.backward()
    (model if owner == "model" else optimizer).zero_grad()
    before = steps_of(optimizer)
    deep_loss(model).backward()
    assert steps_of(optimizer) == [steps + 1 for steps in before]
    optimizer.step()
    assert caplog.text.count("keep their update") == any(before)


def test_training_goes_on_after_an_error_in_the_last_buckets_step(stepping):
    model, optimizer, _ = stepping
    optimizer.param_groups[0]["lr"] = -1.0
    with pytest.raises(ValueError, match="lr"):
        model().backward()
    optimizer.param_groups[0]["lr"] = 0.01
    optimizer.zero_grad()
    model().backward()
    optimizer.step()
    assert steps_of(optimizer) == [1, 1, 1]


def test_zero_grad_cannot_take_back_a_whole_backward_pass(stepping):
    model, optimizer, _ = stepping
    model().backward()
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="skip its backward"):
        model().backward()


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_generators_loss_is_refused_although_the_discriminator_has_an_unused_weight(reentrant):
    model, unused = nn.Linear(4, 4), nn.Parameter(torch.ones(3))
    step_in_backward(optimizer := Lion([*model.parameters(), unused]), max_grad_norm=None)
    inputs = torch.ones(4, requires_grad=True)

    def backward():
        (
            model(inputs) if reentrant is None else checkpoint(model, inputs, use_reentrant=reentrant)
        ).sum().backward()

    backward()
    optimizer.step()
    backward()  # the generator's
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="another gradient"):
        backward()
    assert steps_of(optimizer) == [2, 2, 0]


def test_training_goes_on_after_an_error_between_reentrant_checkpoints():
    def backward(fails):
        hidden = checkpoint(model[0], torch.ones(2, 512, requires_grad=True), use_reentrant=True)
        hidden.register_hook(lambda grad: 1 / 0 if fails else grad)
        checkpoint(model[1:], hidden, use_reentrant=True).sum().backward()

    model = deep_network(4)
    step_in_backward(optimizer := Lion(model.parameters()), max_grad_norm=None)
    with pytest.raises(ZeroDivisionError):
        backward(fails=True)
    optimizer.zero_grad()
    backward(fails=False)
    assert steps_of(optimizer) == [1, 2, 2, 2]


def test_a_discarded_pass_is_refused_although_the_next_reaches_other_weights():
    first, second = weights([(3,), (3,)])
    step_in_backward(optimizer := Lion([first, second]), max_grad_norm=None)
    first.sum().backward()
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="another gradient"):
        second.sum().backward()


def test_clipping_must_be_chosen():
    with pytest.raises(TypeError, match="max_grad_norm"):
        step_in_backward(Lion(weights([(3,)])))


def test_a_dropped_model_and_optimizer_are_freed():
    model = Network()
    handle = step_in_backward(optimizer := Lion(model.parameters()), max_grad_norm=1.0)
    model().backward()
    optimizer.step()
    alive = [weakref.ref(each) for each in (model.table, optimizer.state[model.table]["exp_avg"])]
    del model, optimizer, handle
    gc.collect()
    assert [each() for each in alive] == [None, None]


def test_a_dropped_optimizer_lets_go_of_its_model_at_once():
    model = Network()
    step_in_backward(optimizer := Lion(model.parameters()), max_grad_norm=None)
    model().backward()
    optimizer.step()
    del optimizer
    model().backward()
    assert all(param.grad is not None for param in model.parameters())


def test_remove_goes_back_to_plain_steps(stepping):
    model, optimizer, handle = stepping
    with pytest.raises(RuntimeError, match="already"):
        step_in_backward(optimizer, max_grad_norm=None)
    handle.remove()
    model().backward()
    assert not optimizer.state and nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 0


def test_a_weight_unfrozen_later_is_stepped_and_then_hooked():
    model = Network()
    model.bias.requires_grad_(False)
    optimizer = Lion(model.parameters())
    handle = step_in_backward(optimizer, max_grad_norm=None)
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


def test_nothing_is_patched_and_the_log_says_once_what_is_ruled_out(caplog):
    before = nn.utils.clip_grad_norm_, torch.amp.GradScaler.scale
    model = Network()
    step_in_backward(optimizer := Lion(model.parameters()), max_grad_norm=None)
    for _ in range(2):
        model().backward()
        optimizer.step()
    assert (nn.utils.clip_grad_norm_, torch.amp.GradScaler.scale) == before
    (message,) = caplog.messages
    assert all(words in message for words in ("max_grad_norm", "loss scaler", "accumulation", "detach"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_documented_way_to_use_a_weight_before_the_layer_that_trains_it(reentrant):
    runs = []
    for in_backward in (True, False):
        model = deep_network(8)
        runs.append(run := Run(BY_NAME["AdamW"], CPU, params=list(model.parameters())))
        if in_backward:
            step_in_backward(run.optimizer, max_grad_norm=None)
        for step in range(3):
            hidden, frozen = model[0](noise((2, 512), step)), model[-1].weight.detach().clone()
            hidden = checkpoint(lambda x, w=frozen: (x @ w).tanh(), hidden, use_reentrant=reentrant)
            model[1:](hidden).square().mean().backward()
            run.optimizer.step()
            run.optimizer.zero_grad()
    assert_same_run(*runs)


def test_a_stepped_weight_that_autograd_has_saved_is_an_error():
    model = deep_network(8)
    handle = step_in_backward(Lion(model.parameters()), max_grad_norm=None)
    loss = model[1:](model[0](noise((2, 512), 0)) @ model[-1].weight.detach()).sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    handle.remove()


def test_a_loss_scaler_is_refused_at_its_step(stepping):
    model, optimizer, _ = stepping
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model()).backward()
    with pytest.raises(RuntimeError, match="loss scaler"):
        scaler.step(optimizer)
    optimizer.step()


def test_another_models_scaler_is_no_obstacle(stepping):
    model, optimizer, _ = stepping
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(Network()()).backward()
    model().backward()
    assert [state["step"] for state in optimizer.state.values()] == [1] * 3


def test_a_newer_optimizer_takes_over_and_the_older_says_so_if_it_is_used(stepping):
    model, older, _ = stepping
    handle = step_in_backward(newer := Lion(model.parameters()), max_grad_norm=None)
    model().backward()
    newer.step()
    assert steps_of(newer) == [1] * 3 and not older.state
    with pytest.raises(RuntimeError, match="two optimizers"):
        older.step()
    handle.remove()
    model().backward()
    older.step()
    assert steps_of(older) == [1] * 3


@pytest.mark.parametrize(
    "options", [{}, dict(find_unused_parameters=True), dict(gradient_as_bucket_view=True)]
)
def test_ddp_on_one_process_gets_a_plain_steps_bits(options, caplog):
    runs = []
    with group_of_one():
        for in_backward in (True, False):
            model = nn.parallel.DistributedDataParallel(deep_network(8), **options)
            runs.append(run := Run(BY_NAME["AdamW"], CPU, params=list(model.parameters())))
            if in_backward:
                step_in_backward(run.optimizer, max_grad_norm=None)
            for step in range(3):
                model(noise((2, 512), step)).square().mean().backward()
                run.optimizer.step()
                run.optimizer.zero_grad()
    assert_same_run(*runs)
    assert caplog.text.count("Leave the model unwrapped") == 1


@pytest.fixture
def accelerate():
    library = pytest.importorskip("accelerate")
    yield library
    library.state.AcceleratorState._reset_state(reset_partial_state=True)
    library.state.GradientState._reset_state()


def test_accelerates_prepared_optimizer_brings_its_accumulation(accelerate):
    runs, accelerator = [], accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    for in_backward in (True, False):
        runs.append(run := Run(BY_NAME["AdamW"], CPU, params=list((model := Network()).parameters())))
        model, optimizer = accelerator.prepare(model, run.optimizer)
        if in_backward:
            step_in_backward(optimizer, max_grad_norm=None)
        for step in range(4):
            with accelerator.accumulate(model):
                accelerator.backward(model(step))
                assert (run.params[0].grad is None) == (in_backward and step % 2 == 1)
                optimizer.step()
                optimizer.zero_grad()
    assert_same_run(*runs)


def test_accelerates_loss_scaler_is_refused_at_once(accelerate):
    accelerate.Accelerator(cpu=True)
    scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(RuntimeError, match="loss scaler"):
        step_in_backward(
            accelerate.optimizer.AcceleratedOptimizer(Lion(weights([(3,)])), scaler=scaler),
            max_grad_norm=None,
        )


@pytest.mark.parametrize(
    "setting", [dict(max_grad_norm=0), dict(max_grad_norm=math.nan), dict(accumulation_steps=0.5)], ids=str
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=f"Invalid {next(iter(setting))}"):
        step_in_backward(Lion(weights([(3,)])), **dict(max_grad_norm=None) | setting)


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["step", "step_parameter", "in backward"])
def test_capture_in_a_cuda_graph_is_refused_before_anything_changes(how, monkeypatch):
    run = Run(BY_NAME["Lion"], Backend("reference", "cuda")).steps(1)
    (param,), before = run.params, run.snapshot()
    if how == "in backward":
        step_in_backward(run.optimizer, max_grad_norm=None)
    calls = {"step": run.optimizer.step, "step_parameter": lambda: run.optimizer.step_parameter(param)}
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        calls.get(how, param.sum().backward)()
    assert_same_bits(run.params, before)
    assert run.optimizer.state[param]["step"] == 1


def test_an_lr_that_comes_after_the_backward_pass_is_reported_once(stepping, caplog):
    model, optimizer, _ = stepping
    with pytest.warns(UserWarning, match="one step late"):
        for lr in (0.1, 0.2):
            model().backward()
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
    assert caplog.text.count("one step late") == 1


def test_a_disabled_scaler_is_no_obstacle(stepping):
    model, optimizer, _ = stepping
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    scaler.scale(model()).backward()
    scaler.step(optimizer)
    assert [state["step"] for state in optimizer.state.values()] == [1] * 3


def test_what_cannot_step_in_backward_says_why():
    (param,) = weights([(3,)])
    with pytest.raises(TypeError, match=r"mmopt_plugin\.AdamW"):
        step_in_backward(torch.optim.AdamW([param]), max_grad_norm=None)
    with pytest.raises(RuntimeError, match="share their memory"):
        step_in_backward(Lion([param, nn.Parameter(param.data)]), max_grad_norm=None)


def test_the_example_runs():
    (example,) = doctest.DocTestFinder().find(step_in_backward, globs={})
    assert doctest.DocTestRunner().run(example) == (0, 9)


def test_a_changing_set_of_experts_keeps_few_buckets(monkeypatch):
    monkeypatch.setattr("mmopt_plugin.engine.in_backward._SMALLEST_BUCKET", 20 * 4)
    experts, chance = [torch.ones(1, requires_grad=True) for _ in range(100)], random.Random(0)
    optimizer = mmopt_plugin.Lion(experts, backend="reference")
    mmopt_plugin.step_in_backward(optimizer, max_grad_norm=None)
    for _ in range(40):
        sum(chance.sample(experts, 50)).backward()
        optimizer.step()
    buckets = [
        each for each in gc.get_objects() if type(each) is Bucket and each.infos[0].param in set(experts)
    ]
    assert 0 < sum(len(bucket.infos) for bucket in buckets) <= 2 * len(experts)


@pytest.mark.skipif(not hasattr(faulthandler, "register"), reason="needs POSIX")
def test_a_step_keeps_faulthandlers_signal_handler(tmp_path):
    weight, arrived = torch.ones(4, requires_grad=True), []
    weight.grad, before = torch.ones(4), signal.signal(signal.SIGTERM, lambda *_: arrived.append(True))
    with (tmp_path / "stacks").open("w") as file:
        faulthandler.register(signal.SIGTERM, file, chain=True)
        try:
            mmopt_plugin.Lion([weight], backend="reference").step()
            signal.raise_signal(signal.SIGTERM)
        finally:
            faulthandler.unregister(signal.SIGTERM)
            signal.signal(signal.SIGTERM, before)
    assert arrived and "most recent call first" in (tmp_path / "stacks").read_text()
