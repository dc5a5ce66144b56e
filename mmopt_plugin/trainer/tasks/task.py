"""What the trainer needs to know about a kind of data and the model that learns it."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from mmopt_plugin.trainer.data.batches import Examples
from mmopt_plugin.trainer.models.objectives import Objective
from mmopt_plugin.trainer.models.transformers import Transformer
from mmopt_plugin.trainer.tasks.history import History


@dataclasses.dataclass(frozen=True)
class Samples:
    images: list[np.ndarray]  # uint8: (height, width) or (height, width, 3)
    captions: list[str]  # of the first images
    columns: int
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)


class Sizes(NamedTuple):
    latent_side: int
    text_tokens: int
    # The bytes that a pipeline's other models take on the device while they work:
    vae_encoder: int = 0
    vae_decoder: int = 0
    text_encoder: int = 0


class Task(Protocol):
    """Made from a ``TrainConfig``, which it checks without reading data or weights."""

    base_digest: str | None  # of a LoRA's frozen model, once that is loaded

    @property
    def vae_factor(self) -> int:
        """Pixels per latent, along one side."""

    def blank_transformer(self) -> Transformer:
        """The architecture with random weights, on the default device. Downloads no weights."""

    def pretrained_architecture(self) -> dict[str, Any] | None:
        """The ``config.json`` of the transformer that training starts from, if it has one."""

    def sizes(self, transformer: Transformer) -> Sizes:
        """What the config says, without reading data or weights."""

    def initial_transformer(self) -> Transformer:
        """The model that training starts from, on the CPU, with its dtype, adapters and frozen parts."""

    def base_transformer(self) -> Transformer:
        """The same model in fp32, before any adapters."""

    def check_base(self, digest: str | None, asked_by: str) -> None:
        """Refuse adapters that were trained on another frozen model than the one that was loaded."""

    def empty_caption(self) -> Tensor:
        """Its features, padded to the longest caption, as Sana's and PixArt's own classes keep them."""

    def objective(self) -> Objective: ...

    def scheduler(self, flow_shift: float | None) -> dict[str, Any] | None:
        """The config of the scheduler that samples with this shift, if the model has a pipeline with one."""

    def examples(self, history: History | None = None) -> Examples:
        """Every process calls this together."""

    def denoise(self, transformer: Transformer) -> Tensor | None:
        """The latents of the samples, on the CPU, or None if there is nothing to draw."""

    def decode(self, latents: Tensor) -> Samples: ...

    def write_origin(self, folder: Path, base_digest: str | None) -> None:
        """Note beside exported weights what they need in order to generate."""
