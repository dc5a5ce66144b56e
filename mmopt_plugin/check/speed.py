"""Times the main classes and came-pytorch, each interleaved with torch's fused AdamW on the same weights."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from mmopt_plugin.backends.newton_schulz import product_dtype
from mmopt_plugin.check import timing
from mmopt_plugin.optimizers import OPTIMIZERS, report
from mmopt_plugin.optimizers.muon import CautiousMuon

COLUMNS = ("optimizer", "back end", "step, ms", "step / fused AdamW's", "state, B per parameter")
MUON_COLUMNS = ("optimizer", "step, ms", "step / fused AdamW's")
_WIDTH = 1152  # PixArt-XL/2's and Sana-0.6B's
# Weights, gradients and two optimizers' state take 24 B. The rest is for temporaries and other programs.
_BYTES_PER_PARAMETER = 48
_REPEATS, _MUON_REPEATS = 7, 3
_CPU_MUON_BYTES = 10**8


def shapes_within(free_bytes: float, most_blocks: int) -> list[tuple[int, ...]]:
    """Return the shapes of as many transformer blocks as fit, or else of one narrower block."""
    width = _WIDTH
    while True:
        layers = [*8 * [(width, width)], (4 * width, width), (width, 4 * width)]
        block: list[tuple[int, ...]] = [shape for layer in layers for shape in (layer, layer[:1])]
        fitting = free_bytes / (_BYTES_PER_PARAMETER * sum(map(math.prod, block)))
        if fitting >= 1 or width <= _WIDTH // 8:
            return block * max(1, int(min(fitting, most_blocks)))
        width //= 2


def shapes_for(device: str) -> list[tuple[int, ...]]:
    if device == "cpu":
        return shapes_within(math.inf, most_blocks=2)
    torch.cuda.empty_cache()
    return shapes_within(torch.cuda.mem_get_info()[0], most_blocks=12)


def muon_rows(shapes: Sequence[tuple[int, ...]], device: str) -> Iterator[tuple[str, ...]]:
    """Time Muon on the matrices of one block, with our iteration and with torch's."""
    params = timing.make_weights(shapes, torch.float32, device)
    optimizers: dict[str, Any] = {
        "torch's fused AdamW": torch.optim.AdamW(params, lr=1e-6, fused=True),
        "CautiousMuon": CautiousMuon([dict(params=params, use_muon=True)], lr=1e-6),
        "with ns_steps=5": CautiousMuon([dict(params=params, use_muon=True)], lr=1e-6, ns_steps=5),
    }
    # It takes bf16, which would be minutes on a device without instructions for it.
    if hasattr(torch.optim, "Muon") and product_dtype(torch.device(device)) != torch.float32:
        optimizers["torch's Muon"] = torch.optim.Muon(params, lr=1e-6)
    times = timing.interleave({name: each.step for name, each in optimizers.items()}, _MUON_REPEATS, device)
    for name, own in list(times.items())[1:]:
        ratio = timing.median_ratio(own, times["torch's fused AdamW"])
        yield name, f"{1e3 * statistics.median(own):.1f}", f"{ratio:.1f}"


def muon_shapes(device: str) -> list[tuple[int, ...]]:
    """Return the matrices of one block: on a CPU a narrow one, since a whole one takes seconds a step."""
    room = _CPU_MUON_BYTES if device == "cpu" else torch.cuda.mem_get_info()[0]
    return [shape for shape in shapes_within(room, most_blocks=1) if len(shape) > 1]


def rows(
    names: Sequence[str], shapes: Sequence[tuple[int, ...]], device: str, deadline: float
) -> Iterator[tuple[str, ...]]:
    params = timing.make_weights(shapes, torch.float32, device)
    count = sum(param.numel() for param in params)
    adamw = torch.optim.AdamW(params, lr=1e-6, fused=True)

    def row(title: str, optimizer: torch.optim.Optimizer) -> tuple[str, ...]:
        times = timing.interleave({"adamw": adamw.step, "own": optimizer.step}, _REPEATS, device)
        return (
            title,
            ", ".join(report.backends(optimizer)),
            f"{1e3 * statistics.median(times['own']):.1f}",
            f"{1 if optimizer is adamw else timing.median_ratio(times['own'], times['adamw']):.2f}",
            f"{(report.state_bytes(optimizer) or 0) / count:.2f}",
        )

    yield row("torch's fused AdamW", adamw)
    builders: dict[str, Any] = {name: OPTIMIZERS[name] for name in names}
    try:
        from came_pytorch import CAME
    except ImportError:
        yield "came-pytorch", "not installed", "", "", ""
    else:
        builders["came-pytorch"] = CAME
    for title, build in builders.items():
        has_time = time.monotonic() < deadline
        yield row(title, build(params, lr=1e-6)) if has_time else (title, "out of time", "", "", "")
