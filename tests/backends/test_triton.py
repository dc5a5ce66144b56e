"""What is particular to the Triton kernels: chunks, launches, and the check at first use."""

import itertools

import pytest
import torch
from support.optimizer_cases import (
    BF16,
    BY_NAME,
    CASES,
    FP16,
    FP32,
    REFERENCE,
    TRITON,
    Backend,
    Run,
    assert_moved_alike,
    assert_same_bits,
    sampled,
    weights,
)

import mmopt_plugin
from mmopt_plugin.backends import choice
from mmopt_plugin.engine import engine, first_use
from mmopt_plugin.optimizers import report

batch = pytest.importorskip("mmopt_plugin.backends.triton.batch")
on_triton = pytest.mark.parametrize("backend", TRITON)
ON_A_CARD = TRITON[1:]
ONE_PER_KERNEL = [
    "CAMEWrapper",
    "CAME8BitWrapper",
    "CautiousCAME",
    "AdamW8bit",
    "Lion8bit",
    "CAdamW",
    "DoWG8bit",
    "LARS8bit",
    "LARS",
]


def _marks(name, kept, backend):
    """On a card each shape compiles its own kernels, so the simulated one takes two of the cases."""
    if backend.id == "triton":
        return [*backend.marks, pytest.mark.slow]
    is_sampled = (name, kept) in [("CautiousCAME", 4), ("AdamW8bit", 0)]
    return backend.marks if is_sampled else [*backend.marks, pytest.mark.exhaustive]


@pytest.mark.parametrize(
    ("name", "kept", "backend"),
    [
        pytest.param(name, kept, *each.values, id=f"{name}-{kept}-{each.id}", marks=_marks(name, kept, each))
        for name, kept in [*((name, 4) for name in ONE_PER_KERNEL), ("AdamW8bit", 0), ("LARS8bit", 0)]
        for each in TRITON
    ],
)
def test_many_chunks_and_tiles(name, kept, backend, monkeypatch):
    """The interpreter normally takes a tile whole. Here it walks as a GPU does, in smaller strides.

    With nothing ``kept``, coded blocks are too long for the registers.
    """
    case, blocks = BY_NAME[name], dict(block_size=2048 if kept else 4096)
    shapes = [(1100, 2240), (700, 1153), (40_000, 4), (9000, 27), (2100, 200), (300_000,)]
    if backend.interpreted:
        monkeypatch.setattr(engine, "kernel_failure", lambda *args: None)  # in such strides, it is slow
        monkeypatch.setattr(batch, "_whole_tile", lambda info: batch.ChunkShape(4, 16, kept))
        monkeypatch.setattr(batch, "_rows_per_tile", lambda info, columns, by_matrix: 8)
        monkeypatch.setattr(batch.tiling, "FLAT", batch.ChunkShape(1, 24, 1))
        shapes, blocks = [(11, 40), (220,)], {}
    settings = blocks if "block_size" in case.settings else {}
    actual, expected = (
        Run(case, b, shapes, torch.bfloat16, **settings).steps(2) for b in (backend, REFERENCE)
    )
    assert_moved_alike(actual.params, expected.params, expected.start, 2e-2)


@pytest.mark.parametrize("backend", TRITON[:1])
@pytest.mark.parametrize("name", ["CautiousCAME", "AdamW8bit"])
def test_the_chunks_that_a_gpu_takes(name, backend, monkeypatch):
    monkeypatch.setattr(batch, "INTERPRETED", False)
    monkeypatch.setattr(batch, "_launch_options", lambda is_crowded: {})  # it asks the GPU's driver
    monkeypatch.setattr(batch, "runs_on", lambda device: True)
    monkeypatch.setattr(engine, "kernel_failure", lambda *args: None)
    shapes = [(130, 4), (34, 19), (9, 100), (2, 600)]
    actual, expected = (Run(BY_NAME[name], b, shapes, block_size=2048).steps(2) for b in (backend, REFERENCE))
    assert_moved_alike(actual.params, expected.params, expected.start, 2e-3)


@sampled("name", ["CAME8BitWrapper", "Lion", "DoWG", "LARS32bit"], TRITON, interpreted=BY_NAME, slow=True)
def test_launches_do_not_grow_with_parameters_or_groups(name, backend, monkeypatch):
    case, launch, counts = BY_NAME[name], batch.launch, []

    def counted(*args, **options):
        counts[-1] += 1
        launch(*args, **options)

    for copies in (1, 4):
        run = Run(case, backend, copies * [(9, 40), (8,)])
        groups = [dict(params=[param], lr=0.1 / (1 + index)) for index, param in enumerate(run.params)]
        run.optimizer = case.cls(groups, **case.settings, backend="triton")
        run.steps(1)
        counts.append(0)
        with monkeypatch.context() as patch:
            patch.setattr(batch, "launch", counted)
            run.steps(1)
    assert 0 < counts[0] == counts[1] <= 11


@pytest.fixture
def unverified(monkeypatch):
    """A new device, on which "auto" means Triton."""
    monkeypatch.setattr(first_use, "_failures", {})
    monkeypatch.setitem(choice.BY_DEVICE, "cpu", "triton")


def _fail_to_compile(monkeypatch):
    monkeypatch.setitem(batch._STORED_AS, torch.float32, "not a dtype")
    return "failed to compile"


def _lack_a_c_compiler(monkeypatch):
    def launch(*args, **options):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")

    monkeypatch.setattr(batch, "launch", launch)
    return "install gcc"


def _leave_out_the_decision(monkeypatch):
    launches = batch.elementwise.launches
    flag_only = batch.elementwise.Launch(batch.elementwise.flag_bad_gradient)
    monkeypatch.setattr(
        batch.elementwise, "launches", lambda *args: [launches(*args)[0], flag_only, launches(*args)[2]]
    )
    return "disagrees with the reference"


@on_triton
@pytest.mark.parametrize("fault", [_fail_to_compile, _lack_a_c_compiler, _leave_out_the_decision])
def test_a_faulty_kernel_never_touches_a_weight(fault, backend, unverified, monkeypatch):
    case, cause = BY_NAME["LARS32bit"], fault(monkeypatch)
    with pytest.warns(RuntimeWarning, match=cause):
        automatic = Run(case, Backend("auto", backend.device)).steps(2)
    assert report.backends(automatic.optimizer) == {"reference": 360}
    assert_same_bits(automatic.params, Run(case, Backend("reference", backend.device)).steps(2).params)

    named = Run(case, backend)
    with pytest.raises(RuntimeError, match=cause):
        named.steps(1)
    assert_same_bits(named.params, named.start)


@on_triton
@pytest.mark.parametrize(
    "settings", [dict(lr=0.0), dict(stochastic_rounding=False), dict(betas=(0.0, 0.0, 0.0))]
)
def test_the_check_passes_whatever_the_users_settings(settings, backend, unverified):
    run = Run(BY_NAME["CAME8BitWrapper"], Backend("auto", backend.device), dtype=FP16, **settings)
    assert report.backends(run.steps(1).optimizer) == {"triton": 360}


@sampled("case, dtype", itertools.product(CASES, [FP32, BF16]), ON_A_CARD)
@pytest.mark.parametrize("name", ["auto", "reference"])
def test_a_step_never_waits_for_the_gpu(case, dtype, name, backend):
    lr = torch.tensor(0.01, device="cuda")
    run = Run(case, Backend(name, backend.device), [(9, 40), (7,)], dtype, lr=lr).steps(1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            run.optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert report.backends(run.optimizer) == {"triton" if name == "auto" else name: 367}


@sampled("case", CASES, ON_A_CARD, simulated=["CautiousMuon", "Lion"])
def test_no_temporary_and_no_compilation_after_the_first_step(case, backend, monkeypatch):
    run = Run(case, Backend("auto", backend.device), [(2048, 2048)]).steps(1)
    compiled = []
    monkeypatch.setattr(
        batch.triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details)
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for run.optimizer.param_groups[0]["lr"] in (1, 0, 0.5):
        run.optimizer.step()
    assert not compiled
    # Newton-Schulz needs its matrix, a spare and two products in bf16, or twice that on an old card.
    matrices = 0 if case.algorithm != "Muon" else 4 if torch.cuda.get_device_capability()[0] >= 8 else 8
    assert torch.cuda.max_memory_allocated() - before < matrices * 2 * 2048**2 + 100_000


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["CAME8BitWrapper", "Lion"])
def test_a_tensor_with_more_than_2_to_the_31_elements(name):
    if torch.cuda.mem_get_info()[0] < 24e9:
        pytest.skip("needs 24 GB of GPU memory")
    (row,) = weights([(1, 1 << 15)], torch.bfloat16, "cuda")
    param = torch.zeros((1 << 16) + 8, 1 << 15, dtype=torch.bfloat16, device="cuda")
    param.grad = row.detach().expand_as(param).contiguous()
    BY_NAME[name].cls([param], lr=0.01, stochastic_rounding=False).step()
    assert param[0].any() and torch.equal(param[0], param[-1])


@on_triton
def test_an_old_triton_is_named_as_the_cause(backend, unverified, monkeypatch):
    monkeypatch.setattr(batch.triton, "__version__", "3.0.0")
    monkeypatch.setattr(choice, "import_failure", choice.import_failure.__wrapped__)
    with pytest.warns(
        RuntimeWarning, match=r"need Triton 3\.4 or later, and this is 3\.0\.0.*torch 2\.8.*as long"
    ):
        run = Run(BY_NAME["Lion"], Backend("auto", backend.device)).steps(1)
    assert_same_bits(run.params, Run(BY_NAME["Lion"], Backend("reference", backend.device)).steps(1).params)


@pytest.mark.slow
@pytest.mark.parametrize("backend", TRITON[:1])
@pytest.mark.parametrize("name", [*ONE_PER_KERNEL, "Lion", "DoWG", "LARS32bit"])
def test_the_check_passes_at_the_size_that_a_gpu_gets(name, backend, unverified, monkeypatch):
    def as_on_a_gpu(info):
        with monkeypatch.context() as patch:
            patch.setattr(batch, "INTERPRETED", False)
            return probe_of(info)

    probe_of = batch.probe_of
    monkeypatch.setattr(batch, "probe_of", as_on_a_gpu)
    monkeypatch.setitem(first_use._ROWS, "cpu", first_use._ROWS["cuda"])
    run = Run(BY_NAME[name], backend, [(20, 4), (9, 40), (7,)], torch.bfloat16).steps(1)
    assert report.backends(run.optimizer) == {"triton": 447}


@on_triton
def test_slices_of_a_batch_change_no_bit(backend, monkeypatch):
    def trained():
        torch.manual_seed(0)
        params = [torch.randn(rows, 1100, device=backend.device) for rows in (40, 20, 30)]
        optimizer = mmopt_plugin.CautiousCAME(params, backend="triton")
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.step()
        return params

    expected = trained()
    monkeypatch.setattr(batch, "_SLICE_TILES", 2)
    torch.testing.assert_close(trained(), expected, rtol=0, atol=0)
