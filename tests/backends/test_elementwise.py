"""Made-up elementwise algorithms are right on every back end, or are refused when they are declared."""

from typing import NamedTuple

import pytest
import torch
from support.optimizer_cases import (
    BACKENDS,
    CPU,
    FUSED,
    REFERENCE,
    assert_moved_alike,
    every_fused_backend,
    gradient,
    weights,
)

from mmopt_plugin.backends.reference.elementwise import elementwise_rule
from mmopt_plugin.backends.rule import Elementwise
from mmopt_plugin.backends.vocabulary import ema, sqrt, where
from mmopt_plugin.engine.algorithm import Algorithm
from mmopt_plugin.optimizers import report
from mmopt_plugin.optimizers.base import FusedOptimizer
from mmopt_plugin.state.codes import HalfCode, Int8Code, LogCode
from mmopt_plugin.state.spec import StateSpec

SHAPES = [(3, 7), (5, 45)]  # neither fills its last vector, chunk or block
LR, DECAY, STEPS, BLOCK = 0.1, 0.2, 3, 20
SCALAR = StateSpec((1,), replicated=True)
# Made-up math compiles kernels that no other test shares.
CPU_KERNELS = pytest.param(CPU, id="cpu", marks=pytest.mark.slow)
every_backend = pytest.mark.parametrize(
    "backend", [CPU_KERNELS if each.id == "cpu" else each for each in BACKENDS]
)


class Hyperparameters(NamedTuple):
    lr: float
    decay: float


def train(math, codes, backend, scalars=(), initial=0.0, bad_step=None):
    """The states are called "0", "1" and so on."""

    def rule(shape, group, state):
        full = {str(number): StateSpec(shape, code, initial=initial) for number, code in enumerate(codes)}
        return elementwise_rule(math, full, dict.fromkeys(scalars, SCALAR))

    class MadeUp(FusedOptimizer):
        _algorithm = Algorithm(
            "MadeUp", rule, lambda group: Hyperparameters(0.0, DECAY), {}, ("0", "1", "2", *scalars)
        )

    params = weights(SHAPES, device=backend.device)
    optimizer = MadeUp(params, dict(lr=LR, backend=backend.name, stochastic_rounding=True, seed=0))
    for step in range(STEPS):
        for index, param in enumerate(params):
            param.grad = gradient(param.shape, index, step).to(backend.device)
        if step == bad_step:
            params[0].grad[0, 0] = torch.inf
        optimizer.step()
    return params, optimizer


def assert_follows(directions, params, tolerance=1e-5):
    """``directions`` is plain torch: it turns a weight's gradients into the direction of each step."""
    expected = [weight.detach().double() for weight in weights(SHAPES)]
    for index, p in enumerate(expected):
        for direction in directions([gradient(p.shape, index, step).double() for step in range(STEPS)]):
            p.mul_(1 - LR * DECAY).sub_(LR * direction)
    only_decayed = [weight * (1 - LR * DECAY) ** STEPS for weight in weights(SHAPES)]
    assert_moved_alike(params, expected, only_decayed, tolerance)


def _two_means(h, g, p, state, scalars, rate):
    """Neither is 0 where the gradient is: there, both are far from any value that a real element has."""
    a, b = state
    a = ema(a, where(g * g > 0, 0.5 + g * g, 1e3), 0.5)
    b = ema(b, where(g * g > 0, 1 + sqrt(g * g), 1e-4), 0.25)
    return -g * a / b, (a, b)


def _two_means_in_torch(grads, a=0.0, b=0.0):
    for g in grads:
        a, b = 0.5 * a + 0.5 * (0.5 + g**2), 0.75 * b + 0.25 * (1 + g.abs())
        yield -g * a / b


TWO_MEANS = Elementwise(_two_means)
FORMATS = {
    "fp32 before int8": (None, Int8Code(BLOCK)),
    "log8 before fp32": (LogCode(BLOCK), None),
    "fp32 before fp16": (None, HalfCode()),
    "stochastic before nearest": (Int8Code(BLOCK, stochastic=True), Int8Code(BLOCK)),
    "int8 before log8": (Int8Code(BLOCK), LogCode(BLOCK)),
}


def _marks(formats, backend):
    if backend.id != "cuda":
        return [*backend.marks, pytest.mark.slow]
    is_sampled = formats == "stochastic before nearest"
    return backend.marks if is_sampled else [*backend.marks, pytest.mark.exhaustive]


@pytest.mark.parametrize(
    ("formats", "backend"),
    [
        pytest.param(formats, *each.values, id=f"{formats}-{each.id}", marks=_marks(formats, each))
        for formats in FORMATS
        for each in FUSED
    ],
)
def test_any_two_formats_with_math_that_is_not_0_at_0(formats, backend):
    params, fused = train(TWO_MEANS, FORMATS[formats], backend)
    assert report.backends(fused).keys() == {backend.name}
    assert_follows(_two_means_in_torch, params, 1e-2)

    expected_params, reference = train(TWO_MEANS, FORMATS[formats], REFERENCE)
    assert_follows(_two_means_in_torch, expected_params, 1e-2)
    for key, expected in reference.state[expected_params[1]].items():
        actual = fused.state[params[1]][key]
        if torch.is_tensor(expected) and expected.element_size() == 1:  # a last bit may flip a rounding
            assert (actual.cpu() != expected).float().mean() < 0.02, key
        else:
            torch.testing.assert_close(actual, expected, rtol=2e-3, atol=0, check_device=False)


def test_coded_state_starts_at_its_initial_value():
    params, _ = train(TWO_MEANS, FORMATS["int8 before log8"], REFERENCE, initial=3.0)
    assert_follows(lambda grads: _two_means_in_torch(grads, 3.0, 3.0), params, 1e-2)


def _stateless(h, g, p, state, scalars, rate):
    return g, ()


def _not_0_at_0(h, g, p, state, scalars):
    return g * g + 1, g * 0 + 1, 1 / (g * g + 2)


def _normalise(h, sums, scalars):
    squares, count, inverses = sums
    return count / squares + inverses / 100, ()


NORMALISED = Elementwise(_stateless, _not_0_at_0, _normalise)


def _stand_still(h, sums, scalars):
    return sums[0] * 0, ()


@every_backend
def test_sums_hold_only_real_elements_and_no_state_is_needed(backend):
    params, _ = train(NORMALISED, [], backend)
    assert_follows(lambda gs: (g * (1 / (g**2 + 1).mean() + (0.01 / (g**2 + 2)).sum()) for g in gs), params)


@every_backend
def test_weights_decay_where_the_factor_is_0(backend):
    """This math differs from ``NORMALISED`` in ``decide`` alone, which must give it its own kernel."""
    params, _ = train(Elementwise(_stateless, _not_0_at_0, _stand_still), [], backend)
    for param, start in zip(params, weights(SHAPES), strict=True):
        torch.testing.assert_close(param.cpu(), start * (1 - LR * DECAY) ** STEPS)


@every_backend
@pytest.mark.filterwarnings("ignore:.*gradient")
def test_a_bad_gradient_is_skipped_although_decide_then_divides_0_by_0(backend):
    params, optimizer = train(NORMALISED, [], backend, bad_step=1)
    assert optimizer.nonfinite_count == 1 and params[0].isfinite().all()


def _delay_by_two(h, g, p, state, scalars, rate):
    last, before_last = state
    return before_last, (g, last)


@every_backend
def test_math_may_hand_back_its_inputs_in_other_roles(backend):
    params, _ = train(Elementwise(_delay_by_two), [None, None], backend)
    assert_follows(lambda grads: [0, 0, grads[0]], params)


def _three_sums(h, g, p, state, scalars, rate):
    a, b, c = state
    return a + b + c + g, (a + g, b + a, c + b)


def _count_steps(h, sums, scalars):
    a, b, c = scalars
    return a + b + c + 1, (a + 1, b + 2, c + 3)


@every_fused_backend
def test_more_states_or_scalars_than_the_kernels_hold_take_the_reference_path(backend, caplog):
    params, _ = train(Elementwise(_three_sums), [None] * 3, backend)
    assert_follows(lambda g: [g[0], g[0] + g[1], 2 * g[0] + g[1] + g[2]], params)
    params, _ = train(Elementwise(_stateless, _not_0_at_0, _count_steps), [], backend, scalars="abc")
    assert_follows(lambda g: [g[0], 7 * g[1], 13 * g[2]], params)
    assert caplog.text.count("at most two full-size states and two scalars") == 2


MATRIX = (4, 40)


def _with_codes(*codes):
    return elementwise_rule(TWO_MEANS, {str(n): StateSpec(MATRIX, code) for n, code in enumerate(codes)})


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: _with_codes(Int8Code(8), Int8Code(16)), "share their blocks"),
        (lambda: _with_codes(HalfCode(), LogCode(16)), "share their blocks"),
        (lambda: _with_codes(HalfCode(0.0), HalfCode(1e-8)), "share their blocks"),
        (lambda: Elementwise(_stateless, _not_0_at_0), "come together"),
        (lambda: Elementwise(_stateless, decide=_normalise), "come together"),
        (lambda: elementwise_rule(TWO_MEANS, {}, {"a": SCALAR}), "need measure and decide"),
        (lambda: elementwise_rule(NORMALISED, {}, {"a": StateSpec((1,))}), "be replicated"),
        (lambda: elementwise_rule(NORMALISED, {}, {"a": StateSpec((2,), replicated=True)}), r"shape \(1,\)"),
        (
            lambda: elementwise_rule(NORMALISED, {}, {"a": StateSpec((1,), HalfCode(), True)}),
            "cannot be coded",
        ),
        (
            lambda: elementwise_rule(TWO_MEANS, {"a": StateSpec(MATRIX), "b": StateSpec((4,))}),
            "weight's shape",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(declare, cause):
    with pytest.raises(ValueError, match=cause):
        declare()
