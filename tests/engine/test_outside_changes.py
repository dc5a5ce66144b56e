"""Other code uses an optimizer's state, groups and gradients too, and users interrupt it."""

import copy
import importlib.util
import math
import runpy
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.optimizer_cases import (
    BY_NAME,
    CPU,
    FP16,
    REFERENCE,
    Run,
    assert_moved_alike,
    assert_same_bits,
    every_case,
    every_fused_backend,
    quickest,
    sampled,
    through_a_file,
    weights,
)


@every_case
def test_other_peoples_state_survives_steps_changes_and_checkpoints(case):
    run, theirs = (
        Run(case, quickest(case), [(9, 40), (7,)]),
        dict(slow_buffer=torch.ones(9, 40).bfloat16(), note="text"),
    )
    for param in run.params:
        run.optimizer.state[param].update(theirs)
    run.set_gradients(0)
    run.params[1].grad = None
    run.optimizer.step()
    run.params[0].data = run.params[0].data.clone()
    run.optimizer.step()
    for saved in (run.optimizer.state_dict(), run.optimizer.export_state_dict()):
        resumed = Run(case, quickest(case), [(9, 40), (7,)])
        resumed.optimizer.load_state_dict(through_a_file(saved))
        for state in resumed.steps(1).optimizer.state.values():
            assert state["note"] == "text"
            assert_same_bits([state["slow_buffer"]], [theirs["slow_buffer"]])


def test_timms_lookahead_pulls_the_weights_back_and_resumes():
    if (timm := importlib.util.find_spec("timm")) is None:
        pytest.skip("needs timm")
    # This one file, because the package needs torchvision.
    lookahead = runpy.run_path(str(Path(timm.origin).parent / "optim/lookahead.py"))["Lookahead"]

    def wrapped():
        run = Run(BY_NAME["CAME8BitWrapper"], CPU)
        run.optimizer = lookahead(run.optimizer, alpha=0.5, k=2)
        return run

    run, plain = wrapped().steps(3), Run(BY_NAME["CAME8BitWrapper"], CPU).steps(2)
    resumed, slow = wrapped(), plain.snapshot()[0]
    resumed.optimizer.load_state_dict(through_a_file(run.optimizer.state_dict()))
    resumed.set_weights(run.params)
    assert_same_bits(resumed.steps(1, first=3).params, run.steps(1, first=3).params)
    torch.testing.assert_close(run.snapshot()[0], (slow + plain.steps(2, first=2).snapshot()[0]) / 2)


@every_fused_backend
@pytest.mark.parametrize(
    "disguise",
    [
        lambda grad: torch._neg_view(-grad),
        lambda grad: grad.t().contiguous().t(),
        lambda grad: torch.cat([grad.new_zeros(1), grad.flatten()])[1:].view(grad.shape),
    ],
    ids=["negated", "transposed", "misaligned"],
)
def test_a_gradient_that_changes_its_form_in_mid_run(disguise, backend):
    run, plain = Run(BY_NAME["Lion"], backend).steps(1), Run(BY_NAME["Lion"], REFERENCE)
    run.set_gradients(1)
    run.params[0].grad = disguise(run.params[0].grad)
    run.optimizer.step()
    assert_moved_alike(run.steps(1, first=2).params, plain.steps(3).params, plain.start)


def test_other_peoples_entries_beside_the_parameters_survive_checkpoints():
    run, resumed = (Run(BY_NAME["Lion"], CPU).steps(1) for _ in range(2))
    run.optimizer.state["counter"] = 3
    for saved in (run.optimizer.state_dict(), run.optimizer.export_state_dict()):
        resumed.optimizer.load_state_dict(through_a_file(saved))
        assert resumed.steps(1).optimizer.state["counter"] == 3


def test_a_distributed_checkpoint_loads_into_a_plain_state_dict(tmp_path):
    run, resumed = (Run(BY_NAME["CautiousCAME"], CPU).steps(count) for count in (3, 1))
    dcp.save(run.optimizer.state_dict(), checkpoint_id=tmp_path)
    dcp.load(saved := resumed.optimizer.state_dict(), checkpoint_id=tmp_path)
    resumed.optimizer.load_state_dict(saved)
    resumed.set_weights(run.params)
    assert_same_bits(resumed.steps(1, first=3).params, run.steps(1, first=3).params)


@pytest.mark.parametrize("part", ["weight", "state"])
def test_a_tensor_that_turns_into_a_negated_view_keeps_its_meaning(part):
    run, plain = Run(BY_NAME["Lion"], CPU).steps(1), Run(BY_NAME["Lion"], REFERENCE)
    (param,) = run.params
    state = run.optimizer.state[param]
    if part == "weight":
        param.data = torch._neg_view(param.data.neg_())
    else:
        state["exp_avg"] = torch._neg_view(state["exp_avg"].neg_())
    assert_moved_alike(run.steps(2, first=1).params, plain.steps(3).params, plain.start)


@pytest.mark.parametrize("part", ["weight", "grad", "state"])
@pytest.mark.parametrize("loss", ["shrunk", "freed"])
def test_kernels_never_write_to_memory_that_a_tensor_has_lost(part, loss):
    run = Run(BY_NAME["Lion"], CPU).steps(1)
    (param,) = run.params
    tensor = dict(weight=param, grad=param.grad, state=run.optimizer.state[param]["exp_avg"])[part]
    memory = tensor.untyped_storage()
    if loss == "shrunk":
        tensor.data = tensor.data[:4]
    else:
        memory.resize_(0)
    before = memory.tolist()
    try:
        with pytest.raises(ValueError, match="shape" if loss == "shrunk" else "freed"):
            run.optimizer.step()
        assert memory.tolist() == before
    finally:
        memory.resize_(9 * 40 * 4)  # or printing it would crash


def test_state_that_becomes_narrower_at_the_same_address_is_widened_again():
    run = Run(BY_NAME["Lion"], CPU).steps(1)
    momentum = run.optimizer.state[run.params[0]]["exp_avg"]
    narrow = momentum.view(-1).view(torch.bfloat16)[: momentum.numel()].view_as(momentum)
    momentum.data = narrow.copy_(momentum.bfloat16())
    before = momentum.untyped_storage().tolist()
    assert run.steps(1).optimizer.state[run.params[0]]["exp_avg"].dtype == torch.float32
    assert momentum.untyped_storage().tolist() == before


@every_case
def test_cleared_state_starts_afresh(case):
    run, fresh = Run(case, quickest(case)).steps(2), Run(case, quickest(case))
    run.optimizer.state[run.params[0]].clear()
    run.set_weights(run.start)
    assert_same_bits(run.steps(1).params, fresh.steps(1).params)


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("CAMEWrapper", "betas", (0.9, 0.99)),
        ("CAMEWrapper", "eps", 1e-8),
        ("CAMEWrapper", "factoring", "row"),
        ("Lion", "betas", [0.9, 0.99, 0.999]),
        ("Lion", "lr", math.nan),
        ("Lion", "lr", -0.1),
        ("Lion", "lr", "1e-4"),
        ("Lion", "lr", torch.tensor(math.inf)),
        ("AdamW", "weight_decay", None),
        ("AdamW8bit", "block_size", 0),
        ("LARS", "momentum", 1.5),
        ("DoWG", "seed", {}),
    ],
)
def test_a_setting_that_turns_bad_is_named_and_changes_nothing(name, setting, value):
    run = Run(BY_NAME[name], quickest(BY_NAME[name])).steps(1)
    late = torch.ones(3)
    late.grad = torch.ones(3)
    run.optimizer.add_param_group(dict(params=[late]))
    run.optimizer.param_groups[1][setting] = value
    before = run.snapshot()
    with pytest.raises(ValueError, match=f"{name} cannot step parameter group 1. Invalid {setting}"):
        run.optimizer.step()
    assert_same_bits(run.params, before)
    assert run.optimizer.state[run.params[0]]["step"] == 1


def test_a_setting_that_is_removed_is_named():
    run = Run(BY_NAME["Lion"], CPU).steps(1)
    del run.optimizer.param_groups[0]["betas"]
    with pytest.raises(ValueError, match="'betas' is missing"):
        run.optimizer.step()


def test_settings_may_be_lists_and_tensors_that_change_in_place():
    run, plain = (Run(BY_NAME["Lion"], CPU) for _ in range(2))
    betas, decay = [0.9, 0.99], torch.tensor(0.5)
    run.optimizer.param_groups[0].update(betas=betas, weight_decay=decay, lr=np.float32(0.25))
    for step, value in enumerate([0.5, 0.25]):
        betas[0] = decay.fill_(value).item()
        plain.optimizer.param_groups[0].update(betas=(value, 0.99), weight_decay=value, lr=0.25)
        assert_same_bits(run.steps(1, first=step).params, plain.steps(1, first=step).params)


def test_a_schedule_may_end_a_rounding_error_below_zero():
    run = Run(BY_NAME["Lion"], CPU)
    run.optimizer.param_groups[0]["lr"] = -1e-20
    assert_same_bits(run.steps(1).params, run.start)


def test_a_parameter_that_leaves_is_let_go():
    run = Run(BY_NAME["Lion"], CPU, [(9, 40), (7,)])
    leaver = run.params.pop()
    run.optimizer.param_groups[0]["params"] = [*run.params, leaver]
    unheld = sys.getrefcount(leaver) - 1
    leaver.grad = torch.ones(7)
    run.steps(1).optimizer.param_groups[0]["params"].pop()
    del run.optimizer.state[leaver]
    run.steps(1)
    assert sys.getrefcount(leaver) == unheld


@pytest.mark.parametrize(
    ("name", "settings"), [("CautiousCAME", {}), ("CautiousMuon", {}), ("CAMEWrapper", dict(cautious=True))]
)
def test_a_flat_buffer_is_refused_at_every_step_but_dropping_a_groups_matrices_is_not(name, settings):
    run = Run(BY_NAME[name], REFERENCE, [(4, 4), (4,)], **settings)
    del run.optimizer.param_groups[0]["params"][0]
    run.steps(1)
    (flat,) = run.optimizer.param_groups[0]["params"] = weights([(20,)])
    flat.grad = torch.ones(20)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="DeepSpeed"):
            run.optimizer.step()
    assert torch.equal(flat, *weights([(20,)]))


def test_weights_swapped_for_a_flat_buffer_get_one_warning(recwarn):
    optimizer = BY_NAME["LARS"].cls(weights([(4, 4), (4,)]), lr=0.1, backend="reference")
    (flat,) = optimizer.param_groups[0]["params"] = weights([(20,)])
    for _ in range(2):
        flat.grad = torch.ones(20)
        optimizer.step()
    assert ["DeepSpeed" in str(warning.message) for warning in recwarn] == [True]


def interrupted_step(run, number, at_event):
    """Sends a real signal at the n-th call or return inside the step. False if there were fewer."""
    events = 0

    def count(*_):
        nonlocal events
        events += 1
        if events == at_event:
            sys.setprofile(None)
            signal.raise_signal(number)

    try:
        sys.setprofile(count)
        run.optimizer.step()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    assert events < at_event, "the interrupt was swallowed"
    return False


@sampled(name="CAME8BitWrapper", dtype=FP16, interpreted=BY_NAME)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_step_is_whole_or_has_changed_nothing(number, backend):
    shapes = [(9, 40), (7,)]
    expected = Run(BY_NAME["CAME8BitWrapper"], backend, shapes, FP16).steps(1)
    start, outcomes = copy.deepcopy(expected), set()
    after_one = expected.steps(1, first=1).snapshot()
    after_two = expected.steps(1, first=2).snapshot()
    previous = signal.signal(number, signal.default_int_handler)
    try:
        for at_event in (3, 30_000) if backend.interpreted else (*range(1, 100, 7), *range(100, 3000, 131)):
            run = copy.deepcopy(start)
            run.set_gradients(1)
            if not interrupted_step(run, number, at_event):
                break
            assert signal.getsignal(number) is signal.default_int_handler
            (steps,) = {state["step"] for state in run.optimizer.state.values()}
            outcomes.add(steps)
            assert_same_bits(run.params, after_one if steps == 2 else start.params)
            assert_same_bits(run.steps(3 - steps, first=steps).params, after_two)
    finally:
        signal.signal(number, previous)
    assert outcomes == {1, 2}
