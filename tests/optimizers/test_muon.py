"""What is particular to Muon: its parts, its iteration, its AdamW side, and torch's checkpoints."""

import numpy as np
import pytest
import torch
from support import textbook
from support.optimizer_cases import (
    BY_NAME,
    REFERENCE,
    WITHOUT_TRITON,
    Run,
    assert_moved_alike,
    assert_same_bits,
    gradient,
    sampled,
    through_a_file,
)
from torch.utils.flop_counter import FlopCounterMode

from mmopt_plugin import CautiousMuon
from mmopt_plugin.backends import newton_schulz
from mmopt_plugin.optimizers import report
from tools.model_shapes import shapes_of

MUON = BY_NAME["CautiousMuon"]
without_triton = sampled(backends=WITHOUT_TRITON, name=MUON.name)
AS_TORCHS = dict(cautious=False, normalize_rows=False, optim_bits=32, ns_steps=5)
needs_torchs = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")


@sampled(name=MUON.name, interpreted=[MUON.name], simulated=[])
@pytest.mark.parametrize("products", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_parts_follow_the_textbook_in_each_dtype_of_the_products(products, backend, monkeypatch):
    monkeypatch.setattr(newton_schulz, "product_dtype", lambda device: products)
    run = Run(MUON, backend, [(24, 12), (24, 12), (48, 4), (12, 2, 3, 3)], optim_bits=32, cautious=False)
    run.optimizer.param_groups[0]["split"] = 3
    expected = []
    for index, start in enumerate(run.start):
        grads = [gradient(start.shape, index, step).double().numpy() for step in range(2)]
        final = textbook.muon(start.double().numpy(), grads, 1e-2, 0.1, cautious=False, split=3)
        expected.append(torch.as_tensor(np.asarray(final)))
    assert_moved_alike(run.steps(2).params, expected, run.start, 1e-4 if products == torch.float32 else 8e-2)


@sampled(name=MUON.name, interpreted=[MUON.name])
@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e-21, 1e-12, 1e15])
def test_gradients_of_any_size_give_a_step_of_at_most_adamws(scale, backend):
    run, plain = (Run(MUON, backend, weight_decay=0.0) for _ in range(2))
    run.set_gradients(0)
    run.params[0].grad.mul_(scale)
    run.optimizer.step()
    if scale >= 1e-12:
        assert_moved_alike(run.params, plain.steps(1).params, run.start, MUON.tolerance)
    assert (run.snapshot()[0] - run.start[0]).square().mean().sqrt() <= 0.3 * 1e-2 * (scale > 0)


@without_triton
def test_autocast_around_a_step_changes_nothing(backend):
    plain, inside = (Run(MUON, backend) for _ in range(2))
    with torch.autocast("cpu", torch.bfloat16):
        inside.steps(2)
    assert_same_bits(inside.params, plain.steps(2).params)


@without_triton
@pytest.mark.parametrize("threads", [1, 2])
def test_a_matrix_gets_the_same_bits_whichever_share_its_products(threads, backend):
    shapes = [(130, 67)] * 3 + [(128, 256)] * 3 + [(5, 7)] * 2
    together, alone = (Run(MUON, backend, shapes) for _ in range(2))
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        alone.set_gradients(0)
        for param in alone.params:
            alone.optimizer.step_parameter(param)
        assert_same_bits(together.steps(1).params, alone.params)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("products", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("ns_steps", [None, 5])
def test_the_products_are_as_many_as_reported(ns_steps, products, monkeypatch):
    monkeypatch.setattr(newton_schulz, "product_dtype", lambda device: products)
    monkeypatch.setattr(newton_schulz, "_CPU_STRIP", 32)
    run = Run(MUON, REFERENCE, [(70, 70), (8, 24), (130, 64)], ns_steps=ns_steps)
    run.set_gradients(0)
    with FlopCounterMode(display=False) as counter:
        run.optimizer.step()
    assert counter.get_total_flops() == report.newton_schulz_operations(run.optimizer, torch.device("cpu"))


def test_equal_matrices_share_their_products():
    run = Run(MUON, REFERENCE, [(8, 8)] * 10 + [(9, 9)] * 10)
    run.set_gradients(0)
    with torch.profiler.profile() as profile:
        run.optimizer.step()
    assert sum(e.name in ("aten::bmm", "aten::baddbmm") for e in profile.events()) == 2 * 4 * 3


@pytest.mark.parametrize("shape", [(300, 300), (260, 700), (700, 260)], ids=str)
@pytest.mark.usefixtures("fp32_products")
def test_strips_and_the_gram_form_follow_the_textbook(shape):
    run = Run(MUON, REFERENCE, [shape], optim_bits=32, cautious=False)
    expected = textbook.muon(
        run.start[0].double().numpy(), [gradient(shape, 0, 0).double().numpy()], 1e-2, 0.1, cautious=False
    )
    assert_moved_alike(run.steps(1).params, [torch.as_tensor(expected)], run.start, 1e-3)


@pytest.mark.usefixtures("fp32_products")
def test_singular_values_down_to_a_five_hundredth_come_near_1():
    values = torch.logspace(0, -2.65, 64)
    stack = torch.cat([torch.ones(1), values[24:] / 1.001, torch.zeros(23)]).diag()[None]
    newton_schulz.NewtonSchulz().apply_(stack)
    results = stack[0].diag() / (0.2 * 8)
    assert 0.6 < results[:41].min() <= results.max() < 1.4 and not results[41:].any()


@pytest.mark.parametrize("products", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(4, 4), (4, 64), (64, 4), (16, 64), (40, 40), (192, 300)])
def test_no_nearly_rank_one_matrix_makes_the_iteration_diverge(rows, columns, products, monkeypatch):
    """In bf16, two steps of the Gram form send some of these thin matrices to a hundred times their size."""
    monkeypatch.setattr(newton_schulz, "product_dtype", lambda device: products)
    torch.manual_seed(0)
    count = 4000 // min(rows, columns) ** 2 + 8
    rank_one, noise = (
        torch.randn(count, rows, 1) * torch.randn(count, 1, columns),
        torch.randn(count, rows, columns),
    )
    constant = torch.rand(count, 1, 1).expand_as(noise)
    stack = torch.cat(
        [rank_one, rank_one + noise / 100, rank_one + noise / 5, constant, 1e15 * rank_one, 0 * noise]
    )
    stack = stack.to(torch.float32 if products == torch.float32 else torch.bfloat16)
    newton_schulz.NewtonSchulz().apply_(stack)
    largest = torch.linalg.matrix_norm(stack.float(), 2) / (0.2 * max(rows, columns) ** 0.5)
    assert 0.55 < largest[:-count].min() <= largest.max() < 1.45 and not stack[-count:].any()


@sampled(name=MUON.name, interpreted=[MUON.name], simulated=[])
@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.usefixtures("fp32_products")
def test_unequal_parts_and_experts_follow_the_textbook(bits, backend):
    """A stack of experts steps as the one tall matrix of all their rows does, in as many parts."""
    shapes, splits = [(28, 12), (28, 12), (3, 8, 20)], [(20, 4, 4), (4, 4, 20), 6]
    run = Run(MUON, backend, shapes)
    settings = dict(MUON.settings, optim_bits=bits, cautious=False, block_size=16, backend=backend.name)
    groups = [dict(params=[param], split=split) for param, split in zip(run.params, splits, strict=True)]
    run.optimizer, expected = CautiousMuon(groups, **settings), []
    for index, (start, split) in enumerate(zip(run.start, splits, strict=True)):
        grads = [gradient(start.shape, index, step).flatten(0, -2).double().numpy() for step in range(3)]
        final = textbook.muon(
            start.flatten(0, -2).double().numpy(), grads, 1e-2, 0.1, cautious=False, split=split
        )
        expected.append(torch.as_tensor(final).view(start.shape))
    assert_moved_alike(run.steps(3).params, expected, run.start, 1e-3 if bits == 32 else 5e-2)
    assert report.backends(run.optimizer).keys() == {backend.name}


@without_triton
@pytest.mark.parametrize("in_the_group", [False, True])
def test_the_adamw_side_has_its_own_settings(in_the_group, backend):
    run, torchs, plain = (Run(MUON, backend, [(9, 40), (9, 40)], **AS_TORCHS) for _ in range(3))
    own = dict(betas=(0.5, 0.8), eps=0.1)
    groups = [
        dict(params=run.params[:1]),
        dict(params=run.params[1:], use_muon=False, **own if in_the_group else {}),
    ]
    settings = {} if in_the_group else {f"adamw_{key}": value for key, value in own.items()}
    settings |= dict(adamw_lr_mult=3, adamw_decay_mult=20, backend=backend.name)
    run.optimizer = CautiousMuon(groups, 1e-2, 0.1, **AS_TORCHS, **settings)
    torchs.optimizer = torch.optim.AdamW(torchs.params, lr=3e-2, weight_decay=2, **own)
    expected = [plain.steps(3).params[0], torchs.steps(3).params[1]]
    assert_moved_alike(run.steps(3).params, expected, run.start, 1e-4)


@pytest.mark.parametrize(("ranks", "is_sharded", "most"), [(1, False, 8), (8, True, 8), (8, False, 24)])
def test_the_temporaries_are_a_few_matrices(ranks, is_sharded, most):
    params = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes_of("sana-1.6b")]
    largest = max(param.numel() for param in params)
    held = report.newton_schulz_bytes(
        CautiousMuon(params), torch.device("meta"), ranks, is_sharded=is_sharded
    )
    assert 2 * largest < held / 2 <= most * largest


@needs_torchs
@without_triton
def test_with_its_switches_off_it_is_torchs_muon_and_they_continue_each_other(backend):
    def torchs(lr):
        run = Run(MUON, REFERENCE, [(9, 40), (40, 9)])
        run.optimizer = torch.optim.Muon(run.params, lr, 0.1, adjust_lr_fn="match_rms_adamw")
        return run

    theirs, ours = torchs(1e-2), Run(MUON, backend, [(9, 40), (40, 9)], **AS_TORCHS)
    assert_moved_alike(ours.steps(3).params, theirs.steps(3).params, ours.start, 5e-2)  # it iterates in bf16

    halfway = theirs.snapshot()
    resumed, returned = Run(MUON, backend, [(9, 40), (40, 9)], lr=123.0, **AS_TORCHS), torchs(123.0)
    resumed.optimizer.load_state_dict(through_a_file(theirs.optimizer.state_dict()))
    returned.optimizer.load_state_dict(through_a_file(ours.optimizer.export_state_dict()))
    theirs.steps(1, first=3)
    for run in (resumed, returned):
        run.set_weights(halfway)
        assert_moved_alike(run.steps(1, first=3).params, theirs.params, halfway, 8e-2)


@needs_torchs
def test_an_lr_of_torchs_default_scaling_is_not_taken_over():
    run = Run(MUON, REFERENCE)
    theirs = torch.optim.Muon(run.params, lr=0.5)
    run.set_gradients(0)
    theirs.step()
    with pytest.warns(UserWarning, match="adjust_lr_fn=None"):
        run.optimizer.load_state_dict(theirs.state_dict())
    assert run.optimizer.param_groups[0]["lr"] == 1e-2 and run.state_tensors()[0, "momentum_buffer"].any()


def test_the_mask_comes_from_the_constructor_and_a_change_is_said(caplog):
    run = Run(MUON, REFERENCE).steps(1)
    resumed = Run(MUON, REFERENCE, cautious=False)
    resumed.optimizer.load_state_dict(through_a_file(run.optimizer.state_dict()))
    assert not resumed.optimizer.param_groups[0].get("cautious")
    run.optimizer.export_state_dict()
    assert caplog.text.count("had cautious on, and continues with cautious=False") == 2
