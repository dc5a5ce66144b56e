"""AdamW is torch's, and its 8-bit form stays at least as close to it as bitsandbytes' does."""

import pytest
import torch
from support.optimizer_cases import (
    BY_NAME,
    REFERENCE,
    WITHOUT_TRITON,
    Run,
    assert_moved_alike,
    noise,
    sampled,
    through_a_file,
    weights,
)

from mmopt_plugin import AdamW, AdamW8bit
from mmopt_plugin.state.codes import LogCode
from mmopt_plugin.state.rounding import random_words

SHAPE = (32, 256)
in_8_bits = sampled(backends=WITHOUT_TRITON, name="AdamW8bit")


def movements(classes, gradient_at, steps, shape=SHAPE):
    params = [torch.zeros(shape) for _ in classes]
    optimizers = [cls([param], lr=1e-3, weight_decay=0.0) for cls, param in zip(classes, params, strict=True)]
    for step in range(steps):
        for param, optimizer in zip(params, optimizers, strict=True):
            param.grad = gradient_at(step)
            optimizer.step()
    return params


def dense(step):
    return 0.2 * noise(SHAPE, 0) + noise(SHAPE, step + 1)


def embedding_like(step):
    return dense(step) * (noise((SHAPE[0], 1), 10_000 + step) > 1.6)


def uneven(step):
    return dense(step) * torch.logspace(0, -5, SHAPE[1])


@sampled(backends=WITHOUT_TRITON, name="AdamW")
def test_it_follows_torch_to_rounding(backend):
    ours, theirs = movements(
        [lambda *a, **k: AdamW(*a, **k, backend=backend.name), torch.optim.AdamW], uneven, 300
    )
    assert_moved_alike([ours], [theirs], [0 * ours], 1e-5)


@in_8_bits
@pytest.mark.parametrize(("gradient_at", "bound"), [(dense, 0.01), (embedding_like, 0.015), (uneven, 0.08)])
def test_8_bits_are_closer_to_fp32_than_bitsandbytes_is(gradient_at, bound, backend):
    classes = [
        torch.optim.AdamW,
        lambda *a, **k: AdamW8bit(*a, **k, backend=backend.name),
        pytest.importorskip("bitsandbytes.optim").AdamW8bit,
    ]
    exact, ours, theirs = movements(classes, gradient_at, 300)
    for columns in (slice(None), slice(SHAPE[1] // 2)):
        errors = [
            ((moved - exact)[:, columns].norm() / exact[:, columns].norm()).item() for moved in (ours, theirs)
        ]
        assert errors[0] < min(errors[1], bound)
    assert ours.abs().max() < 1.2 * exact.abs().max()


@in_8_bits
def test_a_second_moment_that_drifts_slowly_does_not_stall(backend):
    """The first two columns hold a block's extremes still, five orders of magnitude apart."""
    param = torch.zeros(SHAPE)
    optimizer = AdamW8bit([param], backend=backend.name)
    param.grad = torch.full(SHAPE, 0.01)
    param.grad[:, :2] = torch.tensor([1.0, 1e-5])
    optimizer.step()
    saved = optimizer.export_state_dict()
    saved["state"][0]["exp_avg_sq"] = param.grad.square()
    optimizer.load_state_dict(saved)
    param.grad[:, 2:] = 0
    for _ in range(1000):
        optimizer.step()
    decayed = optimizer.export_state_dict()["state"][0]["exp_avg_sq"][:, 2:].mean().item()
    assert decayed == pytest.approx(1e-4 * 0.999**1000, rel=0.1)


def test_the_logarithmic_code():
    values = torch.cat(
        [
            torch.zeros(500, 1),
            10 ** (5 * torch.rand(1, 99, generator=torch.Generator().manual_seed(0))).expand(500, -1),
        ],
        1,
    )
    code = LogCode(64)
    decoded = code.decode(*code.encode(values, random_words(3, values)))
    assert not decoded[:, 0].any() and torch.equal(decoded.amax(1), values.amax(1))
    torch.testing.assert_close(decoded, values, rtol=0.07, atol=0)
    torch.testing.assert_close(decoded.mean(0), values[0], rtol=0.01, atol=0)


@sampled("name", ["AdamW", "AdamW8bit"], WITHOUT_TRITON)
def test_zero_and_tiny_gradients_without_eps_harm_nothing(name, backend):
    param = torch.zeros(SHAPE)
    param.grad = torch.ones(SHAPE)
    param.grad[:, 0], param.grad[0] = 0, 0
    optimizer = BY_NAME[name].cls([param], lr=0.5, eps=0.0, backend=backend.name)
    optimizer.step()
    optimizer.param_groups[0]["weight_decay"] = 0.0
    optimizer.step()
    torch.testing.assert_close(param, -param.grad)


@pytest.mark.parametrize("name", ["AdamW", "AdamW8bit"])
def test_bitsandbytes_8bit_checkpoint_continues(name):
    theirs, ours = (Run(BY_NAME[name], REFERENCE, [SHAPE, (7,)]) for _ in range(2))
    theirs.optimizer = pytest.importorskip("bitsandbytes.optim").AdamW8bit(theirs.params, lr=0.02)
    halfway = theirs.steps(20).snapshot()
    ours.set_weights(halfway)
    ours.optimizer.load_state_dict(through_a_file(theirs.optimizer.state_dict()))
    assert_moved_alike(ours.steps(1, first=20).params, theirs.steps(1, first=20).params, halfway, 2e-2)


def test_torchs_and_bitsandbytes_further_arguments(caplog):
    harmless = dict(
        fused=True, capturable=False, differentiable=False, is_paged=False, optim_bits=32, args=None
    )
    for cls in (AdamW, AdamW8bit):
        assert not cls(weights([SHAPE]), **harmless).param_groups[0].keys() & harmless.keys()
    assert not caplog.text
    AdamW(weights([SHAPE]), foreach=True)
    assert "backend='reference'" in caplog.text
    for cls, refused in [
        (AdamW8bit, dict(amsgrad=True)),
        (AdamW, dict(optim_bits=8)),
        (AdamW, dict(percentile_clipping=5)),
    ]:
        with pytest.raises(ValueError, match=f"Invalid {next(iter(refused))}"):
            cls(weights([SHAPE]), **refused)


@pytest.mark.parametrize(("cls", "bits"), [(AdamW, 8), (AdamW8bit, 32)])
def test_a_group_cannot_ask_for_the_other_class_s_bits(cls, bits):
    with pytest.raises(ValueError, match="optim_bits"):
        cls([dict(params=[torch.ones(3)], optim_bits=bits)])


@pytest.mark.parametrize("name", ["NAdam", "RAdam"])
def test_the_state_of_adams_relatives_is_refused(name):
    param = torch.ones(3)
    param.grad = torch.ones(3)
    theirs = getattr(torch.optim, name)([param])
    theirs.step()
    with pytest.raises(ValueError, match=f"another algorithm: {name}"):
        AdamW([param]).load_state_dict(theirs.state_dict())
