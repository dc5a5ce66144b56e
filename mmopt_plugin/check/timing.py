"""What the check and the benchmarks share: weights to step, and interleaved timing."""

from __future__ import annotations

import contextlib
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Step = Callable[[], Any]


def make_weights(shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, device: str) -> list[Tensor]:
    params = [torch.empty(shape, dtype=dtype, device=device).normal_(std=0.02) for shape in shapes]
    for param in params:
        param.requires_grad_().grad = torch.empty_like(param).normal_(std=1e-3)
    return params


def seconds(step: Step, device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    step()
    wait()
    return time.perf_counter() - start


def interleave(
    steps: Mapping[str, Step], repeats: int, device: str, prepare: Callable[[str], None] | None = None
) -> dict[str, list[float]]:
    """Time the steps in turn, again and again, so that a noisy moment hits all of them alike.

    ``prepare`` runs before each step, with its name, and is not timed.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(2 + repeats):
        for name, step in steps.items():
            if prepare:
                prepare(name)
            times[name].append(seconds(step, device))
    return {name: measured[2:] for name, measured in times.items()}


def median_ratio(times: Sequence[float], baseline: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(times, baseline, strict=True))


def describe_machine(device: str) -> str:
    if device == "cuda":
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info())
        return (
            f"{torch.cuda.get_device_name()}, {free:.1f} of {total:.1f} GiB free, torch {torch.__version__}"
        )
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({capability}), {torch.get_num_threads()} threads, torch {torch.__version__}"


class _ReadyGradient(torch.autograd.Function):
    """A layer whose backward pass hands over a finished gradient, and so costs next to nothing itself."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, param: Tensor, grad: Tensor, is_copied: bool) -> Tensor:
        ctx.grad, ctx.is_copied = grad, is_copied
        return loss.view(())

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        # Autograd keeps a new alias without copying it.
        return loss_grad, ctx.grad.clone() if ctx.is_copied else ctx.grad.detach(), None, None


def backward_pass(params: Sequence[Tensor], grads: Sequence[Any], *, copies: bool = False) -> Step:
    """Make a real backward pass, in which the gradients arrive one by one, from the last to the first.

    With ``copies``, each takes memory of its own as it arrives, as a model's would.
    """
    loss = params[0].new_zeros(())
    for param, grad in zip(params, grads, strict=True):
        loss, param.grad = _ReadyGradient.apply(loss, param, grad, copies), None
    return lambda: loss.backward(retain_graph=True)
