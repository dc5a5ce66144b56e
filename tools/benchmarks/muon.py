"""What Muon's Newton-Schulz iteration costs: time beside other Muons, and operations beside the model."""

from __future__ import annotations

import argparse
import contextlib
import math
import pkgutil
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from mmopt_plugin import CautiousMuon
from mmopt_plugin.backends.newton_schulz import product_dtype
from mmopt_plugin.check import timing
from mmopt_plugin.optimizers.report import newton_schulz_bytes, newton_schulz_operations
from tools.benchmarks.common import build, header, milliseconds, ratio, row
from tools.model_shapes import shapes_of

_TORCH = "torch's Muon"
PEERS: dict[str, tuple[str, dict[str, Any]]] = {
    _TORCH: ("torch.optim.Muon", {}),
    "dion's Muon": ("dion:Muon", {}),
    "Emerging-Optimizers' Muon, five cubic steps": (
        "emerging_optimizers.orthogonalized_optimizers:Muon",
        dict(coefficient_type="cubic5"),
    ),
}
# A model's config, a picture's side in latents, a caption's tokens, and the batch on each GPU.
RECIPES = {
    "Sana-1.6B, 512 px": ("sana_1600m", 16, 300, 64),
    "Sana-1.6B, 1024 px": ("sana_1600m", 32, 300, 8),
    "Sana-0.6B, 512 px": ("sana_600m", 16, 300, 128),
    "PixArt-XL/2, 512 px": ("pixart_xl2", 64, 120, 38),
}
_CARD = torch.device("meta")


class Fp32ForBf16(TorchFunctionMode):
    """Keeps other Muons in fp32. bf16 takes 25 times as long on a CPU without instructions for it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        wants_bf16 = any(value is torch.bfloat16 for value in (*args, *(kwargs or {}).values()))
        if func is Tensor.bfloat16 or (func is Tensor.to and wants_bf16):
            return args[0].clone()
        return func(*args, **(kwargs or {}))


def against_other_muons(args: argparse.Namespace) -> None:
    """CautiousMuon's step and other packages' over torch's Muon's, on the matrices of one block."""
    dtype = product_dtype(torch.device(args.device))
    precision = Fp32ForBf16 if dtype == torch.float32 else contextlib.nullcontext
    title = f"Our products are in {dtype}, and the others' in {'fp32' if dtype == torch.float32 else 'bf16'}"
    header(title, "matrices", "optimizer", "ms", f"over {_TORCH}")
    for model in args.models or ["pixart", "sana-0.6b"]:
        flattened = [(s[0], math.prod(s[1:])) for s in shapes_of(model, args.blocks or 1)]
        shapes = [shape for shape in flattened if min(shape) > 9 or model == "lora"]
        params = timing.make_weights(shapes, torch.float32, args.device)
        steps = {"ours": build("CautiousMuon", params, args).step}
        for name, (path, settings) in PEERS.items():
            try:
                steps[name] = _step_of(pkgutil.resolve_name(path)(params, lr=1e-6, **settings), precision)
            except ImportError as error:
                row(model, name, f"skipped: {error}", "")
        times = timing.interleave(steps, args.rounds, args.device)
        for name in steps:
            row(model, name, milliseconds(times[name]), ratio(times, name, _TORCH))


def _step_of(optimizer: Any, precision: Any) -> timing.Step:
    def step() -> None:
        with precision():
            optimizer.step()

    return step


def torchs_operations(shapes: Iterable[Sequence[int]]) -> int:
    """Count those of torch's Muon on these matrices: five steps of whole products."""
    return sum(20 * r * r * c + 10 * r**3 for r, c in map(sorted, shapes))


def beside_the_model(args: argparse.Namespace) -> None:
    """Newton-Schulz's operations on each GPU under DDP, as a share of the model's, and the bytes it sends."""
    from mmopt_plugin.trainer.config.config_file import read_config
    from mmopt_plugin.trainer.config.shipped import shipped_configs
    from mmopt_plugin.trainer.models.transformers import build_transformer, predict

    shared = (f"shared by {count}" for count in args.gpus)
    most = max(args.gpus)
    sizes = (f"{what} each of {most}, GB" for what in ("sent by", "received by", "temporaries on"))
    header(
        "Counted, not timed", "model", "batch", "model, TFLOP", "torch's iteration", "ours", *shared, *sizes
    )
    for name, (config, side, tokens, batch) in RECIPES.items():
        settings = read_config(shipped_configs() / f"_base_/models/{config}.py")["model"]
        with _CARD, FlopCounterMode(display=False) as counter:
            model = build_transformer(
                {**settings, "sample_size": side, "num_layers": args.blocks or settings["num_layers"]}
            )
            text = torch.empty(batch, tokens, settings["caption_channels"])
            noisy = torch.empty(batch, settings["in_channels"], side, side)
            predict(model, noisy, torch.empty(batch), text, torch.empty(batch, tokens))
        # Backward takes twice the forward, and checkpointing repeats the forward.
        own = 4 * counter.get_total_flops()
        ours = CautiousMuon(model)
        shapes = [sorted(shape) for route in ours.routing().values() for shape in route.matrices]
        counts = [
            torchs_operations(shapes),
            *(newton_schulz_operations(ours, _CARD, count) for count in (1, *args.gpus)),
        ]
        results = 2 * sum(map(math.prod, shapes))  # bytes of bf16
        amounts = results / most, results - results / most, newton_schulz_bytes(ours, _CARD, most)
        shares = (f"{count / own:.1%}" for count in counts)
        row(name, batch, f"{own / 1e12:.0f}", *shares, *(f"{amount / 1e9:.2f}" for amount in amounts))
