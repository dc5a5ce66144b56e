"""Clipping in the backward pass, against its equations in plain Python."""

import math

import pytest
import torch
from support.optimizer_cases import assert_same_bits, noise, through_a_file, weights

from mmopt_plugin import CautiousCAME, Lion, PytorchLARS, step_in_backward

# The two large ones fill a bucket each, so the sums run over three buckets.
SHAPES = [(5, 7), (1024, 800), (3,), (), (900, 1000), (4, 3, 2)]
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def gradients(step, shapes=SHAPES):
    """Neither the whole nor its parts keep their sizes, and the second step is too small to be clipped."""
    size = 1e-6 if step == 1 else 1.0 + step
    return [size * (1 + (i + step) % 3) * noise(shape, 10 * step + i) for i, shape in enumerate(shapes)]


def descent_on(params):
    return PytorchLARS(params, lr=1.0, max_unorm=0.0, backend="reference")


def backward(params, grads):
    """The last parameter's gradient arrives first."""
    sum((p * g.to(p)).sum() for p, g in zip(params, grads, strict=True) if g is not None).backward()


def textbook(steps, max_norm):
    """For each step, the clipped gradients and the true norm."""
    counts = [math.prod(shape) for shape in SHAPES]
    shares = [count / sum(counts) for count in counts]
    for grads in steps:
        squares, clipped, total, seen = [0.0] * len(grads), [None] * len(grads), 0.0, 0.0
        for i in reversed(range(len(grads))):
            if grads[i] is not None and grads[i].square().isfinite().all():
                squares[i] = grads[i].double().square().sum().item()
                total, seen = total + squares[i], seen + shares[i]
                clipped[i] = grads[i] * min(1, max_norm / (math.sqrt(total / seen) + 1e-6))
        shares = [0.9 * w + 0.1 * q / total if q else w for w, q in zip(shares, squares, strict=True)]
        yield clipped, math.sqrt(total)


@pytest.mark.filterwarnings("ignore:.*non-finite gradient")
@every_device
@pytest.mark.parametrize("fault", ["none", "absent", math.nan, 1e20])
def test_the_equations(fault, device):
    steps = [gradients(step) for step in range(5)]
    if fault == "absent":
        steps[2][4] = None
    elif fault != "none":
        steps[2][4][3, 3] = fault
    params = [torch.zeros(shape, device=device, requires_grad=True) for shape in SHAPES]
    plain_descent = descent_on(params)
    handle = step_in_backward(plain_descent, max_grad_norm=0.1)
    assert handle.grad_norm is None
    for grads, (expected, norm) in zip(steps, textbook(steps, 0.1), strict=True):
        backward(params, grads)
        plain_descent.step()
        assert handle.grad_norm.item() == pytest.approx(norm, rel=1e-5)
        for param, clipped in zip(params, expected, strict=True):
            moved = -param.detach().cpu()
            torch.testing.assert_close(moved, 0 * moved if clipped is None else clipped, rtol=1e-4, atol=0)
            param.detach().zero_()
    assert plain_descent.nonfinite_count == (not isinstance(fault, str))


@pytest.mark.parametrize(
    "otherwise", [None, torch.zeros(8), torch.full((8,), 1e-9)], ids=["absent", "zero", "tiny"]
)
def test_a_rarely_trained_head_is_not_clipped_while_the_norm_is_below_the_limit(otherwise):
    params = body, head = [torch.zeros(size, requires_grad=True) for size in (24, 8)]
    step_in_backward(descent := descent_on(params), max_grad_norm=10.0)
    for step in range(201):
        backward(params, [torch.ones(24), otherwise if step % 100 else torch.ones(8)])
        descent.step()
    assert (body == -201).all() and (head == -3).all()


def test_gradients_that_are_left_for_step_get_torchs_own_clip():
    ours, theirs = weights(SHAPES), weights(SHAPES)
    optimizers = [descent_on(params) for params in (ours, theirs)]
    handle = step_in_backward(optimizers[0], max_grad_norm=100.0, accumulation_steps=2)
    for params in (ours, theirs):
        backward(params, gradients(0))
    norm = torch.nn.utils.clip_grad_norm_(theirs, 100.0)
    for optimizer in optimizers:
        optimizer.step()
    torch.testing.assert_close([*ours, handle.grad_norm], [*theirs, norm], rtol=1e-4, atol=1e-5)


def test_a_gradient_that_shares_memory_with_an_activations_is_not_scaled_twice():
    first, table = (torch.zeros(1024, 1024, requires_grad=True) for _ in range(2))
    handle = step_in_backward(Lion([first, table]), max_grad_norm=0.1)
    ((2 * first[None] + table[None]) * torch.ones(1, 1024, 1024)).sum().backward()
    assert handle.grad_norm.item() == pytest.approx(1024 * math.sqrt(1 + 4))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_an_infinite_limit_measures_and_changes_nothing(dtype):
    ours, theirs = weights(SHAPES, dtype), weights(SHAPES, dtype)
    optimizers = [Lion(params, lr=0.1, backend="reference") for params in (ours, theirs)]
    handle = step_in_backward(optimizers[0], max_grad_norm=math.inf)
    for params, optimizer in zip((ours, theirs), optimizers, strict=True):
        backward(params, [100 * grad for grad in gradients(0)])  # a norm beyond fp16's range
        optimizer.step()
    norm = math.sqrt(sum(param.grad.double().square().sum() for param in theirs))
    assert handle.grad_norm.item() == pytest.approx(norm, rel=1e-5)
    assert_same_bits(ours, theirs)
    assert optimizers[0].state[ours[0]].keys() == optimizers[1].state[theirs[0]].keys()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("way", ["load, then hook", "hook, then load", "distributed", "flattened"])
def test_a_resume_is_exact(way, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as dcp_state

    def start():
        model = torch.nn.ParameterList(weights(SHAPES, torch.bfloat16))
        return model, CautiousCAME(model.parameters(), lr=0.05, backend="reference")

    def train(model, optimizer, steps):
        for step in steps:
            backward(list(model), gradients(step))
            optimizer.step()

    (whole, first), (resumed, second) = start(), start()
    for optimizer in [first] if way == "load, then hook" else [first, second]:
        step_in_backward(optimizer, max_grad_norm=0.1)
    train(whole, first, range(3))
    resumed.load_state_dict(whole.state_dict())
    if "load" in way:
        second.load_state_dict(through_a_file(first.state_dict()))
    else:
        options = dcp_state.StateDictOptions(flatten_optimizer_state_dict=way == "flattened")
        dcp.save(dcp_state.get_optimizer_state_dict(whole, first, options=options), checkpoint_id=tmp_path)
        state = dcp_state.get_optimizer_state_dict(resumed, second, options=options)
        dcp.load(state, checkpoint_id=tmp_path)
        dcp_state.set_optimizer_state_dict(resumed, second, state, options=options)
    if way == "load, then hook":
        step_in_backward(second, max_grad_norm=0.1)
    train(whole, first, range(3, 5))
    train(resumed, second, range(3, 5))
    assert_same_bits(list(resumed), list(whole))


@pytest.mark.gpu
@pytest.mark.parametrize("resumed_on_the_cpu", [False, True])
def test_the_host_never_waits(resumed_on_the_cpu):
    shapes = [(9, 40), (7,)]
    params, grads = weights(shapes, device="cuda"), [grad.cuda() for grad in gradients(0, shapes)]
    handle = step_in_backward(optimizer := Lion(params), max_grad_norm=0.1)
    if resumed_on_the_cpu:  # as in Sana's and PixArt's scripts, which move the model after they load
        backward(params, grads)
        optimizer.step()
        for state in optimizer.state.values():
            state.update({key: value.cpu() for key, value in state.items() if torch.is_tensor(value)})
    try:
        for mode in ("default", "error", "error"):  # the kernels check themselves in the first step
            torch.cuda.set_sync_debug_mode(mode)
            backward(params, grads)
            optimizer.step()
            assert handle.grad_norm.is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")
