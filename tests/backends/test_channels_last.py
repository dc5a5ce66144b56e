"""channels_last weights are fused, and get the results and the checkpoints of contiguous ones."""

import functools
import itertools

import pytest
import torch
from support.optimizer_cases import (
    BF16,
    BY_NAME,
    CPU,
    DISTINCT,
    DTYPES,
    FP32,
    FUSED,
    REFERENCE,
    Run,
    assert_moved_alike,
    assert_same_bits,
    gradient,
    sampled,
    through_a_file,
    weights,
)
from torch import Tensor

from mmopt_plugin.optimizers import report
from tools.benchmarks.reference import Cost

# 3×3 with a ragged last vector, a stem, 3-D and 1-D kernels, and 1×1 and depthwise ones, which fit both.
SHAPES = [(7, 37, 3, 3), (2, 3, 7, 7), (3, 17, 3, 3, 3), (3, 20, 4), (5, 16, 1, 1), (9, 1, 3, 3)]


def channels_last(tensor):
    return tensor.detach().movedim(1, -1).contiguous().movedim(-1, 1)


def run_of(case, backend, shapes, dtype, layout=channels_last, **settings):
    if case.name == "CAME":  # its trailing factoring has no kernel for convolutions in any layout
        settings = {"factoring": "rows", **settings}
    params = [layout(weight).requires_grad_() for weight in weights(shapes, dtype, backend.device)]
    return Run(case, backend, params=params, **settings)


def assert_like_contiguous(run, plain, backend):
    assert report.backends(run.optimizer).keys() == {backend.name}
    if backend.device == "cpu":
        assert_same_bits(run.params, plain.params)
        assert_same_bits(run.state_tensors(), plain.state_tensors())
    else:  # there the compiler chooses the order of a sum by the loads' width
        assert_moved_alike(run.params, plain.params, plain.start, 2e-2)


# With plain fp32 state, an fp32 weight is stepped in the order of its memory, which a later test covers.
REORDERED = [
    (case, dtype)
    for case, dtype in itertools.product(DISTINCT, DTYPES)
    if dtype != FP32 or case.bytes_per_parameter < 4
]


@sampled(
    "case, dtype", REORDERED, FUSED, interpreted=["CautiousMuon", "Lion", "DoWG8bit"], simulated=["Lion8bit"]
)
def test_every_class_takes_the_step_of_a_contiguous_weight(case, dtype, backend):
    shapes = SHAPES if backend == CPU else SHAPES[:1]
    plain = run_of(case, backend, shapes, dtype, Tensor.detach).steps(2)
    run = run_of(case, backend, shapes, dtype)
    strides = [param.stride() for param in run.params]
    assert_like_contiguous(run.steps(2), plain, backend)
    assert [param.stride() for param in run.params] == strides
    assert [param.grad.stride() for param in run.params] == strides
    assert_same_bits([param.grad for param in run.params], [param.grad for param in plain.params])


@pytest.mark.parametrize("threads", [1, 3])
def test_the_cpu_copies_one_weight_at_a_time_and_says_so_once(threads, request, caplog):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    shapes = [(520, 67, 3, 3), (90, 64, 5, 5), (700, 5, 3, 3), (2, 1000, 3, 3)]  # of one tile, or of several
    run, plain = (
        run_of(BY_NAME["CautiousCAME"], CPU, shapes, FP32, f) for f in (channels_last, Tensor.detach)
    )
    run.steps(1).set_gradients(1)
    with Cost() as cost:
        run.optimizer.step()
    assert_like_contiguous(run, plain.steps(2), CPU)
    assert cost.peak == 2 * run.params[0].nbytes  # the largest weight and its gradient
    assert caplog.text.count("through contiguous copies") == 1


@sampled("name", ["AdamW", "LARS32bit", "CAMEWrapper"], FUSED, interpreted=BY_NAME, simulated=["AdamW"])
def test_plain_fp32_state_keeps_the_weights_format_as_in_torch(name, backend, caplog):
    run, plain = (
        run_of(BY_NAME[name], backend, SHAPES[:3], torch.float32, each).steps(3)
        for each in (channels_last, Tensor.detach)
    )
    assert report.backends(run.optimizer).keys() == {backend.name}
    assert "contiguous copies" not in caplog.text
    assert_moved_alike(run.params, plain.params, plain.start, 1e-5)
    torch.testing.assert_close(run.state_tensors(), plain.state_tensors())
    for param in run.params:
        full = [value for value in run.optimizer.state[param].values() if getattr(value, "ndim", 0) > 1]
        assert {value.stride() for value in full} == {param.stride()}


@sampled(backends=FUSED, name="AdamW", interpreted=BY_NAME)
@pytest.mark.parametrize("layout", [channels_last, Tensor.detach], ids=["channels_last", "contiguous"])
def test_the_gradient_may_change_its_layout_from_step_to_step(layout, backend):
    run = run_of(BY_NAME["AdamW"], backend, SHAPES[:1], torch.float32, layout)
    (param,) = run.params
    for step, arrange in enumerate([channels_last, Tensor.contiguous, channels_last]):
        param.grad = arrange(gradient(param.shape, 0, step).to(backend.device))
        run.optimizer.step()
    assert_like_contiguous(run, Run(BY_NAME["AdamW"], backend, SHAPES[:1]).steps(3), backend)


@sampled("name", ["CautiousCAME", "Lion8bit"], FUSED, simulated=[])
def test_state_that_was_saved_in_the_weights_format_continues(name, backend):
    """The reference path keeps it so, and earlier releases stepped these weights there."""
    saved = run_of(BY_NAME[name], REFERENCE, SHAPES[:1], FP32).steps(2).optimizer.state_dict()
    assert not saved["state"][0]["exp_avg"].is_contiguous()
    run, plain = (run_of(BY_NAME[name], backend, SHAPES[:1], FP32, f) for f in (channels_last, Tensor.detach))
    for each in (run, plain):
        each.optimizer.load_state_dict(through_a_file(saved))
    assert_like_contiguous(run.steps(1, first=2), plain.steps(1, first=2), backend)


@pytest.mark.parametrize(("name", "dtype"), [("Lion", BF16), ("CautiousCAME", FP32)], ids=str)
def test_nothing_beside_the_weight_is_touched_and_a_bad_gradient_is_found(name, dtype):
    arena = torch.full((2, 7 * 37 * 9 + 64), torch.nan, dtype=dtype)
    param, grad = (row[32:-32].view(7, 3, 3, 37).movedim(-1, 1).fill_(1.0) for row in arena)
    run = Run(BY_NAME[name], CPU, params=[param], lr=0.1)
    param.grad = grad
    run.optimizer.step()
    assert run.optimizer.nonfinite_count == 0 and (param < 1).all()
    assert arena.isnan().sum() == 2 * 64
    grad[3, 20, 1, 2], before = torch.inf, param.clone()
    with pytest.warns(match="gradient"):
        run.optimizer.step()
    assert run.optimizer.nonfinite_count == 1 and param[3, 20, 1, 2] == before[3, 20, 1, 2]


def test_other_layouts_take_the_reference_path_and_say_so(caplog):
    run = run_of(BY_NAME["Lion"], CPU, SHAPES[:1], torch.float32, lambda w: w.detach().transpose(0, 1)).steps(
        1
    )
    assert report.backends(run.optimizer).keys() == {"reference"}
    assert "neither contiguous nor channels_last" in caplog.text
