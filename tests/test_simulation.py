"""The simulated devices give correct code the right numbers, and report faults that are planted."""

import contextlib
import copy

import pytest
import torch

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("card")]


def assert_found(card, kind, kernel):
    """This kind of fault in this kernel, and no other. The report is cleared, or the test would fail."""
    report = card.kernels
    assert {name for name in ("races", "out_of_bounds", "misaligned") if getattr(report, name)} == {kind}
    assert {(finding.kind, finding.kernel) for finding in report.findings} == {(kind, kernel)}
    report.clear()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def test_memory_is_counted_and_limited(card):
    before = card.live.value
    card.capacity.value = before + 8192
    tensor = torch.ones(1024, device="cuda")
    torch.ones(1024, device="cuda")
    assert (card.live.value - before, card.peak.value - before) == (4096, 8192)
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(1025, device="cuda")
    card.reset()
    assert_equal(copy.deepcopy(tensor), torch.ones(1024))


def test_a_storage_is_freed_and_grows_again_as_under_fsdp(card):
    before, tensor = card.live.value, torch.ones(1024, device="cuda")
    tensor.untyped_storage().resize_(0)
    assert card.live.value == before
    tensor.untyped_storage().resize_(4096)
    assert card.live.value == before + 4096
    assert_equal(tensor.fill_(2), torch.full((1024,), 2.0))


def test_waits_are_counted_and_downloads_arrive_late(card):
    total, pinned = torch.ones(3, device="cuda").sum(), torch.zeros(()).pin_memory()
    pinned.copy_(total, non_blocking=True)
    assert pinned == 0 and not card.waits
    assert total.item() == 3 == pinned and card.waits.total() == 1


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2, device=other)


@triton.jit
def softmax(source, target, columns, scale, BLOCK: tl.constexpr):
    row = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    offsets, mask = row * columns + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < columns
    values = tl.load(source + offsets, mask, other=-float("inf")) * scale
    powers = tl.exp(values - tl.max(values))
    tl.store(target + offsets, powers / tl.sum(powers), mask)


@pytest.mark.parametrize("warps", [1, 4, 32])
def test_a_correct_kernel(warps):
    source, target = torch.randn(12, 1000, device="cuda"), torch.zeros(12, 1000, device="cuda")
    softmax[2, 3, 2](source, target, 1000, 0.5, BLOCK=1024, num_warps=warps)
    torch.testing.assert_close(target.cpu(), (0.5 * source.cpu()).softmax(1), rtol=1e-5, atol=0)


@triton.jit
def mix(floats, integers, rounded, products, transposed, totals, quotients, SIDE: tl.constexpr):
    lanes = tl.arange(0, SIDE)
    offsets = lanes[:, None] * SIDE + lanes[None, :]
    half = tl.load(floats + offsets).to(rounded.dtype.element_ty)
    tl.store(rounded + offsets, half)
    tl.store(products + offsets, half * half)
    tl.store(transposed + offsets, tl.trans(half))
    whole = tl.load(integers + offsets)
    tl.store(totals + offsets, tl.cumsum(whole, 1) + tl.max(whole))
    tl.store(quotients + offsets, (whole // 7 + whole % (lanes + 1) + (whole >> 3)).to(tl.int8))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_and_integers_are_exact(dtype):
    floats = torch.randn(64, 64) * 2.0 ** torch.randint(-30, 20, (64, 64))
    floats[0, :6] = torch.tensor([float("nan"), float("inf"), 0.0, 1e-40, 1 + 2**-8, 1 + 2**-11])
    integers = torch.randint(-10_000, 10_000, (64, 64), dtype=torch.int32)
    half, totals = floats.to(dtype), integers.cumsum(1) + integers.max()
    quotients = integers.div(7, rounding_mode="trunc") + integers.fmod(torch.arange(1, 65))
    expected = [half, half * half, half.T, totals.int(), (quotients + (integers >> 3)).to(torch.int8)]
    outputs = [torch.zeros(64, 64, dtype=each.dtype, device="cuda") for each in expected]
    mix[(1,)](floats.cuda(), integers.cuda(), *outputs, SIDE=64)
    for output, each in zip(outputs, expected, strict=True):
        assert_equal(output, each)


@triton.jit
def reverse_in_place(values, BLOCK: tl.constexpr, BARRIER: tl.constexpr):
    loaded = tl.load(values + tl.arange(0, BLOCK))
    if BARRIER:
        tl.debug_barrier()
    tl.store(values + BLOCK - 1 - tl.arange(0, BLOCK), loaded)


@pytest.mark.parametrize("warps", [1, 4, 16])
def test_a_missing_barrier(card, warps):
    values = torch.arange(32.0 * warps).cuda()
    reverse_in_place[(1,)](values, len(values), BARRIER=True, num_warps=warps)
    assert card.kernels.clean
    assert_equal(values, torch.arange(32.0 * warps).flip(0))
    reverse_in_place[(1,)](values, len(values), BARRIER=False, num_warps=warps)
    assert_found(card, "races", "reverse_in_place")


@triton.jit
def count_programs(counter):
    count = tl.load(counter)
    tl.debug_barrier()
    tl.store(counter, count + 1)


def test_a_race_between_programs(card):
    count_programs[(1,)](torch.zeros(1, device="cuda"))
    assert card.kernels.clean
    count_programs[(2,)](torch.zeros(1, device="cuda"))
    assert_found(card, "races", "count_programs")


@triton.jit
def fill(values, count, BLOCK: tl.constexpr, MASKED: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(values + offsets, 1.0, offsets < count if MASKED else None)


def test_an_unmasked_tail(card):
    values = torch.zeros(250, device="cuda")
    fill[(2,)](values, 250, BLOCK=128, MASKED=True)
    assert card.kernels.clean and values.sum() == 250
    fill[(2,)](values, 250, BLOCK=128, MASKED=False)
    assert card.kernels.out_of_bounds == 6
    assert card.kernels.findings[0].place.startswith("test_simulation.py:")
    assert_found(card, "out_of_bounds", "fill")


@triton.jit
def copy_from_address(table, target, BLOCK: tl.constexpr):
    source = tl.multiple_of(tl.load(table).to(tl.pointer_type(tl.float32)), 16)
    tl.store(target + tl.arange(0, BLOCK), tl.load(source + tl.arange(0, BLOCK)))


def copied_from(address):
    target = torch.zeros(512, device="cuda")
    copy_from_address[(1,)](torch.tensor([address], device="cuda"), target, BLOCK=512)
    return target


def test_a_misaligned_vector_load(card):
    source = torch.randn(516, device="cuda")
    assert_equal(copied_from(source[4:].data_ptr()), source[4:])
    assert card.kernels.clean
    copied_from(source[1:].data_ptr())
    assert_found(card, "misaligned", "copy_from_address")


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_memory_of_another_device(card, device):
    source = torch.zeros(512, device=device)
    copied_from(source.data_ptr())
    assert_found(card, "out_of_bounds", "copy_from_address")


def test_memory_that_was_freed(card):
    source, target = torch.zeros(512, device="cuda"), torch.zeros(512, device="cuda")
    table = torch.tensor([source.data_ptr()], device="cuda")
    del source
    copy_from_address[(1,)](table, target, BLOCK=512)
    assert_found(card, "out_of_bounds", "copy_from_address")


@triton.jit
def assemble(values, ASSEMBLY: tl.constexpr):
    result = tl.inline_asm_elementwise(ASSEMBLY, "=r,r", [tl.load(values)], tl.int32, is_pure=True, pack=1)
    tl.store(values + 1, result)


@pytest.mark.parametrize(
    ("name", "assembly"),
    [
        ("sad.u32", "sad.u32 $0, $1, $1, $1;"),
        ("add.sat.s32", "add.sat.s32 $0, $1, $1;"),
        ("%clock", "mov.u32 $0, %clock;"),
    ],
)
def test_unknown_ptx_is_named_even_if_the_error_is_swallowed(card, name, assembly):
    with contextlib.suppress(Exception):
        assemble[(1,)](torch.zeros(2, dtype=torch.int32, device="cuda"), assembly)
    assert not card.kernels.clean and name in str(card.kernels)
    card.kernels.clear()
