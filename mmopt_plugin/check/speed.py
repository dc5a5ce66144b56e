"""Times the main classes beside their peers on the blocks of a Sana, and measures their peaks of memory."""

from __future__ import annotations

import gc
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mmopt_plugin.backends.newton_schulz import product_dtype
from mmopt_plugin.check import timing
from mmopt_plugin.optimizers import OPTIMIZERS, report
from mmopt_plugin.optimizers.base import FusedOptimizer
from mmopt_plugin.optimizers.in_backward import step_in_backward
from mmopt_plugin.optimizers.muon import CautiousMuon

Shapes = Sequence[tuple[int, ...]]

COLUMNS = (
    *("optimizer", "back end", "step, ms", "step / fused AdamW's", "in backward / fused AdamW's"),
    *("state, B", "peak, B", "peak in backward, B"),
)
MUON_COLUMNS = ("optimizer", "step, ms", "step / torch's Muon's", "step / fused AdamW's")
_ADAMW, _TORCH_MUON = "torch's fused AdamW", "torch's Muon"
_WIDTH, _BLOCKS = 2240, 20  # Sana-1.6B's
# Two optimizers with their weights and gradients take up to 32 B. The rest is for temporaries.
_BYTES_PER_PARAMETER = 40
_REPEATS, _MUON_REPEATS = 7, 3
_CPU_BYTES, _CPU_MUON_BYTES = 16 * 10**8, 2 * 10**8


def shapes_within(free_bytes: float, most_blocks: int = _BLOCKS) -> list[tuple[int, ...]]:
    """Return the shapes of as many of Sana's blocks as fit. A small device gets narrower ones."""
    width = _WIDTH
    while True:
        hidden = 5 * width
        layers = [*8 * [(width, width)], (hidden, width, 1, 1), (hidden, 1, 3, 3), (width, hidden // 2, 1, 1)]
        block: list[tuple[int, ...]] = [shape for layer in layers for shape in (layer, layer[:1])]
        fitting = free_bytes / (_BYTES_PER_PARAMETER * sum(map(math.prod, block)))
        if fitting >= min(most_blocks, 4) or width <= 64:
            return block * max(1, int(min(fitting, most_blocks)))
        width = width // 64 * 32


def shapes_for(device: str) -> list[tuple[int, ...]]:
    if device == "cpu":
        return shapes_within(_CPU_BYTES)
    torch.cuda.empty_cache()
    return shapes_within(torch.cuda.mem_get_info()[0])


def muon_shapes(device: str) -> list[tuple[int, ...]]:
    """Return the matrices of one block: on a CPU a narrow one, since a whole one takes seconds a step."""
    room = _CPU_MUON_BYTES if device == "cpu" else torch.cuda.mem_get_info()[0]
    return [shape[:2] for shape in shapes_within(room, most_blocks=1) if shape[1:2] > (1,)]


def muon_rows(shapes: Shapes, device: str) -> Iterator[tuple[str, ...]]:
    """Time Muon with our iteration and with torch's, and torch's own class."""
    params = timing.make_weights(shapes, torch.float32, device)
    optimizers: dict[str, Any] = {
        _ADAMW: torch.optim.AdamW(params, lr=1e-6, fused=True),
        "CautiousMuon": CautiousMuon([dict(params=params, use_muon=True)], lr=1e-6),
        "with ns_steps=5": CautiousMuon([dict(params=params, use_muon=True)], lr=1e-6, ns_steps=5),
    }
    # It takes bf16, which would be minutes on a device without instructions for it.
    if hasattr(torch.optim, "Muon") and product_dtype(torch.device(device)) != torch.float32:
        optimizers[_TORCH_MUON] = torch.optim.Muon(params, lr=1e-6)
    times = timing.interleave({name: each.step for name, each in optimizers.items()}, _MUON_REPEATS, device)
    for name, own in list(times.items())[1:]:
        ratios = (_ratio(own, times.get(peer)) for peer in (_TORCH_MUON, _ADAMW))
        yield name, _milliseconds(own), *ratios


def rows(
    names: Sequence[str], shapes: Shapes, dtype: torch.dtype, device: str, deadline: float
) -> Iterator[tuple[str, ...]]:
    """Yield a row for each class on weights of this dtype. AdamW's are fp32, which it needs to learn."""
    reference = timing.make_weights(shapes, torch.float32, device)
    adamw = torch.optim.AdamW(reference, lr=1e-6, fused=True)
    times = timing.interleave({_ADAMW: adamw.step}, _REPEATS, device)[_ADAMW]
    yield _ADAMW, "torch", _milliseconds(times), "1.00", "", _state_size(adamw, shapes), "", ""
    builders: dict[str, Any] = {name: OPTIMIZERS[name] for name in names}
    try:
        from came_pytorch import CAME
    except ImportError:
        yield "came-pytorch", "not installed", *[""] * (len(COLUMNS) - 2)
    else:  # on 1×1 convolutions it would keep 20 B
        builders["came-pytorch"] = lambda params, lr: CAME(map(_as_matrix, params), lr=lr)
    for title, build in builders.items():
        if time.monotonic() < deadline:
            yield title, *_measure(build, shapes, dtype, adamw.step, device)
        else:
            yield title, "out of time", *[""] * (len(COLUMNS) - 2)


def _as_matrix(param: Any) -> Tensor:
    if param.dim() > 2:
        grad, param.grad = param.grad.flatten(1), None
        param.data = param.data.flatten(1)
        param.grad = grad
    return param


def _measure(
    build: Any, shapes: Shapes, dtype: torch.dtype, adamw: timing.Step, device: str
) -> Sequence[str]:
    gc.collect()
    count, before = sum(map(math.prod, shapes)), torch.cuda.memory_allocated() if device == "cuda" else 0
    params = timing.make_weights(shapes, dtype, device)
    optimizer, grads = build(params, lr=1e-6), [param.grad for param in params]
    plain = timing.interleave({_ADAMW: adamw, "own": optimizer.step}, _REPEATS, device)
    backends, state = ", ".join(report.backends(optimizer)), _state_size(optimizer, shapes)
    timed_plain = backends, _milliseconds(plain["own"]), _ratio(plain["own"], plain[_ADAMW])
    if not isinstance(optimizer, FusedOptimizer):
        return *timed_plain, "", state, "", ""

    def peak() -> str:
        """Measure weights, state, gradients and temporaries. The gradients' originals are no part of it."""
        if device != "cuda":
            return ""
        backward = timing.backward_pass(params, grads, copies=True)
        torch.cuda.reset_peak_memory_stats()
        backward()
        optimizer.step()
        optimizer.zero_grad()
        return f"{(torch.cuda.max_memory_allocated() - before) / count - dtype.itemsize:.2f}"

    plain_peak = peak()
    step_in_backward(optimizer, max_grad_norm=None)
    backward = timing.backward_pass(params, grads)
    steps = {_ADAMW: adamw, "own": lambda: (backward(), optimizer.step())}
    hooked = timing.interleave(steps, _REPEATS, device)
    return *timed_plain, _ratio(hooked["own"], hooked[_ADAMW]), state, plain_peak, peak()


def _state_size(optimizer: torch.optim.Optimizer, shapes: Shapes) -> str:
    return f"{(report.state_bytes(optimizer) or 0) / sum(map(math.prod, shapes)):.2f}"


def _milliseconds(times: Sequence[float]) -> str:
    return f"{1e3 * statistics.median(times):.1f}"


def _ratio(times: Sequence[float], baseline: Sequence[float] | None) -> str:
    return f"{timing.median_ratio(times, baseline):.2f}" if baseline else ""
