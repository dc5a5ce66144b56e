"""The optimizers that are compared. All keep their own defaults, but for lr, decay and the settings here."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import pkgutil
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mmopt_plugin.optimizers.report import newton_schulz_operations
from tools.benchmarks.muon import Fp32ForBf16, torchs_operations


@dataclasses.dataclass(frozen=True)
class Entrant:
    class_path: str
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    lr_ratio: float = 1.0  # where its lr search starts, as a multiple of AdamW's start


def _ours(name: str, lr_ratio: float = 1.0, **options: Any) -> Entrant:
    return Entrant(f"mmopt_plugin.{name}", options, lr_ratio)


_MUON = "torch.optim.Muon"
# The better of these on the first seed is the yardstick.
ADAMWS = ("AdamW", "AdamW-beta2-0.95")
ENTRANTS = {
    "AdamW": Entrant("torch.optim.AdamW", dict(fused=True)),
    "AdamW-beta2-0.95": Entrant("torch.optim.AdamW", dict(fused=True, betas=(0.9, 0.95))),
    # This scaling lets one lr serve Muon and the AdamW beside it.
    "torch-Muon": Entrant(_MUON, dict(adjust_lr_fn="match_rms_adamw"), 2),
    "CautiousMuon": _ours("CautiousMuon"),
    "CautiousMuon-torch-iteration": _ours("CautiousMuon", ns_steps=5),
    "CautiousCAME": _ours("CautiousCAME"),
    "CautiousCAME-no-step-limit": _ours("CautiousCAME", step_limit=None),
    "CautiousCAME-4-bits": _ours("CautiousCAME", optim_bits=4),
    # The rules that the two projects' own recipes run.
    "Sana-CAME": _ours("CAMEWrapper", 1 / 16),
    "PixArt-CAME": _ours("CAMEWrapper", 1 / 16, factoring="trailing"),
    "AdamW8bit": _ours("AdamW8bit"),
    "AdamW8bit-nearest": _ours("AdamW8bit", stochastic_rounding=False),
    "cautious-AdamW": _ours("AdamW", cautious=True),
    "Lion": _ours("Lion", 1 / 4),
    "CAdamW": _ours("CAdamW", 1 / 8),
    "DoWG": _ours("DoWG", 512, r_epsilon=1e-3),
    "LARS": _ours("LARS", 512, momentum=0.9),
}


class Stepper:
    """An entrant at work on an fp32 model.

    It steps a copy, whose weights may be in bf16, or flattened to the matrices that torch's Muon insists on.
    """

    def __init__(
        self, entrant: Entrant, lr: float, model: nn.Module, dtype: torch.dtype, decay: float = 0
    ) -> None:
        stepped = copy.deepcopy(model).to(dtype)
        pairs = zip(model.parameters(), stepped.parameters(), strict=True)
        self._copies = {weight: twin for weight, twin in pairs if weight.requires_grad}
        weights = list(self._copies.values())
        optimizer_class = pkgutil.resolve_name(entrant.class_path)
        settings: dict[str, Any] = dict(lr=lr, weight_decay=decay)
        if entrant.class_path == _MUON:
            hidden = _hidden_weights(stepped)
            for weight in hidden:
                weight.data = weight.data.flatten(1)
            self.optimizers = [
                optimizer_class([w for w in weights if w in hidden], **settings, **entrant.options),
                torch.optim.AdamW([w for w in weights if w not in hidden], **settings, fused=True),
            ]
        else:
            params = stepped if optimizer_class.__name__ == "CautiousMuon" else weights
            self.optimizers = [optimizer_class(params, **settings, **entrant.options)]

    @torch.no_grad()
    def step(self, lr: float) -> None:
        for weight, twin in self._copies.items():
            assert weight.grad is not None
            twin.grad, weight.grad = weight.grad.to(twin.dtype).reshape(twin.shape), None
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            with Fp32ForBf16() if isinstance(optimizer, torch.optim.Muon) else contextlib.nullcontext():
                optimizer.step()
        for weight, twin in self._copies.items():
            weight.copy_(twin.view_as(weight))

    def operations(self) -> int:
        """Count those of a step's Newton-Schulz, as a GPU would take it."""
        if isinstance(optimizer := self.optimizers[0], torch.optim.Muon):
            return torchs_operations(tuple(weight.shape) for weight in optimizer.param_groups[0]["params"])
        return newton_schulz_operations(optimizer, torch.device("meta"))

    def bytes_per_parameter(self) -> float:
        states = [state for optimizer in self.optimizers for state in optimizer.state.values()]
        size = sum(value.nbytes for state in states for value in state.values() if isinstance(value, Tensor))
        return size / sum(weight.numel() for weight in self._copies)


def _hidden_weights(model: nn.Module) -> set[Tensor]:
    """What Muon is for: the dense layers and convolutions in the numbered blocks, but not depthwise ones."""
    return {
        layer.weight
        for name, layer in model.named_modules()
        if isinstance(layer, (nn.Linear, nn.Conv2d))
        and re.search(r"\.\d+\.", name)
        and getattr(layer, "groups", 1) == 1
    }
