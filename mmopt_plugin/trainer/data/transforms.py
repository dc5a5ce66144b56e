"""Brings an image file to the shape that the VAE gets: mmcv's transforms, and the aspect buckets."""

from __future__ import annotations

import itertools
import math
import random
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmcv.transforms import TRANSFORMS, Compose
from mmengine.runner import set_random_seed
from PIL import Image, ImageOps
from torch import Tensor

from mmopt_plugin.errors import ConfigError, did_you_mean
from mmopt_plugin.trainer.data.image_decoding import load_image
from mmopt_plugin.values.readers import parse_literal

# A longer picture is cropped first, or a line of 600 by 1 pixels would be enlarged to gigabytes.
_LONGEST_RATIO = 16
Shape = tuple[int, int]  # height, width

# Those of cameras and screens. Few, so that a small folder still fills its batches with different pictures.
_RATIOS = (1, 4 / 3, 3 / 2, 16 / 9, 2, 5 / 2, 3, 4)


def _default_steps(size: int) -> list[dict[str, Any]]:
    """Scale the short side to ``size``, then crop the centre. Pillow's resampling does not alias."""
    return [
        dict(
            type="Resize",
            scale=(1000 * size, size),
            keep_ratio=True,
            backend="pillow",
            interpolation="bicubic",
        ),
        dict(type="CenterCrop", crop_size=size),
    ]


class ImageTransform:
    """Turns an image file into a (3, height, width) tensor in [−1, 1], in the nearest of any buckets."""

    def __init__(self, steps: Any, buckets: Sequence[Shape] = (), size: int = 0) -> None:
        """Build the pipeline. Without ``steps`` or ``buckets``, it makes a square of that ``size``."""
        self._square = size if steps is None and not buckets else 0
        if steps is None:
            steps = [] if buckets else _default_steps(size)
        if not isinstance(steps, (list, tuple)) or not all(
            isinstance(s, Mapping) and "type" in s for s in steps
        ):
            raise ConfigError(f"data.pipeline must be a list of dicts with a 'type', got {steps!r}.")
        self.steps = [_as_python(step) for step in steps]
        self._buckets = buckets
        self._compose = Compose([_build(step) for step in self.steps])

    def check_is_fixed(self, path: Path) -> None:
        """Refuse steps that draw random numbers for this picture."""
        image = load_image(path)
        self._apply(image.copy(), path)
        after = _next_draws()
        set_random_seed(zlib.crc32(image.data))
        if after != _next_draws():
            raise ConfigError(
                "data.pipeline has a random transform. Each picture is encoded once, so every epoch would "
                "see the same draw. Leave it out. To mirror pictures, set data.random_flip=True."
            )

    def __call__(self, path: Path) -> Tensor:
        return self._apply(load_image(path), path)

    def _apply(self, image: np.ndarray, path: Path) -> Tensor:
        if self._square and max(image.shape[:2]) > _LONGEST_RATIO * min(image.shape[:2]):
            image = _fitted(image, (self._square, self._square))
        # A random transform gives the same picture in any order and on any process.
        set_random_seed(zlib.crc32(image.data))
        try:
            results = self._compose(
                {"img": image, "img_shape": image.shape[:2], "ori_shape": image.shape[:2]}
            )
        except Exception as error:  # transforms check their arguments late, and in many ways
            raise ConfigError(f"{path}: data.pipeline failed: {error!r}") from error
        pixels = (results or {}).get("img")
        if not isinstance(pixels, np.ndarray) or pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
            raise ConfigError(
                f"{path}: data.pipeline must leave an RGB uint8 array; the trainer normalises it."
            )
        if self._buckets:
            pixels = _fitted(pixels, nearest_bucket((pixels.shape[0], pixels.shape[1]), self._buckets))
        return torch.tensor(np.ascontiguousarray(pixels)).permute(2, 0, 1) / 127.5 - 1


def _next_draws() -> tuple[float, float, float]:
    return random.random(), np.random.random(), torch.rand(()).item()


def _fitted(pixels: np.ndarray, shape: Shape) -> np.ndarray:
    """Crop the picture's centre to the shape's proportions, and scale only that."""
    return np.array(ImageOps.fit(Image.fromarray(pixels), shape[::-1], Image.Resampling.BICUBIC))


def _build(step: dict[str, Any]) -> Any:
    name = step["type"]
    if isinstance(name, str) and TRANSFORMS.get(name) is None:
        raise ConfigError(
            f"data.pipeline: unknown type {name!r}. {did_you_mean(name, TRANSFORMS.module_dict)}"
        )
    if name == "LoadImageFromFile":
        raise ConfigError(
            "data.pipeline: leave out LoadImageFromFile; the pipeline starts from an RGB image."
        )
    try:
        return TRANSFORMS.build(step)
    except (AssertionError, TypeError, ValueError) as error:
        raise ConfigError(f"data.pipeline: {name}: {error}") from error


def _as_python(value: Any) -> Any:
    """Turn the lists and strings of YAML and JSON into the tuples and numbers that mmcv insists on."""
    if isinstance(value, Mapping):
        return {key: _as_python(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [_as_python(item) for item in value]
        return tuple(items) if all(isinstance(item, int) for item in items) else items
    return parse_literal(value) if isinstance(value, str) else value


def bucket_shapes(size: int, multiple: int) -> list[Shape]:
    """Return shapes of about ``size``² pixels, whose sides are multiples of ``multiple``."""
    wide = {_closest_shape(size, ratio, multiple) for ratio in _RATIOS}
    return sorted(wide | {(width, height) for height, width in wide})


def nearest_bucket(shape: Shape, buckets: Sequence[Shape]) -> Shape:
    return min(buckets, key=lambda bucket: _apart(bucket[1] / bucket[0], shape[1] / shape[0]))


def _closest_shape(size: int, ratio: float, multiple: int) -> Shape:
    heights, widths = (
        [max(1, rounded(side / multiple)) * multiple for rounded in (math.floor, math.ceil)]
        for side in (size / math.sqrt(ratio), size * math.sqrt(ratio))
    )
    return min(
        itertools.product(heights, widths),
        key=lambda shape: _apart(shape[1] / shape[0], ratio) + 2 * _apart(shape[0] * shape[1], size**2),
    )


def _apart(one: float, other: float) -> float:
    return abs(math.log(one / other))
