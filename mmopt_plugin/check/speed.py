"""Times the main classes and came-pytorch, each interleaved with torch's fused AdamW on the same weights."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from mmopt_plugin.check import timing
from mmopt_plugin.optimizers import OPTIMIZERS, report

COLUMNS = ("optimizer", "back end", "step, ms", "step / fused AdamW's", "state, B per parameter")
_WIDTH = 1152  # PixArt-XL/2's and Sana-0.6B's
# Weights, gradients and two optimizers' state take 24 B. The rest is for temporaries and other programs.
_BYTES_PER_PARAMETER = 48
_REPEATS = 7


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
