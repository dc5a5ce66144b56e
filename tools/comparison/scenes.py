"""Captioned pictures that are drawn afresh for every batch, so that no model can memorise them."""

from __future__ import annotations

import math

import torch
from torch import Generator, Tensor

SIZE, CAPTION_CHANNELS = 12, 32
_OBJECTS, _CHOICES = 2, 4  # of each word: there are four backgrounds, colours, shapes and places

_BACKGROUNDS = torch.tensor([[-0.8, -0.8, -0.6], [-0.4, 0.1, 0.6], [-0.3, 0.3, -0.4], [0.5, 0.3, 0.0]])
_COLOURS = torch.tensor([[0.9, -0.7, -0.7], [0.9, 0.8, -0.8], [-0.8, -0.6, 0.9], [0.9, 0.9, 0.9]])
_PLACES = torch.tensor([[-0.45, -0.45], [-0.45, 0.45], [0.45, -0.45], [0.45, 0.45]])
_AXIS = torch.linspace(-1, 1, SIZE)
# In place of a frozen text encoder, each word has a fixed vector.
_WORDS = torch.randn(1 + 3 * _OBJECTS, _CHOICES, CAPTION_CHANNELS, generator=Generator().manual_seed(0))


def draw_scenes(count: int, random: Generator) -> tuple[Tensor, Tensor]:
    """Pictures of two shapes on a shaded background, and the embeddings of their captions.

    A caption has a token for the background, and one for each shape's colour, kind and quarter of the
    picture. It leaves open the shading, and each shape's tint, size, angle and exact place.
    """

    def uniform(low: float, high: float, channels: int = 1) -> Tensor:
        return low + (high - low) * torch.rand(count, channels, 1, 1, generator=random)

    words = torch.randint(_CHOICES, (len(_WORDS), count), generator=random)
    shading = uniform(-0.2, 0.2) * _AXIS + uniform(-0.2, 0.2) * _AXIS[:, None]
    pictures = _BACKGROUNDS[words[0], :, None, None] + shading
    for colour, kind, place in words[1:].split(3):
        centre = _PLACES[place, :, None, None] + uniform(-0.25, 0.25, 2)
        offsets = torch.complex(_AXIS - centre[:, :1], _AXIS[:, None] - centre[:, 1:])
        turned = offsets * torch.polar(1 / uniform(0.35, 0.6), uniform(0, math.pi))
        radius, x, y = turned.abs(), turned.real.abs(), turned.imag.abs()
        # The distance from the outline of a disc, a ring, a square and a cross, which is negative inside.
        ring, cross = (radius - 0.8).abs() - 0.25, (radius - 1.1).maximum(x.minimum(y) - 0.3)
        outlines = (radius - 1, ring, x.maximum(y) - 0.8, cross)
        cover = (0.5 - 4 * torch.stack(outlines)[kind, torch.arange(count)]).clamp(0, 1)
        pictures = pictures.lerp(_COLOURS[colour, :, None, None] + uniform(-0.1, 0.1, 3), cover)
    background, *shapes = _WORDS[torch.arange(len(_WORDS)), words.T].split([1] + [3] * _OBJECTS, dim=1)
    return pictures, torch.cat([background, *(shape.sum(1, keepdim=True) for shape in shapes)], dim=1)
