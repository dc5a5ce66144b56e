"""scikit-learn's 8×8 digits: flow matching on pixels, with the one-hot label as the caption."""

from __future__ import annotations

import functools

import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.data.batches import Examples
from mmopt_plugin.trainer.models.objectives import FlowMatching, Objective, with_noise_levels
from mmopt_plugin.trainer.models.trainable import prepare
from mmopt_plugin.trainer.models.transformers import Transformer, build_transformer, parse_model, predict
from mmopt_plugin.trainer.tasks.history import NO_HISTORY, History
from mmopt_plugin.trainer.tasks.task import Samples, Sizes, Task

_CLASSES = 10
_SHAPE = (1, 8, 8)
_SAMPLES_PER_CLASS, _SHOWN_PER_CLASS = 20, 5
_SAMPLING_STEPS = 20
_PIPELINE_KEYS = (
    *("load_from", "load_transformer_from", "variant", "lora"),
    *("image_size", "model_max_length", "validation_prompts"),
)


class DigitExamples(Examples):
    """The digits in [−1, 1], with captions of this many channels. Each is known by its index."""

    def __init__(self, channels: int, share: float | None = None, history: History = NO_HISTORY) -> None:
        digits = load_digits()
        self.images = torch.tensor(digits.images, dtype=torch.float32).view(-1, *_SHAPE) / 8 - 1
        self.labels = digits.target.tolist()
        self.captions = torch.eye(_CLASSES, channels).unsqueeze(1)
        marks = {str(index): (str(index),) for index in range(len(self.labels))}
        earlier = history.split_of(marks, int)
        chosen = earlier.choose(marks, share)
        trained = [name for name in marks if name not in chosen]
        super().__init__(
            self.images,
            self.captions,
            keys=[([index], [label]) for index, label in enumerate(self.labels)],
            empty_text=torch.zeros(1, channels),
            buckets={"8x8": list(map(int, trained))},
            held_out_names={int(name): name for name in marks if name in chosen},
            seed_of=int,
            split=earlier.after((marks[name] for name in trained), (marks[name] for name in chosen)),
        )


class Digits(Task):
    """Trains a new transformer on the digits."""

    vae_factor = 1

    def __init__(self, config: TrainConfig) -> None:
        for key in _PIPELINE_KEYS:
            if getattr(config, key):
                raise ConfigError(f"{key} is for data of type 'ImageFolder', not for 'Digits'.")
        if config.model is None:
            raise ConfigError("The config has no model: add model = dict(type=...).")
        self._config = config
        self._model = config.model
        self._caption_channels = parse_model(config.model)[1].get("caption_channels") or 0
        if self._caption_channels < _CLASSES:
            raise ConfigError(f"model.caption_channels must be at least {_CLASSES}, one for each digit.")

    def blank_transformer(self) -> Transformer:
        return build_transformer(self._model)

    def sizes(self, transformer: Transformer) -> Sizes:
        return Sizes(_SHAPE[-1], text_tokens=1)

    def base_transformer(self) -> Transformer:
        torch.manual_seed(self._config.seed)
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

    def empty_caption(self) -> Tensor:
        return self.examples().empty_text

    def objective(self) -> Objective:
        return with_noise_levels(FlowMatching(), self._config)

    def examples(self, history: History = NO_HISTORY) -> DigitExamples:
        return DigitExamples(self._caption_channels, self._config.dataset.validation_share, history)

    @torch.no_grad()
    def denoise(self, transformer: Transformer) -> Tensor:
        """Draw every digit by Euler steps, on a card no more at a time than in training."""
        examples, device = self.examples(), transformer.device
        labels = torch.arange(_CLASSES).repeat(_SAMPLES_PER_CLASS)
        generator = torch.Generator().manual_seed(self._config.seed)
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
        """Turn the latents, which are the pixels, into pictures, and let a classifier read them."""
        images = latents.nan_to_num().clamp(-1, 1)
        labels = torch.arange(_CLASSES).repeat(_SAMPLES_PER_CLASS)
        accuracy = _classifier().score(images.flatten(1).numpy(), labels.numpy())
        ink_on_white = ((1 - images[: _CLASSES * _SHOWN_PER_CLASS, 0]) * 127.5).byte().numpy()
        captions = [str(digit) for digit in range(_CLASSES)]
        return Samples(list(ink_on_white), captions, _CLASSES, {"sample_accuracy": float(accuracy)})


@functools.cache
def _classifier() -> LogisticRegression:
    examples = DigitExamples(_CLASSES)
    return LogisticRegression(max_iter=1000).fit(examples.images.flatten(1).numpy(), examples.labels)
