"""What the optimizers train from scratch. A seed fixes the first weights and the batches."""

from __future__ import annotations

import abc
import dataclasses
import functools
import sysconfig
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from mmopt_plugin.trainer.config.config_file import read_config
from mmopt_plugin.trainer.config.shipped import shipped_configs
from mmopt_plugin.trainer.data.batches import Batch
from mmopt_plugin.trainer.models.objectives import DiffusionModel, FlowMatching
from mmopt_plugin.trainer.models.transformers import build_transformer
from mmopt_plugin.trainer.tasks.digits import DigitExamples

HELD_OUT_SEED = 1000


class Task(abc.ABC):
    @abc.abstractmethod
    def model(self) -> nn.Module:
        """Initialised from torch's global generator."""

    @abc.abstractmethod
    def training_batch(self, size: int, random: Generator) -> Any: ...

    @abc.abstractmethod
    def held_out_batch(self) -> Any:
        """The same for every seed."""

    def loss(self, model: Any, batch: Any) -> Tensor:
        return model(batch)

    def samples(self, model: Any) -> Tensor | None:
        """Return a sheet of what the model draws, as grey bytes, if it draws."""
        return None


def split(examples: Tensor) -> tuple[Tensor, Tensor]:
    """For training, and the last fifth to hold out."""
    first_held_out = len(examples) * 4 // 5
    return examples[:first_held_out], examples[first_held_out:]


def draw(examples: Tensor, size: int, random: Generator) -> Tensor:
    return examples[torch.randint(len(examples), (size,), generator=random)]


@dataclasses.dataclass(frozen=True)
class SourceCode(Task):
    """A small Llama predicts the next character of Python's standard library."""

    layers: int = 4
    length: int = 48
    width: int = 96

    @functools.cached_property
    def _passages(self) -> Tensor:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        words = [word for file in files for word in file.read_bytes().split()]
        text = torch.frombuffer(bytearray(b" ".join(words)), dtype=torch.uint8).clamp(max=127)
        return text.unfold(0, self.length + 1, self.length + 1).long()

    def model(self) -> nn.Module:
        sizes: dict[str, Any] = dict(hidden_size=self.width, num_attention_heads=self.width // 32)
        sizes["intermediate_size"] = self.width * 8 // 3
        return LlamaForCausalLM(LlamaConfig(vocab_size=128, num_hidden_layers=self.layers, **sizes))

    def training_batch(self, size: int, random: Generator) -> Tensor:
        return draw(split(self._passages)[0], size, random)

    def held_out_batch(self) -> Tensor:
        return draw(split(self._passages)[1], 512, Generator().manual_seed(HELD_OUT_SEED))

    def loss(self, model: Any, batch: Tensor) -> Tensor:
        logits = model(batch[:, :-1], use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


class DigitDiffusion(Task):
    """The demo's Sana learns flow matching on scikit-learn's 8×8 digits."""

    @functools.cached_property
    def _config(self) -> dict[str, Any]:
        return read_config(shipped_configs() / "_base_/models/sana_tiny.py")["model"]

    @functools.cached_property
    def _digits(self) -> DigitExamples:
        return DigitExamples(self._config["caption_channels"])

    def model(self) -> nn.Module:
        return DiffusionModel(build_transformer(self._config), FlowMatching())

    def training_batch(self, size: int, random: Generator) -> Batch:
        training, _ = split(torch.arange(len(self._digits)))
        return self._noised(draw(training, size, random), random)

    def held_out_batch(self) -> Batch:
        _, held_out = split(torch.arange(len(self._digits)))
        return self._noised(held_out.repeat(4), Generator().manual_seed(HELD_OUT_SEED))

    def _noised(self, indices: Tensor, random: Generator) -> Batch:
        images, captions = map(
            torch.stack, zip(*map(self._digits.__getitem__, indices.tolist()), strict=True)
        )
        noise, quantiles = (
            torch.randn(images.shape, generator=random),
            torch.rand(len(images), generator=random),
        )
        return Batch(images, noise, quantiles, captions, torch.ones(len(images), 1))
