"""Small updates reach bf16 and fp16 weights, with the same random bits everywhere."""

import functools
import itertools

import pytest
import torch
from support.optimizer_cases import (
    BF16,
    BY_NAME,
    CASES,
    CPU,
    FUSED,
    HALF_DTYPES,
    REFERENCE,
    Run,
    assert_moved_alike,
    assert_same_bits,
    noise,
    sampled,
)
from torch.utils._python_dispatch import TorchDispatchMode

from mmopt_plugin import Lion, PytorchLARS

every_half_dtype = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)


def distance_from_ones(case, backend, dtype, **settings):
    param = torch.ones(80, 256, dtype=dtype, device=backend.device)
    if case.algorithm == "LARS":  # capped, an update would be 4e-7: three of fp32's own steps at 1.0
        settings.update(max_unorm=0, momentum=case.settings["momentum"])
    optimizer = case.cls([param], lr=2e-5, backend=backend.name, **settings)
    grads = [(1 + 0.1 * noise(param.shape, seed)).bfloat16().to(param) for seed in range(10)]
    for step in range(200):
        param.grad = grads[step % 10]
        optimizer.step()
    return (1 - param.double()).mean().item()


@functools.cache
def distance_in_fp64(name):
    return distance_from_ones(BY_NAME[name], REFERENCE, torch.float64)


@pytest.mark.slow
@sampled(
    "case",
    [case for case in CASES if case.algorithm != "DoWG"],
    dtype=BF16,
    interpreted=[],
    simulated=["LARS"],
)
def test_bf16_ones_move_as_far_as_in_fp64(case, backend):
    expected = distance_in_fp64(case.name)
    assert distance_from_ones(case, backend, torch.bfloat16) == pytest.approx(expected, rel=0.05)


def test_without_stochastic_rounding_they_do_not_move():
    assert distance_from_ones(BY_NAME["Lion"], CPU, torch.bfloat16, stochastic_rounding=False) == 0


def after_one_step(backend, dtype, start, change, **settings):
    """Plain SGD with lr 1/1024, whose fp32 result is exactly ``start + change``."""
    param = start.to(backend.device, dtype)
    param.grad = (-1024 * change).to(param)
    assert torch.equal(param.grad.float().cpu(), -1024 * change)
    PytorchLARS([param], lr=1 / 1024, max_unorm=0, backend=backend.name, **settings).step()
    return param.cpu()


@sampled(
    "dtype, value, gap",
    [
        (torch.bfloat16, 1.0, 2**-7),
        (torch.bfloat16, -3.0, -(2**-6)),
        (torch.float16, 1.0, 2**-10),
        (torch.float16, 2.0, -(2**-10)),
        (torch.float16, 0.0, -(2**-24)),  # subnormal
        (torch.float16, 2**-14, -(2**-24)),
    ],
    name="LARS",
    interpreted=BY_NAME,
)
def test_rounds_to_a_neighbour_without_bias(dtype, value, gap, backend):
    start = torch.full((40_000,), value)
    result = after_one_step(backend, dtype, start, torch.full_like(start, gap / 8)).double()
    assert set(result.tolist()) == {value, value + gap}
    assert (result != value).double().mean().item() == pytest.approx(1 / 8, abs=0.007)  # 4 sigma


@sampled("dtype", HALF_DTYPES, FUSED, name="LARS", interpreted=BY_NAME)
def test_back_ends_round_with_the_same_bits(dtype, backend):
    start = (noise((5000,), 0) * 10 ** (2 * noise((5000,), 1)).clamp(-7, 2)).to(dtype).float()
    change = (noise((5000,), 2) * start.abs()).to(dtype).float() / 1024
    expected = after_one_step(REFERENCE, dtype, start, change, seed=2**40 + 5)
    assert_same_bits([after_one_step(backend, dtype, start, change, seed=2**40 + 5)], [expected])
    nearest = after_one_step(backend, dtype, start, change, stochastic_rounding=False)
    assert_same_bits([nearest], [(start + change).to(dtype)])


@sampled("dtype", HALF_DTYPES, name="Lion")
def test_non_finite_weights_stay_what_they_are(dtype, backend):
    param = torch.tensor([float("nan"), float("inf"), -float("inf")] * 20, dtype=dtype, device=backend.device)
    expected, param.grad = param.clone(), torch.ones_like(param)
    Lion([param], backend=backend.name).step()
    torch.testing.assert_close(param, expected, equal_nan=True)


def test_random_bits_differ_by_seed_step_and_parameter():
    def rounded_down(seed, step, index):
        params = [torch.ones(20_000, dtype=torch.bfloat16) for _ in range(2)]
        optimizer = Lion(params, lr=2**-9, seed=seed)
        params[index].grad = torch.ones_like(params[index])
        for _ in range(step):
            params[index].fill_(1)
            optimizer.step()
        return (params[index] < 1).float()

    draws = [rounded_down(*key) for key in [(0, 1, 0), (1, 1, 0), (0, 2, 0), (0, 1, 1)]]
    correlations = torch.corrcoef(torch.stack([*draws, draws[0].roll(1)])) - torch.eye(5)
    assert correlations.abs().max() < 0.03  # 4 sigma


@sampled("case, dtype", itertools.product(CASES, HALF_DTYPES), FUSED, interpreted=BY_NAME)
@pytest.mark.usefixtures("fp32_products")
def test_replicas_agree_with_each_other_and_the_reference(case, dtype, backend):
    runs = []
    for global_seed, each in enumerate([backend, backend, REFERENCE]):
        torch.manual_seed(global_seed)
        runs.append(Run(case, each, dtype=dtype).steps(2))
    assert_same_bits(runs[0].params, runs[1].params)
    assert_moved_alike(runs[0].params, runs[2].params, runs[2].start, 2e-2)


class _WithoutShifts(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert "shift" not in str(operator)
        return operator(*args, **kwargs or {})


@every_half_dtype
def test_apples_gpus_get_the_same_bits_without_the_shift_that_torch_2_4_lacks_there(dtype, monkeypatch):
    expected = Run(BY_NAME["DoWG8bit"], REFERENCE, [(90, 400)], dtype).steps(3)
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    with _WithoutShifts():
        actual = Run(BY_NAME["DoWG8bit"], REFERENCE, [(90, 400)], dtype).steps(3)
    assert_same_bits(actual.params, expected.params)
    assert_same_bits(actual.state_tensors(), expected.state_tensors())
