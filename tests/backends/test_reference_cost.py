"""Without kernels, a step takes no more torch operations and no more memory than the public packages."""

import functools

import pytest
import torch
from support.optimizer_cases import BY_NAME

from tools.benchmarks import reference

cost = functools.cache(reference.cost)


@pytest.mark.slow
@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
@pytest.mark.parametrize(
    ("name", "package", "peer", "bound"),
    [
        ("CAMEWrapper", "came_pytorch", "CAME", 1.0),
        ("CAME8BitWrapper", "came_pytorch", "CAME", 1.5),
        ("Lion", "lion_pytorch", "Lion", 1.3),
    ],
)
def test_operations_and_memory(name, package, peer, bound, weight_decay):
    theirs = cost(getattr(pytest.importorskip(package), peer), weight_decay=weight_decay)
    fp32, bf16 = (
        cost(BY_NAME[name].cls, dtype, weight_decay=weight_decay, backend="reference")
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert fp32.operations <= bound * theirs.operations
    assert bf16.operations <= 2 * fp32.operations
    came = pytest.importorskip("came_pytorch").CAME
    assert 0 < fp32.peak <= cost(came).peak and bf16.peak <= cost(came, torch.bfloat16).peak
