"""LoRA through peft: adapters on a frozen transformer, and the files that diffusers and peft load."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from mmopt_plugin.errors import ConfigError, did_you_mean
from mmopt_plugin.trainer.models.transformers import Transformer

FILE_NAME = "pytorch_lora_weights.safetensors"
_ADAPTER = "default"  # peft's name for it, which is in the parameters' names and not in the files


def add_adapters(transformer: Transformer, lora: Mapping[str, Any], seed: int) -> None:
    """Freeze the transformer and add the adapters, in fp32 whatever its own dtype."""
    _check_targets(transformer, lora["target_modules"])
    import peft  # slow: it loads transformers

    torch.manual_seed(seed)
    transformer.requires_grad_(False)
    peft.inject_adapter_in_model(_peft_config(lora, lora["alpha"], lora["dropout"]), transformer, _ADAPTER)
    for parameter in transformer.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def adapter_weights(transformer: Transformer) -> dict[str, Tensor]:
    return {name: weight for name, weight in transformer.named_parameters() if ".lora_" in name}


def as_stored(weights: Mapping[str, Tensor], lora: Mapping[str, Any]) -> dict[str, Tensor]:
    """Rename and scale adapters for a file. They include ``alpha / rank``, which many loaders take as 1."""
    return {_stored_name(name): weight * _scale(name, lora) for name, weight in weights.items()}


def digest_of(base: Transformer) -> str:
    """Return a checksum of the weights under the adapters, which no checkpoint of a LoRA holds."""
    checksum = 0
    for _, weight in sorted(base.state_dict().items()):
        checksum = zlib.crc32(weight.contiguous().numpy().data, checksum)
    return f"{checksum:08x}"


def save_adapters(
    weights: Mapping[str, Tensor], lora: Mapping[str, Any], folder: Path, *, for_peft: bool
) -> None:
    """Write the file that diffusers loads and, if asked, those of peft."""
    scaled = as_stored(weights, lora)
    folder.mkdir(parents=True, exist_ok=True)
    files = {FILE_NAME: "transformer."}
    if for_peft:
        files["adapter_model.safetensors"] = "base_model.model."
        _peft_config(lora, alpha=lora["rank"], dropout=0.0).save_pretrained(str(folder))
    for file_name, prefix in files.items():
        tensors = {prefix + name: weight.contiguous() for name, weight in scaled.items()}
        (folder / file_name).write_bytes(safetensors.torch.save(tensors, metadata={"format": "pt"}))


@torch.no_grad()
def continue_adapters(transformer: Transformer, lora: Mapping[str, Any], folder: Path) -> None:
    """Start the transformer's adapters from saved ones."""
    saved, ours = read_adapters(folder), adapter_weights(transformer)
    if {_stored_name(name): w.shape for name, w in ours.items()} != {n: w.shape for n, w in saved.items()}:
        rank = min(len(weight) for name, weight in saved.items() if ".lora_A." in name)
        raise ConfigError(
            f"lora: to go on training {folder}, give it that run's rank ({rank}) and target_modules."
        )
    for name, weight in ours.items():
        weight.copy_(saved[_stored_name(name)] / _scale(name, lora))


@torch.no_grad()
def merge_adapters(transformer: Transformer, saved: Mapping[str, Tensor]) -> None:
    """Add adapters, as they are stored, to the transformer's own weights."""
    for module in (name.removesuffix(".lora_A.weight") for name in saved if ".lora_A." in name):
        try:
            weight = transformer.get_parameter(f"{module}.weight")
            down, up = (saved[f"{module}.lora_{side}.weight"].flatten(1).float() for side in "AB")
            weight += (up @ down).view_as(weight)
        except (AttributeError, KeyError, RuntimeError) as error:
            raise ConfigError(f"load_from: the LoRA does not fit its pipeline's {module}.") from error


def _peft_config(lora: Mapping[str, Any], alpha: Any, dropout: float) -> Any:
    import peft

    # peft calls alpha an int, and takes any number.
    targets = list(lora["target_modules"])
    return peft.LoraConfig(r=lora["rank"], lora_alpha=alpha, lora_dropout=dropout, target_modules=targets)


def _check_targets(transformer: Transformer, targets: list[str]) -> None:
    """Refuse a target that matches no layer. peft passes over it, as long as another one matches."""
    modules = dict(transformer.named_modules())
    layers = {
        name
        for name, module in modules.items()
        if isinstance(module, nn.Linear) or (isinstance(module, nn.Conv2d) and module.groups == 1)
    }
    for target in targets:
        matches = {name for name in modules if f".{name}".endswith(f".{target}")}
        if not matches or not matches <= layers:
            endings = {re.sub(r"^.*\.(?=[^\d.])", "", name) for name in layers}
            raise ConfigError(
                f"lora.target_modules: {target!r} must be the end of the name of a linear layer or a plain "
                f"convolution. {did_you_mean(target, endings)}"
            )


def read_adapters(folder: Path) -> dict[str, Tensor]:
    try:
        saved = safetensors.torch.load_file(folder / FILE_NAME)
    except (OSError, safetensors.SafetensorError) as error:
        raise ConfigError(f"load_from: cannot read {folder / FILE_NAME}: {error}") from error
    return {name.removeprefix("transformer."): weight for name, weight in saved.items()}


def _stored_name(name: str) -> str:
    return name.replace(f".{_ADAPTER}.", ".")


def _scale(name: str, lora: Mapping[str, Any]) -> float:
    return lora["alpha"] / lora["rank"] if ".lora_B." in name else 1.0
