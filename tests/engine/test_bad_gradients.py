"""A bad gradient costs one update, and never reaches weights or state."""

import math

import pytest
import torch
from support.optimizer_cases import (
    BY_NAME,
    CASES,
    CPU,
    ONE_OF_EACH,
    REFERENCE,
    REPRESENTATIVE,
    Backend,
    Run,
    assert_moved_alike,
    assert_same_bits,
    every_case,
    sampled,
    weights,
)

BAD = [math.nan, math.inf, -math.inf, 1e20]


def step_and_expect_a_warning(run):
    if run.params[0].is_cuda:  # there it comes with a later step, as the next test shows
        run.optimizer.step()
        return
    with pytest.warns(RuntimeWarning, match="non-finite gradient"):
        run.optimizer.step()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["reference", "triton"])
def test_a_gpus_warning_arrives_with_the_next_step_after_the_device_is_done(name):
    run = Run(BY_NAME["Lion"], Backend(name, "cuda")).steps(1)
    run.set_gradients(1)
    run.params[0].grad[0, 5] = math.nan
    with pytest.warns(RuntimeWarning, match="non-finite gradient.* 1 so far"):
        torch.cuda.synchronize()
        run.optimizer.step()
        torch.cuda.synchronize()
        run.steps(1, first=2)


@pytest.mark.filterwarnings("ignore:.*non-finite gradient")
@sampled("case", CASES, interpreted=ONE_OF_EACH)
def test_one_bad_element_is_skipped_counted_and_survived(case, backend):
    """A matrix per kind of bad value, a vector, and a last matrix whose gradient is good."""
    run = Run(case, backend, [(9, 40)] * len(BAD) + [(7,), (9, 40)]).steps(1)
    before, state = run.snapshot(), run.state_tensors()
    run.set_gradients(1)
    for param, value in zip(run.params, [*BAD, 1e20], strict=False):
        param.grad.view(-1)[5] = value
    step_and_expect_a_warning(run)

    assert run.optimizer.nonfinite_count == 5
    assert {each["step"] for each in run.optimizer.state.values()} == {2}
    *hit, spared = [(now != then).flatten() for now, then in zip(run.snapshot(), before, strict=True)]
    assert spared.all()
    if case.skips_whole_tensors:
        assert not any(moved.any() for moved in hit)
        unchanged = {key: value for key, value in run.state_tensors().items() if key[0] < 5}
        assert_same_bits(unchanged, {key: state[key] for key in unchanged})
    else:
        assert all((~moved).nonzero().tolist() == [[5]] for moved in hit)
        assert run.state_tensors()[4, "exp_avg"][5] == state[4, "exp_avg"][5]

    before = run.snapshot()
    run.steps(1, first=2)
    assert all((now != then).all() for now, then in zip(run.snapshot(), before, strict=True))
    assert all(tensor.isfinite().all() for tensor in [*run.params, *run.state_tensors().values()])
    assert run.optimizer.nonfinite_count == 5


@pytest.mark.filterwarnings("ignore:.*non-finite gradient")
@sampled(
    "name, options",
    [
        ("CAMEWrapper", {}),
        ("CAME", dict(ams_bound=True)),
        ("DoWG", {}),
        ("LARS32bit", {}),
        ("LARS32bit", dict(percentile_clipping=30)),
    ],
    interpreted=BY_NAME,
)
def test_a_first_step_whose_sums_overflow_leaves_no_trace(name, options, backend):
    skipped, clean = (Run(BY_NAME[name], each, [(9, 40)], **options) for each in (backend, REFERENCE))
    skipped.params[0].grad = torch.full_like(skipped.params[0], 1e19)  # its square is finite
    skipped.optimizer.step()
    assert skipped.optimizer.nonfinite_count == 1
    assert_moved_alike(skipped.steps(2).params, clean.steps(2).params, clean.start)


@every_case
def test_float64_skips_the_same_gradients(case):
    run = Run(case, REFERENCE, [(9, 40), (7,), (4, 3, 3, 3)], torch.float64)
    for param in run.params:
        param.grad = torch.full_like(param, 1e20)
    step_and_expect_a_warning(run)
    assert_same_bits(run.params, run.start)


def test_the_warning_is_rate_limited(recwarn):
    run = Run(BY_NAME["Lion"], CPU)
    run.params[0].grad = torch.full_like(run.params[0], math.nan)
    for _ in range(150):
        run.optimizer.step()
    assert (len(recwarn), run.optimizer.nonfinite_count) == (2, 150)


@sampled("case", CASES, interpreted=[], simulated=REPRESENTATIVE)
def test_grad_scaler(case, backend):
    scaled, plain = (Run(case, backend) for _ in range(2))
    scaler = torch.amp.GradScaler(backend.device, init_scale=1024.0)
    (target,) = weights([(9, 40)], device=backend.device)
    for factor in (1.0, math.inf, 1.0):
        scaled.optimizer.zero_grad()
        scaler.scale(factor * (scaled.params[0] + target).square().mean()).backward()
        scaler.step(scaled.optimizer)
        scaler.update()
        if factor == 1.0:
            plain.optimizer.zero_grad()
            (plain.params[0] + target).square().mean().backward()
            plain.optimizer.step()
    assert_same_bits(scaled.params, plain.params)
    assert scaler.get_scale() == 512


@pytest.mark.filterwarnings("ignore:.*non-finite gradient")
def test_only_a_good_gradient_ends_a_weights_bad_ones_in_a_row():
    run = Run(BY_NAME["Lion"], REFERENCE, [(3,), (3,)])
    counts = []
    for values in [(math.nan, 1), (None, 1), (None, math.nan), (math.nan, 1), (1, 1), (math.nan, None)]:
        for param, value in zip(run.params, values, strict=True):
            param.grad = None if value is None else torch.full_like(param, value)
        run.optimizer.step()
        counts.append(run.optimizer._history().nonfinite.in_a_row())
    assert counts == [{0: 1}, {}, {1: 1}, {0: 2}, {}, {0: 1}]
