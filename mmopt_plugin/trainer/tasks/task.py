"""What the trainer needs to know about a kind of data and the model that learns it."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from mmopt_plugin.trainer.data.batches import Examples
from mmopt_plugin.trainer.models.objectives import Objective
from mmopt_plugin.trainer.models.transformers import Transformer
from mmopt_plugin.trainer.tasks.history import NO_HISTORY, History


@dataclasses.dataclass(frozen=True)
class Samples:
    """Pictures that the model has drawn."""

    images: list[np.ndarray]  # uint8: (height, width) or (height, width, 3)
    captions: list[str]  # of the first images
    columns: int
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)


class Sizes(NamedTuple):
    """The sizes of the data and of the other models, for the plan of memory."""

    latent_side: int
    text_tokens: int
    # The bytes that a pipeline's other models take on the device while they work:
    vae_encoder: int = 0
    vae_decoder: int = 0
    text_encoder: int = 0


class Task(Protocol):
    """A kind of data and its model. Making one checks the config, and reads no data or weights.

    The methods that have a body are those of a task without a pretrained pipeline.
    """

    base_digest: str | None = None  # of a LoRA's frozen model, once that is loaded

    @property
    def vae_factor(self) -> int:
        """Pixels per latent, along one side."""

    def blank_transformer(self) -> Transformer:
        """Build the architecture with random weights, on the default device. Downloads no weights."""

    def pretrained_architecture(self) -> dict[str, Any] | None:
        """Return the ``config.json`` of the transformer that training starts from, if it has one."""
        return None

    def sizes(self, transformer: Transformer) -> Sizes:
        """Work out the sizes that the plan needs, without reading data or weights."""

    def initial_transformer(self) -> Transformer:
        """Load the model to train, on the CPU, with its dtype, adapters and frozen parts."""

    def base_transformer(self) -> Transformer:
        """Load the model that training starts from, in fp32 and without adapters."""

    def check_base(self, digest: str | None, asked_by: str) -> None:
        """Refuse adapters that were trained on another frozen model than the one that was loaded."""
        return

    def empty_caption(self) -> Tensor:
        """Return the empty caption's features, padded as Sana's and PixArt's own classes keep them."""

    def objective(self) -> Objective:
        """Return what the model learns to predict."""

    def scheduler(self, flow_shift: float | None) -> dict[str, Any] | None:
        """Return the config of the scheduler that samples with this shift, if the pipeline has one."""
        return None

    def examples(self, history: History = NO_HISTORY) -> Examples:
        """Read and encode the data. Every process calls this together."""

    def denoise(self, transformer: Transformer) -> Tensor | None:
        """Return the latents of the samples, on the CPU, or None if there is nothing to draw."""

    def decode(self, latents: Tensor) -> Samples:
        """Turn the latents of the samples into pictures."""

    def origin(self) -> dict[str, Any] | None:
        """Name the pipeline and the weights that the run started from, which its results need."""
        return None
