"""What the subcommands share: our optimizers as users build them, a cheap backward pass, and tables."""

from __future__ import annotations

import argparse
import ast
import contextlib
import ctypes
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmopt_plugin import step_in_backward
from mmopt_plugin.check import timing
from mmopt_plugin.check.timing import Step
from mmopt_plugin.optimizers import OPTIMIZERS

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
SETTINGS: dict[str, dict[str, Any]] = {
    "CAME": {"factoring": "matrix"},
    **{name: {"momentum": 0.9} for name in OPTIMIZERS if "LARS" in name},
}


def setting(text: str) -> tuple[str, Any]:
    key, value = text.split("=", 1)
    try:
        return key, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return key, value  # a bare word


def a_group_each(params: Sequence[Tensor]) -> list[dict[str, Any]]:
    return [{"params": [param]} for param in params]


def build(name: str, groups: Any, args: argparse.Namespace, **settings: Any) -> Any:
    """Build an optimizer on a named back end, so that a kernel which cannot run is an error, not a figure."""
    backend = "triton" if args.device == "cuda" else "cpu"
    settings = {"lr": 1e-6, "backend": backend, **SETTINGS.get(name, {}), **settings, **dict(args.set)}
    return OPTIMIZERS[name](groups, **settings)


def end_of_iteration(optimizer: Any, in_backward: bool, max_grad_norm: float | None) -> timing.Step:
    """Return what a training loop calls after ``backward()``."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    if in_backward:
        step_in_backward(optimizer, max_grad_norm=max_grad_norm or None)

    def finish() -> None:
        if max_grad_norm and not in_backward:
            torch.nn.utils.clip_grad_norm_(params, max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()

    return finish


def in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def header(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def milliseconds(times: Sequence[float]) -> str:
    return f"{1e3 * statistics.median(times):.1f}"


def ratio(times: Mapping[str, Sequence[float]], of: str, to: str) -> str:
    return f"{timing.median_ratio(times[of], times[to]):.2f}×"


def added_peak_bytes(step: Step, device: str) -> int | None:
    """Measure how far a step raises the peak above the memory in use. None where that cannot be done."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before

    with contextlib.suppress(OSError, AttributeError, TypeError):
        before = reset_resident_peak()
        step()
        return max(resident_peak() - before, 0)
    return None


def resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def reset_resident_peak() -> int:
    """Reset the process's peak of resident memory, and return its bytes now. It needs Linux and glibc."""
    ctypes.CDLL(None).malloc_trim(0)  # or a temporary could hide in memory that was freed earlier
    Path("/proc/self/clear_refs").write_text("5")
    return resident_peak()
