"""What the trainer needs to know about a kind of data and the model that learns it."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from mmopt_plugin.trainer.data.batches import Examples
from mmopt_plugin.trainer.models.objectives import Objective
from mmopt_plugin.trainer.models.transformers import Transformer


@dataclasses.dataclass(frozen=True)
class Samples:
    images: list[np.ndarray]  # uint8: (height, width) or (height, width, 3)
    captions: list[str]  # of the first images
    columns: int
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)


class InputSize(NamedTuple):
    latent_side: int
    text_tokens: int


class Task(Protocol):
    """Made from a ``TrainConfig``, which it checks without reading data or weights."""

    @property
    def vae_factor(self) -> int:
        """Pixels per latent, along one side."""

    def blank_transformer(self) -> Transformer:
        """The architecture with random weights, on the default device. Downloads no weights."""

    def input_size(self, transformer: Transformer) -> InputSize:
        """What the config says of an example, without reading the data."""

    def initial_transformer(self) -> Transformer:
        """The model that training starts from, on the CPU, with its dtype, adapters and frozen parts."""

    def objective(self) -> Objective: ...

    def examples(self) -> Examples:
        """Every process calls this together."""

    def sample(self, transformer: Transformer) -> Samples: ...

    def write_origin(self, folder: Path) -> None:
        """Note beside exported weights what they need in order to generate."""
