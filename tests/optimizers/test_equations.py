"""Every class computes its equations: against recorded results, public packages and the textbook."""

import types

import numpy as np
import pytest
import torch
from support import textbook
from support.optimizer_cases import (
    BY_NAME,
    CASES,
    DATA,
    REFERENCE,
    REPRESENTATIVE,
    WITHOUT_TRITON,
    Backend,
    Case,
    Run,
    assert_moved_alike,
    every_backend,
    every_case,
    gradient,
    sampled,
    weights,
)

TRAJECTORIES = torch.load(DATA / "trajectories.pt", weights_only=True)
_STORAGE = ("block_size", "min_8bit_size", "optim_bits")
SHAPES = [(9, 40), (7,), (6, 15, 1, 1), (4, 3, 3, 3)]


def by_the_book(case, run, steps, **settings):
    settings = {**case.settings, **settings}
    settings = {key: value for key, value in settings.items() if key not in _STORAGE}
    if case.name == "CAME":
        settings.setdefault("factoring", "trailing")
    if case.name.startswith("CautiousCAME"):
        settings = dict(factoring="rows", bias_correction=True, cautious=True, step_limit=1) | settings
    results = []
    for index, start in enumerate(run.start):
        grads = [gradient(start.shape, index, step).double().numpy() for step in range(steps)]
        final = textbook.BY_ALGORITHM[case.algorithm](start.double().numpy(), grads, **settings)
        results.append(torch.as_tensor(np.asarray(final)))
    return results


@sampled(
    "name, recording",
    [(recorded["optimizer"], key) for key, recorded in TRAJECTORIES.items()],
    interpreted=BY_NAME,
    simulated=[],
    slow=True,
)
def test_recorded_trajectories(name, recording, backend):
    recorded = TRAJECTORIES[recording]
    params = [weight.to(backend.device, copy=True).requires_grad_() for weight in recorded["weights"]]
    optimizer = BY_NAME[name].cls(params, **recorded["kwargs"], backend=backend.name)
    for grads in zip(*recorded["grads"], strict=True):
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.to(backend.device)
        optimizer.step()
    assert_moved_alike(params, recorded["expected"], recorded["weights"])


@sampled("case", CASES, interpreted=BY_NAME.keys() - {"PytorchLARS"}, simulated=REPRESENTATIVE)
def test_any_shape_follows_the_textbook(case, backend):
    run = Run(case, backend, [(9, 41), (), (1,), (1, 1), (6, 15, 1, 1), (2, 3, 2, 3, 2)]).steps(4)
    assert_moved_alike(run.params, by_the_book(case, run, 4), run.start, case.tolerance)


@every_case
def test_float64_is_computed_in_float64(case):
    run = Run(case, Backend("auto"), [(3, 5), (7,)], torch.float64).steps(5)
    assert_moved_alike(run.params, by_the_book(case, run, 5), run.start, 1e-12)
    assert {v.dtype for (_, key), v in run.state_tensors().items() if case.name != "CAdamW"} <= {
        torch.float64
    }


OPTIONS = [
    ("CAMEWrapper", dict(factoring="trailing")),
    ("CAMEWrapper", dict(betas=[0.5, 0.6, 0.7], eps=[1e-2, 1e-1], clip_threshold=30.0)),
    ("CAME8BitWrapper", dict(factoring="trailing", block_size=5)),
    ("CAME", dict(factoring="matrix", fixed_decay=True)),
    ("CAME", dict(weight_decouple=False)),
    ("CAME", dict(ams_bound=True, betas=(0.9, 0.3, 0.9), clip_threshold=10.0)),
    ("CAMEWrapper", dict(factoring="rows")),
    ("CAMEWrapper", dict(bias_correction=True, clip_threshold=0.7)),
    ("CAMEWrapper", dict(cautious=True)),
    ("CAME", dict(bias_correction=True, cautious=True)),
    ("CAME", dict(bias_correction=True, cautious=True, ams_bound=True, factoring="rows")),
    ("CAME8BitWrapper", dict(factoring="rows", bias_correction=True)),
    ("CautiousCAME", dict(cautious=False)),
    ("CautiousCAME", dict(step_limit=0.7)),
    ("CautiousCAME", dict(step_limit=None)),
    ("CAMEWrapper", dict(step_limit=0.3)),
    ("CAME", dict(step_limit=0.3, cautious=True)),
    ("CautiousMuon", dict(cautious=False)),
    ("CautiousMuon", dict(momentum=0.5, nesterov=False, adamw_betas=(0.5, 0.6), adamw_eps=0.1)),
    ("CautiousMuon", dict(ns_steps=2, normalize_rows=False)),
    ("AdamW", dict(betas=(0.5, 0.6), eps=0.1)),
    ("AdamW", dict(cautious=True)),
    ("AdamW", dict(cautious=True, maximize=True)),
    ("AdamW", dict(amsgrad=True, betas=(0.9, 0.3))),
    ("AdamW", dict(amsgrad=True, betas=(0.9, 0.3), cautious=True)),
    ("AdamW8bit", dict(maximize=True)),
    ("Lion", dict(betas=(0.2, 0.7))),
    ("CAdamW", dict(beta=0.5)),
    ("DoWG", dict(clip=None, lr=0.5)),
    ("DoWG", dict(clip=0.1, eps=0.3)),
    ("LARS", dict(momentum=0.8, dampening=0.5, nesterov=True, max_unorm=0)),
    ("LARS", dict(dampening=0.5, max_unorm=5.0)),
    ("LARS", dict(momentum=0.5, percentile_clipping=20, max_unorm=0)),
]


@sampled("name, options", OPTIONS, interpreted=BY_NAME, simulated=["Lion", "DoWG", "CAdamW"], slow=True)
def test_each_option_does_its_job(name, options, backend):
    case = BY_NAME[name]
    run = Run(case, backend, SHAPES, **options).steps(4)
    assert_moved_alike(run.params, by_the_book(case, run, 4, **options), run.start, case.tolerance)
    with pytest.raises(AssertionError):
        assert_moved_alike(run.params, by_the_book(case, run, 4), run.start, case.tolerance)


def test_percentile_clipping_remembers_the_last_100_norms():
    grads = [torch.full((3,), 0.97**step * (1 + step % 3), dtype=torch.float64) for step in range(130)]
    settings = dict(lr=0.1, percentile_clipping=5, max_unorm=0)
    param = torch.ones(3, dtype=torch.float64)
    optimizer = BY_NAME["LARS"].cls([param], **settings)
    for param.grad in grads:
        optimizer.step()
    np.testing.assert_allclose(param, textbook.lars(np.ones(3), [g.numpy() for g in grads], **settings))


PEERS = [
    ("came_pytorch", "CAME", "CAME", dict(lr=1e-3, weight_decay=0.1, eps=(1e-8, 1e-6))),
    ("pytorch_optimizer", "CAME", "CAME", dict(lr=1e-3, weight_decay=0.01, fixed_decay=True)),
    ("torch.optim", "AdamW", "AdamW", dict(lr=1e-3, weight_decay=0.1, eps=1e-3)),
    ("torch.optim", "AdamW", "AdamW", dict(lr=1e-3, betas=(0.8, 0.5), amsgrad=True, maximize=True)),
    ("bitsandbytes.optim", "AdamW32bit", "AdamW", dict(lr=1e-3, weight_decay=0.1)),
    ("lion_pytorch", "Lion", "Lion", dict(lr=1e-3, weight_decay=0.1)),
    ("bitsandbytes.optim", "LARS32bit", "LARS32bit", dict(lr=0.1, momentum=0.9, weight_decay=0.05)),
]


@sampled("package, their_name, name, settings", PEERS, simulated=["Lion"])
def test_public_packages_agree_and_their_checkpoints_continue(package, their_name, name, settings, backend):
    case = Case(name, "", 0, settings)
    theirs = Run(case, REFERENCE, SHAPES)
    theirs.optimizer = getattr(pytest.importorskip(package), their_name)(theirs.params, **settings)
    ours = Run(case, backend, SHAPES).steps(3)
    assert_moved_alike(ours.params, theirs.steps(3).params, ours.start)

    resumed = Run(Case(name, "", 0, dict(lr=123.0)), backend, SHAPES)
    resumed.optimizer.load_state_dict(theirs.optimizer.state_dict())
    halfway = theirs.snapshot()
    resumed.set_weights(halfway)
    assert_moved_alike(resumed.steps(2, first=3).params, theirs.steps(2, first=3).params, halfway)


@pytest.mark.parametrize("backend", WITHOUT_TRITON)
def test_came_wrapper_equals_came_pytorch_on_matrices_and_vectors(backend):
    case = Case("CAMEWrapper", "CAME", 0, dict(lr=1e-3, weight_decay=0.1))
    theirs = Run(case, REFERENCE, [(1100, 130), (50,)])
    theirs.optimizer = pytest.importorskip("came_pytorch").CAME(theirs.params, **case.settings)
    ours = Run(case, backend, [(1100, 130), (50,)]).steps(20)
    assert_moved_alike(ours.params, theirs.steps(20).params, ours.start, 1e-4)


def test_ams_bound_does_not_depend_on_the_gradients_scale():
    runs = [Run(BY_NAME["CAME"], REFERENCE, SHAPES, ams_bound=True, clip_threshold=1e3) for _ in range(2)]
    for step in range(3):
        for run, scale in zip(runs, (1.0, 1e-4), strict=True):
            run.set_gradients(step)
            torch._foreach_mul_([param.grad for param in run.params], scale)
            run.optimizer.step()
    assert_moved_alike(runs[1].params, runs[0].params, runs[0].start)


@every_backend
@pytest.mark.parametrize("options", [{}, dict(eps=(0.0, 0.0)), dict(ams_bound=True)], ids=str)
@pytest.mark.parametrize("scale", [1e8, 1e-15])
def test_came_with_a_zero_row_and_column_among_extreme_gradients(scale, options, backend):
    run = Run(BY_NAME["CAME"], backend, weight_decay=0.0, **options)
    for step in range(2):
        run.set_gradients(step)
        grad = run.params[0].grad.mul_(scale)
        grad[2], grad[:, 3] = 0, 0
        run.optimizer.step()
    movement = run.snapshot()[0] - run.start[0]
    assert run.optimizer.nonfinite_count == 0
    assert movement.isfinite().all() and torch.equal(movement == 0, grad.cpu() == 0)


@sampled(name="LARS32bit", interpreted=BY_NAME)
def test_lars_moves_a_tensor_that_starts_at_zero(backend):
    run = Run(BY_NAME["LARS32bit"], backend, params=[torch.zeros(5, device=backend.device)], lr=0.1).steps(1)
    torch.testing.assert_close(run.params[0], -0.1 * run.params[0].grad)


def test_lars_args_override_the_arguments():
    args = types.SimpleNamespace(optim_bits=8, min_8bit_size=10, max_unorm=0.5)
    run = Run(BY_NAME["LARS"], REFERENCE, momentum=0.9, args=args, percentile_clipping=50).steps(1)
    group = run.optimizer.state_dict()["param_groups"][0]
    assert (group["max_unorm"], group["percentile_clipping"], "args" in group) == (0.5, 50, False)
    assert run.state_tensors()[0, "momentum_buffer"].dtype == torch.int8


@sampled(name="LARS32bit", interpreted=BY_NAME)
def test_lars_momentum_can_be_scheduled_through_zero(backend):
    ours = Run(BY_NAME["LARS32bit"], backend, max_unorm=0)
    sgd = Run(BY_NAME["LARS32bit"], REFERENCE)
    sgd.optimizer = torch.optim.SGD(sgd.params, **BY_NAME["LARS32bit"].settings)
    for step, momentum in enumerate([0, 0.9, 0.5, 0, 0.9]):
        for run in (ours, sgd):
            run.optimizer.param_groups[0]["momentum"] = momentum
            run.steps(1, first=step)
    assert_moved_alike(ours.params, sgd.params, ours.start)


@sampled(name="CAdamW", interpreted=BY_NAME)
def test_cadamw_without_eps_takes_zero_and_tiny_gradients(backend):
    (param,) = weights([(3, 8)], device=backend.device)
    start = param.detach().clone()
    optimizer = BY_NAME["CAdamW"].cls([param], lr=0.5, weight_decay=0, eps=0, backend=backend.name)
    param.grad = torch.tensor([[0.0], [1e-35], [1.0]], device=backend.device).repeat(1, 8)
    optimizer.step()
    optimizer.step()
    torch.testing.assert_close(start - param, param.grad.sign())
    assert optimizer.state[param]["exp_avg"].isfinite().all()
