"""What the optimizers train. A seed fixes the first weights and the batches, not the held-out data."""

from __future__ import annotations

import dataclasses
import functools
from pydoc_data.topics import topics
from typing import Any, Protocol

import skimage
import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn
from transformers import AutoTokenizer, BertForMaskedLM

from mmopt_plugin.config.config_file import read_config
from mmopt_plugin.trainer.cli import shipped_configs
from mmopt_plugin.trainer.data.batches import Batch
from mmopt_plugin.trainer.models.objectives import DiffusionModel, FlowMatching
from mmopt_plugin.trainer.models.transformers import build_transformer
from mmopt_plugin.trainer.tasks.digits import DigitExamples

HELD_OUT_SEED = 1000


class Task(Protocol):
    """Its ``repr`` names everything that a user can vary, since finished runs are filed under it."""

    def __hash__(self) -> int: ...

    def model(self) -> nn.Module:
        """Initialised from torch's global generator."""

    def outer_layers(self, model: Any) -> list[nn.Module]:
        """The first and last layers, which Muon's authors leave to AdamW."""

    def training_batch(self, size: int, random: Generator) -> Any: ...

    def held_out_batch(self) -> Any: ...

    def loss(self, model: Any, batch: Any) -> Tensor: ...


def _split(examples: Tensor) -> tuple[Tensor, Tensor]:
    """For training, and the last fifth to hold out."""
    first_held_out = len(examples) * 4 // 5
    return examples[:first_held_out], examples[first_held_out:]


def _draw(examples: Tensor, size: int, random: Generator) -> Tensor:
    return examples[torch.randint(len(examples), (size,), generator=random)]


@dataclasses.dataclass(frozen=True)
class DigitDiffusion:
    """The demo's Sana learns flow matching on scikit-learn's 8×8 digits."""

    @functools.cached_property
    def _config(self) -> dict[str, Any]:
        return read_config(shipped_configs() / "_base_/models/sana_tiny.py")["model"]

    @functools.cached_property
    def _digits(self) -> DigitExamples:
        return DigitExamples(self._config["caption_channels"])

    def model(self) -> nn.Module:
        return DiffusionModel(build_transformer(self._config), FlowMatching())

    def outer_layers(self, model: Any) -> list[nn.Module]:
        transformer = model.transformer
        return [transformer.patch_embed.proj, transformer.caption_projection.linear_1, transformer.proj_out]

    def training_batch(self, size: int, random: Generator) -> Batch:
        training, _ = _split(torch.arange(len(self._digits)))
        return self._noised(_draw(training, size, random), random)

    def held_out_batch(self) -> Batch:
        _, held_out = _split(torch.arange(len(self._digits)))
        return self._noised(held_out.repeat(4), Generator().manual_seed(HELD_OUT_SEED))

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return model(batch)

    def _noised(self, indices: Tensor, random: Generator) -> Batch:
        images, captions = map(
            torch.stack, zip(*map(self._digits.__getitem__, indices.tolist()), strict=True)
        )
        noise, quantiles = (
            torch.randn(images.shape, generator=random),
            torch.rand(len(images), generator=random),
        )
        return Batch(images, noise, quantiles, captions, torch.ones(len(images), 1))


@dataclasses.dataclass(frozen=True)
class PhotoDenoising:
    """A small DnCNN (Zhang et al. 2017) finds the noise added to patches of scikit-image's photographs."""

    width: int = 32
    depth: int = 6
    patch: int = 12
    noise: float = 25 / 255

    @functools.cached_property
    def _training_patches(self) -> Tensor:
        photos = ("astronaut", "coffee", "rocket", "immunohistochemistry")
        return torch.cat([self._patches(name, self.patch) for name in photos])

    def model(self) -> nn.Module:
        layers: list[nn.Module] = [nn.Conv2d(3, self.width, 3, padding=1), nn.ReLU()]
        for _ in range(self.depth - 2):
            layers += [nn.Conv2d(self.width, self.width, 3, padding=1, bias=False)]
            layers += [nn.BatchNorm2d(self.width), nn.ReLU()]
        return nn.Sequential(*layers, nn.Conv2d(self.width, 3, 3, padding=1))

    def outer_layers(self, model: Any) -> list[nn.Module]:
        return [model[0], model[-1]]

    def training_batch(self, size: int, random: Generator) -> tuple[Tensor, Tensor]:
        patches = _draw(self._training_patches, size, random)
        return patches, torch.randn(patches.shape, generator=random)

    def held_out_batch(self) -> tuple[Tensor, Tensor]:
        random = Generator().manual_seed(HELD_OUT_SEED)
        photos = ("chelsea", "stereo_motorcycle")
        patches = torch.cat([_draw(self._patches(name, self.patch), 400, random) for name in photos])
        return patches, torch.randn(patches.shape, generator=random)

    def loss(self, model: Any, batch: tuple[Tensor, Tensor]) -> Tensor:
        patches, noise = batch
        return F.mse_loss(model(patches + self.noise * noise), noise)

    @staticmethod
    @functools.cache
    def _patches(name: str, size: int) -> Tensor:
        photo = getattr(skimage.data, name)()
        pixels = torch.tensor(photo[0] if isinstance(photo, tuple) else photo) / 255 - 0.5
        return pixels.unfold(0, size, size).unfold(1, size, size).flatten(0, 1)


@dataclasses.dataclass(frozen=True)
class BertFineTuning:
    """A pretrained BERT in bf16 learns the masked words of Python's language reference.

    Its vocabulary is cut to the word pieces in that text, or the embedding would be nearly all of the work.
    """

    source: str
    length: int = 32
    masked: int = 5

    @functools.cached_property
    def _text(self) -> tuple[Tensor, Tensor]:
        """The ids of the kept word pieces, [MASK] first, and the passages in indices of those."""
        tokenizer = AutoTokenizer.from_pretrained(self.source)
        # Topics quote each other: each paragraph counts once, so that none is on both sides of the split.
        paragraphs = dict.fromkeys(
            " ".join(paragraph.split()) for name in sorted(topics) for paragraph in topics[name].split("\n\n")
        )
        prose = [text for text in paragraphs if sum(map(str.isalpha, text)) > 0.7 * len(text)]
        encoded = tokenizer(prose, add_special_tokens=False, verbose=False)["input_ids"]
        stream = torch.tensor([piece for pieces in encoded for piece in pieces])
        rows = stream.unfold(0, self.length - 2, self.length - 2)
        rows = F.pad(F.pad(rows, (1, 0), value=tokenizer.cls_token_id), (0, 1), value=tokenizer.sep_token_id)
        pieces, passages = rows.unique(return_inverse=True)
        return F.pad(pieces, (1, 0), value=tokenizer.mask_token_id), passages + 1

    def model(self) -> nn.Module:
        pieces, _ = self._text
        model = BertForMaskedLM.from_pretrained(self.source, dtype=torch.bfloat16)
        embedding, head = model.get_input_embeddings(), model.cls.predictions
        embedding.weight = head.decoder.weight = nn.Parameter(embedding.weight.detach()[pieces])
        head.bias = head.decoder.bias = nn.Parameter(head.bias.detach()[pieces])
        embedding.padding_idx = None
        return model

    def outer_layers(self, model: Any) -> list[nn.Module]:
        return [model.cls.predictions.decoder]

    def training_batch(self, size: int, random: Generator) -> tuple[Tensor, Tensor]:
        training, _ = _split(self._text[1])
        return self._with_mask(_draw(training, size, random), random)

    def held_out_batch(self) -> tuple[Tensor, Tensor]:
        _, held_out = _split(self._text[1])
        return self._with_mask(held_out.repeat(2, 1), Generator().manual_seed(HELD_OUT_SEED))

    def loss(self, model: Any, batch: tuple[Tensor, Tensor]) -> Tensor:
        passages, mask = batch
        hidden = model.bert(passages.masked_fill(mask, 0)).last_hidden_state
        return F.cross_entropy(model.cls(hidden[mask]).float(), passages[mask])

    def _with_mask(self, passages: Tensor, random: Generator) -> tuple[Tensor, Tensor]:
        ranks = torch.rand(len(passages), self.length - 2, generator=random).argsort(1)
        return passages, F.pad(ranks < self.masked, (1, 1))
