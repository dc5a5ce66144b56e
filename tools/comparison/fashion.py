"""diffusers' Sana and PixArt learn to draw Fashion-MNIST (Xiao, Rasul and Vollgraf 2017) from its labels."""

from __future__ import annotations

import dataclasses
import functools
import gzip
import itertools
from pathlib import Path

import torch
from torch import Generator, Tensor, nn

from mmopt_plugin.trainer.data.batches import Batch
from mmopt_plugin.trainer.models.objectives import DiffusionModel, FlowMatching, NoisePrediction
from mmopt_plugin.trainer.models.transformers import PIXART, build_transformer, predict
from tools.comparison.tasks import HELD_OUT_SEED, Task

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
_SIDE, _CLASSES, _HEAD = 28, 10, 32
_HELD_OUT, _SAMPLING_STEPS = 2048, 25
_ALPHAS = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)


@functools.cache
def _read(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    """Return the pictures and the labels of "train" or "t10k", from the published files, zipped or not."""

    def content(name: str, header_bytes: int) -> Tensor:
        if (zipped := folder / f"{name}.gz").is_file():
            data = gzip.decompress(zipped.read_bytes())
        elif (folder / name).is_file():
            data = (folder / name).read_bytes()
        else:
            raise FileNotFoundError(
                f"{folder} has no {zipped.name}. Install Debian's dataset-fashion-mnist, or name the folder "
                "of the four published files with --fashion-mnist."
            )
        return torch.frombuffer(bytearray(data[header_bytes:]), dtype=torch.uint8)

    pictures = content(f"{part}-images-idx3-ubyte", 16).view(-1, 1, _SIDE, _SIDE)
    return pictures, content(f"{part}-labels-idx1-ubyte", 8).long()


def _captions(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return captions and their mask. A common word comes before the label, so attention has a choice."""
    words = torch.stack([torch.full_like(labels, _CLASSES), labels], dim=1)
    return torch.eye(_CLASSES + 1)[words], torch.ones(words.shape)


@dataclasses.dataclass(frozen=True)
class FashionDiffusion(Task):
    """Sana learns by flow matching, and PixArt by predicting the noise, each on 16 patches of pixels."""

    architecture: str
    layers: int = 2
    width: int = 128
    folder: Path = DEBIAN_FOLDER

    def model(self) -> nn.Module:
        heads = self.width // _HEAD
        config = dict(
            type=self.architecture,
            num_layers=self.layers,
            num_attention_heads=heads,
            attention_head_dim=_HEAD,
            cross_attention_dim=self.width,
            caption_channels=_CLASSES + 1,
            in_channels=1,
            out_channels=1,
            sample_size=_SIDE,
            patch_size=7,
            interpolation_scale=1,
        )
        if self.architecture == PIXART:
            return DiffusionModel(build_transformer(config), NoisePrediction(_ALPHAS))
        config |= dict(num_cross_attention_heads=heads, cross_attention_head_dim=_HEAD)
        return DiffusionModel(build_transformer(config), FlowMatching())

    def training_batch(self, size: int, random: Generator) -> Batch:
        return self._batch("train", size, random)

    def held_out_batch(self) -> Batch:
        return self._batch("t10k", _HELD_OUT, Generator().manual_seed(HELD_OUT_SEED))

    def samples(self, model: DiffusionModel) -> Tensor:
        """Draw each class twice, from the same noise for every model, into a sheet of two rows."""
        text, mask = _captions(torch.arange(_CLASSES).repeat(2))
        x = torch.randn(len(text), 1, _SIDE, _SIDE, generator=Generator().manual_seed(HELD_OUT_SEED))
        for now, then in itertools.pairwise(torch.linspace(999, 0, _SAMPLING_STEPS + 1).long()):
            output = predict(model.transformer, x, now.expand(len(x)), text, mask)
            if self.architecture == PIXART:  # DDIM, with the clean picture kept in range
                clean = ((x - (1 - _ALPHAS[now]).sqrt() * output) / _ALPHAS[now].sqrt()).clamp(-1, 1)
                noise = (x - _ALPHAS[now].sqrt() * clean) / (1 - _ALPHAS[now]).sqrt()
                x = _ALPHAS[then].sqrt() * clean + (1 - _ALPHAS[then]).sqrt() * noise
            else:  # Euler
                x = x - output * (now - then) / 1000
        sheet = x.view(2, _CLASSES, _SIDE, _SIDE).transpose(1, 2).reshape(2 * _SIDE, -1)
        return ((sheet.clamp(-1, 1) + 1) * 127.5).byte()

    def _batch(self, part: str, size: int, random: Generator) -> Batch:
        pictures, labels = _read(self.folder, part)
        chosen = torch.randint(len(labels), (size,), generator=random)
        noise, quantiles = (
            torch.randn(size, 1, _SIDE, _SIDE, generator=random),
            torch.rand(size, generator=random),
        )
        return Batch(pictures[chosen] / 127.5 - 1, noise, quantiles, *_captions(labels[chosen]))
