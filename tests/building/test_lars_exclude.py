"""``lars_exclude``, the field by which OpenMMLab's configs exempt norms and biases from LARS."""

import copy

import pytest
import torch
from torch import nn

from mmopt_plugin import LARS, LARS8bit, PytorchLARS


@pytest.mark.parametrize("backend", ["reference", pytest.param("auto", marks=pytest.mark.slow)])
@pytest.mark.parametrize("cls", [LARS, LARS8bit, PytorchLARS])
def test_an_excluded_group_steps_like_sgd_and_the_others_are_capped(cls, backend):
    torch.manual_seed(0)
    ours = nn.Linear(4, 4)
    theirs, start = copy.deepcopy(ours), ours.weight.detach().clone()
    settings = dict(lr=0.5, momentum=0.9, weight_decay=0.1)
    groups = [dict(params=[ours.weight]), dict(params=[ours.bias], lars_exclude=True)]
    optimizers = cls(groups, backend=backend, **settings), torch.optim.SGD([theirs.bias], **settings)
    for step in range(3):
        ours.weight.grad, ours.bias.grad = torch.randn(4, 4), torch.randn(4)
        theirs.bias.grad = ours.bias.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
        if step == 0:
            torch.testing.assert_close((ours.weight - start).norm(), 0.5 * 0.02 * start.norm())
    torch.testing.assert_close(ours.bias, theirs.bias)
    assert "lars_exclude" not in optimizers[0].state_dict()["param_groups"][0]
