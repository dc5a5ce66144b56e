"""Stepping in the backward pass, as one ``optim_wrapper`` type."""

import pytest
import torch
from mmengine.optim import build_optim_wrapper
from support import toy

from mmopt_plugin import ConfigError

WRAPPER = "StepInBackwardOptimWrapper"


@pytest.mark.parametrize("constructor", ["ParamwiseConstructor", "DefaultOptimWrapperConstructor"])
def test_a_runner_trains_to_the_same_bits(tmp_path, constructor):
    def trained(wrapper_type):
        wrapper = toy.wrapper(
            dict(type="CautiousCAME", lr=0.01, weight_decay=0.1), type=wrapper_type, constructor=constructor
        )
        schedule = [dict(type="LinearLR", start_factor=0.1, by_epoch=False, end=6)]
        return toy.train(
            toy.settings(tmp_path / wrapper_type, epochs=2, optim_wrapper=wrapper, param_scheduler=schedule)
        )

    in_backward, plain = trained(WRAPPER), trained("OptimWrapper")
    toy.assert_same_weights(in_backward.model, plain.model)
    assert in_backward.record.losses[-1] < in_backward.record.losses[0]


def test_only_its_own_backward_pass_steps():
    model, batch = toy.ToyRegressor(), toy.ToyData()[:]
    wrapper = build_optim_wrapper(model, dict(type=WRAPPER, optimizer=dict(type="Lion")))
    model(**batch)["loss"].backward()
    toy.assert_same_weights(model, toy.ToyRegressor())
    wrapper.zero_grad()
    wrapper.backward(model(**batch)["loss"])
    assert model.head.weight.grad is None and not torch.equal(
        model.head.weight, toy.ToyRegressor().head.weight
    )


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        (dict(accumulative_counts=2), "accumulative_counts=1"),
        (dict(clip_grad=dict(max_norm=1)), "global norm.*clip_grad=None"),
        (dict(optimizer=dict(type="AdamW")), r"mmopt_plugin\.AdamW"),
    ],
)
def test_what_it_cannot_do_is_refused_with_the_cure(settings, cure):
    with pytest.raises(ConfigError, match=cure):
        build_optim_wrapper(toy.ToyRegressor(), {"type": WRAPPER, "optimizer": dict(type="Lion"), **settings})
