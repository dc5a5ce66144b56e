"""Stepping in the backward pass, as one ``optim_wrapper`` type."""

import copy
import gc
import weakref

import pytest
import torch
from mmengine.optim import build_optim_wrapper
from support import toy

from mmopt_plugin import ConfigError

WRAPPER = "StepInBackwardOptimWrapper"


@pytest.mark.parametrize("constructor", ["ParamwiseConstructor", "DefaultOptimWrapperConstructor"])
@pytest.mark.parametrize(
    "settings", [{}, dict(accumulative_counts=3, clip_grad=dict(type="value", clip_value=0.01))], ids=str
)
def test_a_runner_trains_to_the_same_bits(tmp_path, constructor, settings):
    def trained(wrapper_type):
        optimizer = dict(type="CautiousCAME", lr=0.01, weight_decay=0.1)
        wrapper = toy.wrapper(
            optimizer, type=wrapper_type, constructor=constructor, **copy.deepcopy(settings)
        )
        schedule = [dict(type="LinearLR", start_factor=0.1, by_epoch=False, end=6)]
        return toy.train(
            toy.settings(tmp_path / wrapper_type, epochs=2, optim_wrapper=wrapper, param_scheduler=schedule)
        )

    in_backward, plain = trained(WRAPPER), trained("OptimWrapper")
    toy.assert_same_weights(in_backward.model, plain.model)
    assert in_backward.record.losses[-1] < in_backward.record.losses[0]


def test_clip_grad_clips_and_logs_the_true_norm():
    model, batch = toy.ToyRegressor(), toy.ToyData()[:]
    model(**batch)["loss"].backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
    model.zero_grad()
    before = torch.nn.utils.parameters_to_vector(model.parameters())
    descent = dict(type="PytorchLARS", lr=1.0, max_unorm=0.0, backend="reference")
    wrapper = build_optim_wrapper(model, dict(type=WRAPPER, optimizer=descent, clip_grad=dict(max_norm=0.01)))
    for _ in range(40):  # the estimate learns each weight's share
        torch.nn.utils.vector_to_parameters(before.clone(), model.parameters())
        wrapper.update_params(model(**batch)["loss"])
    assert norm > 0.1 and wrapper.message_hub.get_scalar("train/grad_norm").current() == pytest.approx(norm)
    moved = torch.nn.utils.parameters_to_vector(model.parameters()) - before
    assert moved.norm().item() == pytest.approx(0.01, rel=0.05)


def test_a_dropped_wrapper_frees_its_model():
    model = toy.ToyRegressor()
    wrapper = build_optim_wrapper(model, dict(type=WRAPPER, optimizer=dict(type="Lion")))
    wrapper.update_params(model(**toy.ToyData()[:])["loss"])
    alive = weakref.ref(model.head.weight)
    del model, wrapper
    gc.collect()
    assert alive() is None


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
        (dict(clip_grad=dict(max_norm=1, norm_type=1)), "only the 2-norm"),
        (dict(clip_grad=dict(max_norm=1, error_if_nonfinite=True)), "skipped and counted"),
        (dict(clip_grad=dict(max_norm=1, clip_value=1)), "unknown key 'clip_value'"),
        (dict(clip_grad=dict(type="value")), "clip_grad.clip_value"),
        (dict(optimizer=dict(type="AdamW")), r"mmopt_plugin\.AdamW"),
    ],
)
def test_what_it_cannot_do_is_refused_with_the_cure(settings, cure):
    with pytest.raises(ConfigError, match=cure):
        build_optim_wrapper(toy.ToyRegressor(), {"type": WRAPPER, "optimizer": dict(type="Lion"), **settings})
