"""scikit-learn's 8×8 digits: flow matching on pixels, with the one-hot label as the caption."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.models.objectives import FlowMatching, Objective, with_noise_levels
from mmopt_plugin.trainer.models.trainable import prepare
from mmopt_plugin.trainer.models.transformers import Transformer, build_transformer, parse_model, predict
from mmopt_plugin.trainer.tasks.history import History
from mmopt_plugin.trainer.tasks.task import Samples, Sizes

_CLASSES = 10
_SHAPE = (1, 8, 8)
_SAMPLES_PER_CLASS, _SHOWN_PER_CLASS = 20, 5
_SAMPLING_STEPS = 20
_PIPELINE_KEYS = (
    *("load_from", "load_transformer_from", "variant", "lora"),
    *("image_size", "model_max_length", "validation_prompts"),
)


class DigitExamples:
    def __init__(
        self, caption_channels: int, validation_share: float | None = None, history: History | None = None
    ) -> None:
        digits = load_digits()
        self.images = torch.tensor(digits.images, dtype=torch.float32).view(-1, *_SHAPE) / 8 - 1
        self.labels = digits.target.tolist()
        self.captions = torch.eye(_CLASSES, caption_channels).unsqueeze(1)
        self.empty_text = torch.zeros(1, caption_channels)
        indices = range(len(self.labels))
        marks = {str(index): (str(index),) for index in indices}
        earlier = (history or History()).split_of(marks, int)
        names = earlier.choose(marks, validation_share)
        self.split = earlier.after(
            (marks[name] for name in marks.keys() - names), map(marks.__getitem__, names)
        )
        chosen = set(map(int, names))
        self.held_out = sorted(chosen)
        self.buckets = {"8x8": [index for index in indices if index not in chosen]}

    def noise_seed(self, index: int) -> int:
        return index

    def __len__(self) -> int:
        return len(self.labels) - len(self.held_out)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.images[index], self.captions[self.labels[index]]

    def varied(self, index: int, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        return self[index]


class Digits:
    vae_factor = 1
    base_digest: str | None = None

    def __init__(self, config: TrainConfig) -> None:
        for key in _PIPELINE_KEYS:
            if getattr(config, key):
                raise ConfigError(f"{key} is for data of type 'ImageFolder', not for 'Digits'.")
        if config.model is None:
            raise ConfigError("The config has no model: add model = dict(type=...).")
        self._config = config
        self._validation_share = config.dataset.validation_share
        self._model = config.model
        self._seed = config.seed
        self._caption_channels = parse_model(config.model)[1].get("caption_channels") or 0
        if self._caption_channels < _CLASSES:
            raise ConfigError(f"model.caption_channels must be at least {_CLASSES}, one for each digit.")

    def blank_transformer(self) -> Transformer:
        return build_transformer(self._model)

    def pretrained_architecture(self) -> None:
        return None

    def sizes(self, transformer: Transformer) -> Sizes:
        return Sizes(_SHAPE[-1], text_tokens=1)

    def base_transformer(self) -> Transformer:
        torch.manual_seed(self._seed)
        return self.blank_transformer()

    def initial_transformer(self) -> Transformer:
        transformer = self.base_transformer()
        image, text = torch.zeros(1, *_SHAPE), torch.zeros(1, 1, self._caption_channels)
        try:
            with torch.no_grad():
                predict(transformer, image, torch.zeros(1), text, torch.ones(1, 1)).view_as(image)
        except (RuntimeError, TypeError) as error:
            raise ConfigError(f"model: its sizes don't fit each other or an 8×8 digit: {error}") from error
        return prepare(transformer, self._config)

    def check_base(self, digest: str | None, asked_by: str) -> None:
        """The digits train no LoRA."""

    def empty_caption(self) -> Tensor:
        return self.examples().empty_text

    def objective(self) -> Objective:
        return with_noise_levels(FlowMatching(), self._config)

    def scheduler(self, flow_shift: float | None) -> None:
        """The digits have no pipeline."""

    def examples(self, history: History | None = None) -> DigitExamples:
        return DigitExamples(self._caption_channels, self._validation_share, history)

    def write_origin(self, folder: Path, base_digest: str | None) -> None:
        """The digits need no pipeline."""

    @torch.no_grad()
    def denoise(self, transformer: Transformer) -> Tensor:
        """Draw every digit by Euler steps, on a card no more at a time than in training."""
        examples, device = self.examples(), transformer.device
        labels = torch.arange(_CLASSES).repeat(_SAMPLES_PER_CLASS)
        generator = torch.Generator().manual_seed(self._seed)
        noise = torch.randn(len(labels), *_SHAPE, generator=generator)
        size, drawn = self._config.train_batch_size if device.type == "cuda" else len(labels), []
        for images, text in zip(noise.split(size), examples.captions[labels].split(size), strict=True):
            images, text, mask = images.to(device), text.to(device), torch.ones(len(text), 1, device=device)
            for step in range(_SAMPLING_STEPS, 0, -1):
                timestep = FlowMatching.last_timestep * step / _SAMPLING_STEPS
                timesteps = torch.full((len(text),), timestep, device=device)
                images -= predict(transformer, images, timesteps, text, mask) / _SAMPLING_STEPS
            drawn.append(images.cpu())
        return torch.cat(drawn)

    def decode(self, latents: Tensor) -> Samples:
        """The latents are the pixels. A classifier of the real digits reads them."""
        examples, images = self.examples(), latents.nan_to_num().clamp(-1, 1)
        labels = torch.arange(_CLASSES).repeat(_SAMPLES_PER_CLASS)
        reader = LogisticRegression(max_iter=1000).fit(examples.images.flatten(1).numpy(), examples.labels)
        accuracy = reader.score(images.flatten(1).numpy(), labels.numpy())
        ink_on_white = ((1 - images[: _CLASSES * _SHOWN_PER_CLASS, 0]) * 127.5).byte().numpy()
        captions = [str(digit) for digit in range(_CLASSES)]
        return Samples(list(ink_on_white), captions, _CLASSES, {"sample_accuracy": float(accuracy)})
