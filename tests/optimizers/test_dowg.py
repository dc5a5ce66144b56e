"""DoWG is judged by the loss that it reaches."""

import itertools

import pytest
import torch
from support.optimizer_cases import (
    BF16,
    BY_NAME,
    FP32,
    FUSED,
    REFERENCE,
    Run,
    noise,
    sampled,
)

from mmopt_plugin import DoWG

SHAPE = (16, 16)


def least_squares(name, backend, dtype, problems, steps):
    """Each (start, loss scale) is a tensor, and so a run, of its own. Returns final / first loss."""
    design = (noise((64, 16), 1) / 8).to(backend.device)
    solution = noise(SHAPE, 2).to(backend.device, dtype).float()
    params = [start.to(backend.device, dtype, copy=True) for start, _ in problems]
    scales = torch.tensor([scale for _, scale in problems], device=backend.device)[:, None, None]
    quantise = dict(min_8bit_size=0) if name == "DoWG8bit" else {}
    optimizer = BY_NAME[name].cls(params, backend=backend.name, **quantise)

    def residuals():
        return design @ (torch.stack(params).float() - solution)

    first = residuals().square().sum((1, 2))
    for _ in range(steps):
        for param, grad in zip(params, (scales * design.T @ residuals()).to(dtype), strict=True):
            param.grad = grad
        optimizer.step()
    assert optimizer.state[params[0]]["displacement"].dtype == (torch.int8 if quantise else torch.float32)
    return residuals().square().sum((1, 2)) / first


@sampled(
    "name, dtype", itertools.product(["DoWG", "DoWG8bit"], [FP32, BF16]), FUSED, interpreted=[], simulated=[]
)
def test_solves_least_squares_from_any_start_at_any_scale(name, dtype, backend):
    starts = [torch.ones(SHAPE), *(noise(SHAPE, 10 + seed) for seed in range(20))]
    problems = [(start, scale) for start in starts for scale in (1e-4, 1e-3, 1e-2, 1e-1, 1.0)]
    assert least_squares(name, backend, dtype, problems, steps=300).max() < 1e-3


@sampled("name", ["DoWG", "DoWG8bit"], dtype=BF16, interpreted=["DoWG8bit"], simulated=[])
def test_every_back_end_solves_the_hardest_of_those(name, backend):
    assert least_squares(name, backend, torch.bfloat16, [(torch.ones(SHAPE), 1e-4)], steps=150) < 1e-3


@sampled(name="DoWG", interpreted=["DoWG"])
def test_step_length_is_r_whatever_the_gradients_scale(backend):
    """r² · ‖g‖² is 1e-54 here, which fp32 cannot hold."""
    param = torch.zeros(4, device=backend.device)
    param.grad = torch.full_like(param, 1e-15)
    DoWG([param], r_epsilon=1e-12, backend=backend.name).step()
    assert param.double().norm().item() == pytest.approx(1e-12, rel=1e-5, abs=0)


@sampled(name="DoWG", interpreted=["DoWG"])
def test_step_sizes_are_the_mean_over_tensors(backend):
    run = Run(BY_NAME["DoWG"], backend, [(4, 4), (5,)], clip=None)
    assert (run.optimizer.step_sizes, run.optimizer.step_dx) == ([], 0.0)
    run.steps(1)
    expected = sum(0.5 / param.grad.norm().item() for param in run.params) / 2
    assert run.optimizer.step_sizes == [pytest.approx(expected)]
    first, second = run.steps(1, first=1).optimizer.step_sizes
    assert run.optimizer.step_dx == second - first != 0


def test_step_sizes_are_bounded():
    run = Run(BY_NAME["DoWG"], REFERENCE, [(2,)], lr=0.0).steps(1005)
    assert len(run.optimizer.step_sizes) == 1000
