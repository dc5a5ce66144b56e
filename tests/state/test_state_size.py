"""State is as small as promised, and 8 bits follow fp32 closely."""

import re

import pytest
import torch
from support.optimizer_cases import (
    BY_NAME,
    REFERENCE,
    WITHOUT_TRITON,
    Case,
    Run,
    every_case,
    noise,
    sampled,
)

from mmopt_plugin.optimizers import report
from tools.model_shapes import shapes_of


@every_case
@pytest.mark.parametrize("model", ["pixart", "sana-0.6b"])
def test_bytes_per_parameter_on_real_shapes(case, model):
    params = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes_of(model, blocks=4)]
    settings = (
        dict(momentum=0.9)
        if case.algorithm == "LARS"
        else dict(factoring="matrix")
        if case.name == "CAME"
        else {}
    )
    settings.update({key: case.settings[key] for key in case.settings.keys() & {"optim_bits"}})
    size = report.state_bytes(case.cls(params, lr=1e-4, **settings)) / sum(p.numel() for p in params)
    assert case.bytes_per_parameter - 0.05 <= size <= case.bytes_per_parameter


@every_case
def test_the_reported_size_is_what_a_step_allocates(case):
    run = Run(case, REFERENCE, [(9, 40), (7,), (4, 3, 3, 3), ()], torch.bfloat16)
    predicted = report.state_bytes(run.optimizer)
    assert predicted == sum(t.numel() * t.element_size() for t in run.steps(1).state_tensors().values())


def test_torchs_optimizers_are_sized_without_a_step():
    param = torch.ones(1000, requires_grad=True)
    optimizer = torch.optim.AdamW([param], fused=True)
    assert report.state_bytes(optimizer) == 8004
    assert not optimizer.state and (param == 1).all()


@pytest.mark.parametrize(
    ("name", "shape", "quantised"),
    [
        ("CAME8BitWrapper", (128, 128), False),
        ("CAME8BitWrapper", (129, 128, 1, 1), True),
        ("CAME8BitWrapper", (64, 64, 3, 3), False),
        ("LARS8bit", (64, 64), True),
        ("LARS8bit", (63, 65), False),
        ("Lion8bit", (512, 1, 3, 3), True),
        ("Lion8bit", (100_000,), False),
    ],
)
def test_which_tensors_are_quantised(name, shape, quantised):
    settings = dict(lr=0.1, momentum=0.9) if name == "LARS8bit" else dict(lr=0.1)
    state = Run(Case(name, "", 0, settings), REFERENCE, [shape]).steps(1).state_tensors()
    assert any(tensor.dtype == torch.int8 for tensor in state.values()) == quantised


@pytest.mark.parametrize("backend", WITHOUT_TRITON)
@pytest.mark.parametrize("active_share", [1.0, 0.05], ids=["dense", "embedding-like"])
def test_8bit_came_moves_within_3_percent_of_fp32(active_share, backend):
    shape, used = (400, 64), 300
    params = [torch.zeros(shape) for _ in range(2)]
    names = "CAMEWrapper", "CAME8BitWrapper"
    runs = [
        Run(Case(n, "", 0, dict(lr=1e-4)), backend, params=[p]) for n, p in zip(names, params, strict=True)
    ]
    generator, drift = torch.Generator().manual_seed(0), 0.2 * noise(shape, 0)
    for _ in range(300):
        active = torch.rand(shape[0], 1, generator=generator) < active_share
        active[used:] = False
        grad = (drift + torch.randn(shape, generator=generator)) * active
        for run in runs:
            run.params[0].grad = grad
            run.optimizer.step()
    exact, quantised = params
    assert runs[1].state_tensors()[0, "exp_avg"].dtype == torch.int8
    assert (quantised - exact).norm() < 0.03 * exact.norm()
    assert not quantised[used:].any()


@sampled(backends=WITHOUT_TRITON, name="Lion8bit")
def test_a_block_that_decays_to_nothing_stays_finite(backend):
    run = Run(BY_NAME["Lion8bit"], backend, betas=(0.1, 0.1)).steps(1)
    run.params[0].grad.zero_()
    for _ in range(50):
        run.optimizer.step()
    assert not any(tensor.any() for tensor in run.state_tensors().values())


@pytest.mark.parametrize("model", ["pixart", "sana-0.6b", "sana-1.6b", "resnet-18"])
@pytest.mark.parametrize("name", ["CautiousCAME", "AdamW8bit"])
def test_whole_models_keep_their_promised_size_without_a_word(name, model, caplog):
    params = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes_of(model)]
    size = report.state_bytes(BY_NAME[name].cls(params))
    assert size <= BY_NAME[name].bytes_per_parameter * sum(p.numel() for p in params)
    assert "bytes of state" not in caplog.text


@pytest.mark.filterwarnings("ignore:.*bytes of state")
@pytest.mark.parametrize(
    ("name", "settings", "shapes", "advice"),
    [
        ("CAME8BitWrapper", {}, shapes_of("resnet-18"), "half of AdamW's.*3, 3.*factoring='rows'"),
        ("CAME8BitWrapper", {}, shapes_of("lora"), "half of AdamW's.*min_8bit_size=16384"),
        ("CAME", {}, shapes_of("sana-0.6b"), "than AdamW's.*factoring='trailing'"),
        ("CAME", dict(ams_bound=True), [(99, 99)], "than AdamW's.*ams_bound"),
        ("CAMEWrapper", {}, [(5000, 1)], "than AdamW's.*thin.*Lion"),
        ("CautiousCAME", {}, [(5000, 2)], "half of AdamW's.*thin.*Lion"),
        ("AdamW8bit", {}, [(5000,)], "half of AdamW's.*vectors"),
    ],
)
def test_a_surprising_size_gets_one_line_with_its_cause(name, settings, shapes, advice, caplog):
    params = [torch.empty(shape, device="meta", requires_grad=True) for shape in [*shapes, (1,)]]
    BY_NAME[name].cls(params[:-1], lr=1e-4, **settings).add_param_group(dict(params=params[-1:]))
    (line,) = [message for message in caplog.messages if "bytes of state" in message]
    assert re.search(advice, line)
