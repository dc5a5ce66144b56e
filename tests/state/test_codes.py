"""Seeded property tests of the compact codes, and of the fused paths against the reference."""

import math

import pytest
import torch
from support.optimizer_cases import (
    BY_NAME,
    COMPILED,
    CPU,
    DTYPES,
    FUSED,
    REFERENCE,
    Run,
    assert_moved_alike,
    noise,
    sampled,
)

from mmopt_plugin.state.codes import HalfCode, Int4Code, Int8Code
from mmopt_plugin.state.rounding import random_words

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies


def seeded(examples):
    return hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


@st.composite
def matrices(draw):
    shape = draw(st.tuples(st.integers(1, 6), st.integers(1, 70)))
    seed, scale = draw(st.integers(0, 999)), 10.0 ** draw(st.integers(-30, 30))
    return noise(shape, seed) ** 3 * scale * (noise(shape, seed + 1) > -1)


@seeded(100)
@hypothesis.given(matrices(), st.integers(1, 80))
def test_the_8bit_code(values, block_size):
    code = Int8Code(block_size)
    codes, scales = code.encode(values)
    decoded = code.decode(codes, scales)
    assert scales.shape == (len(values), math.ceil(values.shape[1] / block_size))
    assert not decoded[values == 0].any()
    assert torch.equal(code.encode(-values)[0], -codes)
    assert torch.equal(code.encode(decoded)[0], codes)
    assert torch.equal(code.encode(values[-1:])[0], codes[-1:]), "rows do not depend on each other"
    for ours, exact in zip(decoded.split(block_size, 1), values.double().split(block_size, 1), strict=True):
        peak = exact.abs().amax(1, keepdim=True)
        half_a_step = (exact.abs() * peak).sqrt() / 127 + peak / (4 * 127**2)
        assert ((ours - exact).abs() <= 1.001 * half_a_step + 2e-38).all()


@seeded(20)
@hypothesis.given(st.floats(-1, 1, width=32))
def test_stochastic_codes_have_no_bias(value):
    values = torch.tensor([1.0, value]).repeat(20_000, 1)
    code = Int8Code(2, stochastic=True)
    decoded = code.decode(*code.encode(values, random_words(7, values)))[:, 1].double()
    step = (2 * 127 * math.sqrt(abs(value)) + 1) / 127**2
    assert abs(decoded.mean() - value) < 4 * (step / 2) / math.sqrt(len(values))


def test_the_bytes_of_the_4bit_code():
    values = torch.tensor([[7.0, -7.0, 1.0, 0.0, -0.5], [0.0, 0.0, 0.0, 0.0, 3.0]])
    codes, scales = Int4Code(4, (5,)).encode(values)
    assert codes.tolist() == [[0x97, 0x01, 0x09], [0, 0, 0x07]]
    assert scales.tolist() == [[7.0, 0.5], [0.0, 3.0]]


@seeded(50)
@hypothesis.given(matrices(), st.integers(1, 40))
def test_the_4bit_code_picks_a_neighbouring_level_without_bias(values, half_block):
    code, copies = Int4Code(2 * half_block, values.shape[1:]), values.repeat(400, 1)
    decoded = code.decode(*code.encode(copies, random_words(3, copies))).view(400, *values.shape).double()
    assert not decoded[:, values == 0].any()
    blocks = decoded.split(code.block_size, -1), values.double().split(code.block_size, -1)
    for ours, exact in zip(*blocks, strict=True):
        spacing = exact.abs().amax(1, keepdim=True) / 7 + 2e-38
        assert ((ours - exact).abs() <= 1.001 * spacing).all()
        assert ((ours.mean(0) - exact).abs() <= 5 * spacing / 2 / math.sqrt(400)).all()


@sampled(backends=FUSED, name="CautiousCAME-4bit", interpreted=BY_NAME)
@pytest.mark.parametrize("shape", [(5, 260), (7, 33), (6, 1), (4, 5, 3, 3)], ids=str)
def test_the_kernels_write_the_references_4bit_codes(shape, backend):
    settings = dict(block_size=2048, min_8bit_size=0)
    ours, expected = (Run(BY_NAME["CautiousCAME-4bit"], b, [shape], **settings) for b in (backend, REFERENCE))
    assert_moved_alike(ours.steps(3).params, expected.steps(3).params, ours.start, 1e-2)
    codes, expected_codes = (run.state_tensors()[0, "exp_avg"] for run in (ours, expected))
    assert codes.shape == (shape[0], (math.prod(shape[1:]) + 1) // 2)
    assert (codes != expected_codes).sum() <= 1  # a last bit may flip a rounding
    assert ours.optimizer.state[ours.params[0]]["block_size"] == 128


@pytest.mark.parametrize(("saved_bits", "bits"), [(4, 8), (4, 32), (8, 4), (32, 4)])
def test_4_bits_convert_to_and_from_the_others(saved_bits, bits):
    saved, loaded = (
        Run(BY_NAME["CautiousCAME"], REFERENCE, [(9, 5, 3, 3)], optim_bits=each)
        for each in (saved_bits, bits)
    )
    loaded.optimizer.load_state_dict(saved.steps(3).optimizer.state_dict())
    assert loaded.state_tensors()[0, "exp_avg"].nbytes == {4: 9 * 23, 8: 9 * 45, 32: 9 * 45 * 4}[bits]
    ours, theirs = (run.optimizer.export_state_dict()["state"][0]["exp_avg"] for run in (loaded, saved))
    assert (ours - theirs).abs().max() <= theirs.abs().max() * {4: 1 / 14, 8: 1 / 127, 32: 0}[bits]


@sampled(
    "name, settings",
    [
        ("AdamW8bit", dict(betas=(0.9, 0.999))),
        ("AdamW8bit", dict(betas=(0.99, 0.999))),
        ("CAME8BitWrapper", {}),
        ("LARS8bit", {}),
    ],
    interpreted=["AdamW8bit"],
)
def test_a_weight_stops_once_its_gradient_is_zero_beside_live_ones(name, settings, backend):
    if backend.interpreted and settings != dict(betas=(0.9, 0.999)):
        pytest.skip("the interpreter is slow, and one format serves all")
    steps = round(14 / (1 - settings.get("betas", [0.9])[0]))
    run = Run(BY_NAME[name], backend, [(2, 48)], weight_decay=0.0, **settings).steps(5)
    for step in range(5, steps):
        before = run.snapshot()[0]
        run.set_gradients(step)
        run.params[0].grad[:, ::3] = 0
        run.optimizer.step()
    moved = run.snapshot()[0] != before
    assert not moved[:, ::3].any() and moved[:, 1::3].all()


@seeded(50)
@hypothesis.given(matrices())
def test_the_fp16_code(values):
    code = HalfCode()
    decoded = code.decode(*code.encode(values))
    assert ((decoded - values).abs() <= 2**-10 * values.abs() + 1e-11 * values.abs().max() + 1e-44).all()


@st.composite
def problems(draw, pairs):
    name, dtype = draw(st.sampled_from(pairs))
    case = BY_NAME[name]
    beta = st.floats(0.05, 0.99)
    settings = dict(weight_decay=draw(st.floats(0, 0.2)), seed=draw(st.integers(0, 2**64)))
    settings.update(
        {
            "CAME": dict(betas=draw(st.tuples(beta, beta, beta)), clip_threshold=draw(st.floats(0.5, 20))),
            "AdamW": dict(betas=draw(st.tuples(beta, beta)), cautious=draw(st.booleans())),
            "Muon": dict(momentum=draw(beta), nesterov=draw(st.booleans()), cautious=draw(st.booleans())),
            "Lion": dict(betas=draw(st.tuples(beta, beta))),
            "CAdamW": dict(beta=draw(beta)),
            "DoWG": dict(clip=draw(st.none() | st.floats(0.1, 1)), eps=draw(st.floats(0, 0.1))),
            "LARS": dict(
                momentum=draw(st.just(0) | beta), dampening=draw(beta), nesterov=draw(st.booleans())
            ),
        }[case.algorithm]
    )
    if "block_size" in case.settings:
        settings.update(block_size=draw(st.integers(1, 100)), min_8bit_size=draw(st.integers(0, 100)))
    sides = st.integers(1, 70)
    shape = st.tuples(sides) | st.tuples(sides, sides) | st.lists(st.integers(1, 5), max_size=5).map(tuple)
    layout = st.sampled_from(["contiguous", "contiguous", "offset", "reversed"])
    return (
        case,
        settings,
        dtype,
        draw(st.lists(st.tuples(shape, layout), min_size=1, max_size=3)),
    )


def laid_out(values, layout):
    if layout == "offset":
        return torch.cat([values.new_zeros(1), values.flatten()])[1:].view(values.shape)
    order = list(reversed(range(values.dim())))
    return values.permute(order).contiguous().permute(order) if layout == "reversed" else values


@sampled(backends=FUSED, name="CautiousCAME", simulated=[], slow=True)
@pytest.mark.usefixtures("fp32_products")
def test_fused_steps_equal_the_reference(backend):
    pairs = [(name, dtype) for dtype in DTYPES for name in (COMPILED[dtype] if backend == CPU else BY_NAME)]

    @seeded(300 if backend == CPU else 12 if backend.interpreted else 25)
    @hypothesis.given(problems(pairs))
    def check(problem):
        case, settings, dtype, tensors = problem
        shapes = [shape for shape, _ in tensors]
        expected = Run(case, REFERENCE, shapes, dtype, **settings)
        path = [expected.start, *(expected.steps(1, first=step).snapshot() for step in range(3))]
        # A single element may end where it began, so its movement counts from its furthest point.
        origins = [max(way, key=lambda at: (at - way[-1]).float().norm()) for way in zip(*path, strict=True)]
        starts = [start.to(backend.device, copy=True) for start in expected.start]
        params = [laid_out(start, layout) for start, (_, layout) in zip(starts, tensors, strict=True)]
        actual = Run(case, backend, params=params, **settings).steps(3)
        # In half precision, a last bit of fp32 now and then flips a rounding.
        tolerance = case.tolerance if dtype == torch.float32 else 5e-2
        assert_moved_alike(actual.params, expected.params, origins, tolerance)

    check()
