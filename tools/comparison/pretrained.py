"""What the optimizers fine-tune: pretrained models, whole or with a LoRA."""

from __future__ import annotations

import abc
import dataclasses
import functools
import importlib.resources
from collections.abc import Iterable
from pydoc_data.topics import topics
from typing import Any

import peft
import skimage
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Generator, Tensor, nn
from transformers import AutoTokenizer, BertForMaskedLM

from tools.comparison.tasks import HELD_OUT_SEED, Task, draw, split
from tools.comparison.vit import PretrainedViT


@dataclasses.dataclass(frozen=True)
class FineTuning(Task):
    source: str  # a name on the hub, or a folder
    lora: bool = False

    @abc.abstractmethod
    def unrelated_loss(self, model: Any) -> Tensor:
        """On data of another kind than it was fine-tuned on. It rises as the model forgets."""

    def _adapted(self, model: nn.Module, layers: str) -> nn.Module:
        config = peft.LoraConfig(r=8, lora_alpha=8, target_modules=layers)
        return peft.inject_adapter_in_model(config, model) if self.lora else model


class MaskedWords(FineTuning):
    """BERT learns the masked words of Python's language reference, and is also tested on other prose."""

    length, masked = 32, 5

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.source)

    @functools.cached_property
    def _reference(self) -> Tensor:
        return self._passages(topics[name] for name in sorted(topics))

    def model(self) -> nn.Module:
        model = BertForMaskedLM.from_pretrained(self.source, dtype=torch.float32)
        return self._adapted(model, r"bert\.encoder\..*\.(query|key|value|dense)")

    def training_batch(self, size: int, random: Generator) -> tuple[Tensor, Tensor]:
        return self._with_mask(draw(split(self._reference)[0], size, random), random)

    def held_out_batch(self) -> tuple[Tensor, Tensor]:
        return self._with_mask(split(self._reference)[1][::2], Generator().manual_seed(HELD_OUT_SEED))

    def loss(self, model: Any, batch: tuple[Tensor, Tensor]) -> Tensor:
        passages, mask = batch
        hidden = model.bert(passages.masked_fill(mask, self._tokenizer.mask_token_id)).last_hidden_state
        return F.cross_entropy(model.cls(hidden[mask]), passages[mask])

    def unrelated_loss(self, model: Any) -> Tensor:
        """On scikit-learn's descriptions of its data sets, which tell of wine, flowers, faces and housing."""
        files = sorted(importlib.resources.files("sklearn.datasets.descr").iterdir(), key=str)
        passages = self._passages(file.read_text("utf-8") for file in files if file.name.endswith(".rst"))
        return self.loss(model, self._with_mask(passages, Generator().manual_seed(HELD_OUT_SEED)))

    def _passages(self, texts: Iterable[str]) -> Tensor:
        # Texts quote each other: each paragraph counts once, so that none is on both sides of the split.
        paragraphs = dict.fromkeys(" ".join(part.split()) for text in texts for part in text.split("\n\n"))
        prose = [text for text in paragraphs if sum(map(str.isalpha, text)) > 0.7 * len(text)]
        encoded = self._tokenizer(prose, add_special_tokens=False, verbose=False)["input_ids"]
        stream = torch.tensor([piece for pieces in encoded for piece in pieces])
        rows = stream.unfold(0, self.length - 2, self.length - 2)
        rows = F.pad(rows, (1, 0), value=self._tokenizer.cls_token_id)
        return F.pad(rows, (0, 1), value=self._tokenizer.sep_token_id)

    def _with_mask(self, passages: Tensor, random: Generator) -> tuple[Tensor, Tensor]:
        ranks = torch.rand(len(passages), self.length - 2, generator=random).argsort(1)
        return passages, F.pad(ranks < self.masked, (1, 1))


class DigitClassification(FineTuning):
    """An ImageNet ViT learns scikit-learn's digits with a new head, and is also shown photographs."""

    @functools.cached_property
    def _digits(self) -> tuple[Tensor, Tensor]:
        pixels, labels = load_digits(return_X_y=True)
        images = F.interpolate(torch.tensor(pixels).float().view(-1, 1, 8, 8) / 8 - 1, 48, mode="bilinear")
        return images.expand(-1, 3, -1, -1), torch.tensor(labels)

    @functools.cached_property
    def _photographs(self) -> tuple[Tensor, Tensor]:
        """With the pretrained model's probabilities of ImageNet's classes."""
        names = ("astronaut", "chelsea", "clock", "coffee", "coins", "camera", "brick", "rocket")
        arrays = [torch.tensor(getattr(skimage.data, name)()) / 127.5 - 1 for name in names]
        planes = [torch.atleast_3d(array).expand(-1, -1, 3).permute(2, 0, 1)[None] for array in arrays]
        photos = torch.cat([F.interpolate(plane, 224, mode="area") for plane in planes])
        original = PretrainedViT(self.source)
        return photos, original.head(original(photos)).softmax(1)

    def model(self) -> nn.Module:
        model = PretrainedViT(self.source)
        model.head.requires_grad_(False)
        self._adapted(model, r".*\.(qkv|attn\.proj|fc1|fc2)")
        model.digit_head = nn.Linear(model.head.in_features, 10)
        nn.init.zeros_(model.digit_head.weight)
        return model

    def training_batch(self, size: int, random: Generator) -> tuple[Tensor, ...]:
        indices = draw(split(torch.arange(len(self._digits[1])))[0], size, random)
        return tuple(tensor[indices] for tensor in self._digits)

    def held_out_batch(self) -> tuple[Tensor, ...]:
        return tuple(split(tensor)[1] for tensor in self._digits)

    def loss(self, model: Any, batch: tuple[Tensor, ...]) -> Tensor:
        return F.cross_entropy(model.digit_head(model(batch[0])), batch[1])

    def unrelated_loss(self, model: Any) -> Tensor:
        """The KL divergence from the pretrained model's ImageNet predictions, through the old head."""
        photos, probabilities = self._photographs
        return F.kl_div(model.head(model(photos)).log_softmax(1), probabilities, reduction="batchmean")
