"""The time of ``optimizer.step()`` on large weights."""

from __future__ import annotations

import argparse
import importlib
import itertools
import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from mmopt_plugin.check import timing
from mmopt_plugin.optimizers import report
from tools.benchmarks.common import (
    DTYPES,
    SETTINGS,
    a_group_each,
    added_peak_bytes,
    build,
    header,
    milliseconds,
    ratio,
    row,
)
from tools.model_shapes import shapes_of

PEERS = {
    "CAMEWrapper": {
        "came-pytorch": "came_pytorch.CAME",
        "torch.compile": "tools.benchmarks.compiled_came.CompiledCAME",
    },
    "CAME": {"pytorch-optimizer": "pytorch_optimizer.CAME"},
    "AdamW": {"torch, fused": "torch.optim.AdamW"},
    "Lion": {"lion-pytorch": "lion_pytorch.Lion"},
    **{
        name: {"bitsandbytes": f"bitsandbytes.optim.{name}"}
        for name in ("AdamW8bit", "Lion8bit", "LARS", "LARS8bit", "LARS32bit", "PytorchLARS")
    },
}
PEER_SETTINGS: dict[str, dict[str, Any]] = {**SETTINGS, "CAME": {}, "AdamW": {"fused": True}}


def build_peer(name: str, title: str, groups: Any) -> Any:
    module, _, cls = PEERS[name][title].rpartition(".")
    return getattr(importlib.import_module(module), cls)(groups, lr=1e-6, **PEER_SETTINGS.get(name, {}))


class _Bench:
    """One model's weights, and two yardsticks: fused AdamW, and an in-place sum for the bandwidth."""

    def __init__(self, model: str, blocks: int, device: str) -> None:
        shapes = shapes_of(model, blocks or None)
        self._device, self._count = device, sum(map(math.prod, shapes))
        self._groups: Any = list if model == "lora" else a_group_each
        self._fp32, self._bf16 = (timing.make_weights(shapes, dtype, device) for dtype in DTYPES.values())
        self._adamw = torch.optim.AdamW(self._groups(self._fp32), lr=1e-6, fused=True)
        self._stream = [torch.ones(1 << 26, device=device) for _ in range(2)]
        grouping = "one group" if model == "lora" else "one group each"
        title = f"{model}: {len(shapes)} tensors in {grouping}, {self._count / 1e6:.1f} M parameters"
        header(title, "optimizer", "time", "ms", "bf16 / fp32", "state, B", "bandwidth", "added peak")

    def row(self, title: str, make: Callable[..., Any] | None, rounds: int, *, bf16: bool = False) -> None:
        optimizer = self._adamw if make is None else make(self._groups(self._fp32))
        steps: dict[str, timing.Step] = {"stream": partial(self._stream[0].add_, self._stream[1])}
        steps["adamw"] = self._adamw.step
        if make is not None:
            steps["fp32"] = optimizer.step
            if bf16:
                steps["bf16"] = make(self._groups(self._bf16)).step
        times = timing.interleave(steps, rounds, self._device)
        own = times.setdefault("fp32", times["adamw"])
        state = (report.state_bytes(optimizer) or 0) / self._count
        # The least that a step can move: read the gradient, and read and write the weight and the state.
        traffic = (12 + 2 * state) * self._count / (12 * self._stream[0].numel())
        added = added_peak_bytes(optimizer.step, self._device)
        if make is None:
            bandwidth = 12 * self._stream[0].numel() / statistics.median(times["stream"])
            title += f" (100% is {bandwidth / 1e9:.0f} GB/s)"
        row(
            title,
            ratio(times, "fp32", "adamw"),
            milliseconds(own),
            ratio(times, "bf16", "fp32") if bf16 else "",
            f"{state:.2f}",
            f"{traffic * timing.median_ratio(times['stream'], own):.0%}",
            "" if added is None else f"{added / (4 * self._count):.1%}",
        )


def against_adamw(args: argparse.Namespace) -> None:
    """A step over fused AdamW's: on four blocks of PixArt and Sana, or on a GPU on all of Sana-1.6B."""
    models, blocks = (["sana-1.6b"], 0) if args.device == "cuda" else (["pixart", "sana-0.6b"], 4)
    for model in args.models or models:
        bench = _Bench(model, blocks if args.blocks is None else args.blocks, args.device)
        bench.row("fused AdamW", None, args.rounds)
        for name in args.optimizers:
            bench.row(f"`{name}`", partial(build, name, args=args), args.rounds, bf16=True)
            for peer in () if args.no_peers else PEERS.get(name, ()):
                try:
                    bench.row(f"↳ {peer}", partial(build_peer, name, peer), min(args.rounds, 3))
                except Exception as error:  # a peer that is missing or broken here must not end the run
                    row(f"↳ {peer}", f"skipped: {error!r:.80}")
        del bench


def channels_last(args: argparse.Namespace) -> None:
    """A step on channels_last weights over one on contiguous weights."""
    header("ResNet-18", "optimizer", "weights", "contiguous, ms", "channels_last / contiguous")
    for name, key in itertools.product(args.optimizers, DTYPES):
        plain, last = (
            timing.make_weights(shapes_of("resnet-18"), DTYPES[key], args.device) for _ in range(2)
        )
        for tensor in (each for param in last for each in (param, param.grad) if param.dim() == 4):
            assert tensor is not None
            tensor.data = tensor.data.contiguous(memory_format=torch.channels_last)
        steps = {"plain": build(name, plain, args).step, "last": build(name, last, args).step}
        times = timing.interleave(steps, args.rounds, args.device)
        row(f"`{name}`", key, milliseconds(times["plain"]), ratio(times, "last", "plain"))


def scaling(args: argparse.Namespace) -> None:
    """The CPU's time for each parameter on all of Sana-0.6B, over that on four of its blocks."""
    models = {
        key: timing.make_weights(shapes_of("sana-0.6b", blocks), torch.float32, "cpu")
        for key, blocks in {"whole": None, "blocks": 4}.items()
    }
    whole, blocks = (sum(param.numel() for param in params) for params in models.values())
    header("Sana-0.6B", "optimizer", "time per parameter, whole model / four blocks", "added peak")
    for name in args.optimizers:
        steps = {key: build(name, a_group_each(params), args).step for key, params in models.items()}
        times = timing.interleave(steps, args.rounds, "cpu")
        added = added_peak_bytes(steps["whole"], "cpu")
        share = timing.median_ratio(times["whole"], times["blocks"]) * blocks / whole
        row(f"`{name}`", f"{share:.2f}×", "" if added is None else f"{added / (4 * whole):.2%}")
        del steps
