"""Encodes pictures and captions once, with the pipeline's VAE and text encoder, one model at a time."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mmopt_plugin.config.errors import ConfigError, listing
from mmopt_plugin.trainer.data.buckets import bucket_shapes
from mmopt_plugin.trainer.data.feature_cache import FeatureCache
from mmopt_plugin.trainer.data.settings import FolderSettings
from mmopt_plugin.trainer.data.transforms import ImageTransform, default_steps
from mmopt_plugin.trainer.loop.processes import local_device
from mmopt_plugin.trainer.models.pretrained import PretrainedPipeline

logger = logging.getLogger(__name__)


def image_side(image_size: int | None, architecture: Mapping[str, Any], vae_factor: int) -> int:
    """In pixels: the config's, or else the model's own."""
    size = image_size or vae_factor * architecture["sample_size"]
    if size % (multiple := vae_factor * architecture["patch_size"]):
        raise ConfigError(f"image_size must be a multiple of {multiple} for this model, got {size}.")
    return size


def cache_latents(
    pretrained: PretrainedPipeline, data: FolderSettings, paths: Sequence[Path], image_size: int | None
) -> tuple[FeatureCache, dict[Path, list[str]]]:
    """The cache, and each picture's keys: its own and, with ``random_flip``, its mirror image's."""
    architecture, factor = pretrained.transformer_config(), pretrained.vae_factor
    size, multiple = image_side(image_size, architecture, factor), factor * architecture["patch_size"]
    buckets = bucket_shapes(size, multiple) if data.aspect_buckets else []
    own_steps = [] if buckets else default_steps(size)
    transform = ImageTransform(own_steps if data.pipeline is None else data.pipeline, buckets)

    def load_encoder() -> Callable[[tuple[Path, bool]], Tensor]:
        vae = pretrained.load("vae").vae.to(local_device())

        @torch.no_grad()
        def encode(source: tuple[Path, bool]) -> Tensor:
            path, is_flipped = source
            pixels = transform(path).flip(-1) if is_flipped else transform(path)
            if fault := _unfit(path, pixels.shape[1:], multiple):
                raise ConfigError(fault)
            output = vae.encode(pixels[None].to(vae.device))
            latent = output.latent_dist.mode() if "latent_dist" in output else output.latent
            return latent[0] * vae.config.scaling_factor

        return encode

    settings = (pretrained.fingerprint("vae"), transform.steps, *buckets)
    cache = FeatureCache(data.cache_dir / "images", settings)
    own_keys = {path: cache.key(path.read_bytes()) for path in paths}
    if data.pipeline is not None and not buckets:
        shapes = {
            path: [side * factor for side in cache.shape(key)[1:]]
            if key in cache
            else transform(path).shape[1:]
            for path, key in own_keys.items()
        }
        _check_one_shape(shapes, multiple)
    keys = {
        path: [key, cache.key(f"{key} flipped".encode())] if data.random_flip else [key]
        for path, key in own_keys.items()
    }
    cache.fill({key: (path, bool(i)) for path in paths for i, key in enumerate(keys[path])}, load_encoder)
    return cache, keys


def _check_one_shape(shapes: Mapping[Path, Sequence[int]], multiple: int) -> None:
    if faults := [fault for path, shape in shapes.items() if (fault := _unfit(path, shape, multiple))]:
        raise ConfigError(f"data: {len(faults):,} of the images cannot be encoded:{listing(faults)}")
    examples = {f"{width}x{height}": path for path, (height, width) in shapes.items()}
    if len(examples) > 1:
        found = listing([f"{size}: {path}" for size, path in examples.items()])
        raise ConfigError(
            f"data.pipeline must give one size, unless data.aspect_buckets=True. It gives:{found}"
        )


def _unfit(path: Path, shape: Sequence[int], multiple: int) -> str | None:
    if not any(side % multiple for side in shape):
        return None
    size = f"{shape[1]}x{shape[0]}"
    return f"{path}: data.pipeline gave {size} pixels, and this model needs multiples of {multiple}."


def cache_texts(
    pretrained: PretrainedPipeline, data: FolderSettings, captions: Sequence[str], max_length: int | None
) -> tuple[FeatureCache, dict[str, str]]:
    """The cache, and each caption's key."""
    options = pretrained.prompt_options()
    options["max_sequence_length"] = max_length or options["max_sequence_length"]
    dtype = torch.bfloat16 if torch.cuda.is_available() and torch.cuda.is_bf16_supported() else torch.float32

    def load_encoder() -> Callable[[str], Tensor]:
        pipeline = pretrained.load("text_encoder", "tokenizer", dtype=dtype)
        device = _device_with_room(pipeline.text_encoder)
        pipeline.to(device)

        @torch.no_grad()
        def encode(caption: str) -> Tensor:
            # The empty caption stands for guidance's negative prompt, which Sana encodes differently.
            outputs = pipeline.encode_prompt(
                caption, do_classifier_free_guidance=not caption, device=device, **options
            )
            features, mask = outputs[:2] if caption else outputs[2:]
            # Padding is masked out of attention, so only the real tokens are stored.
            return features[0][mask[0].bool()] if mask.any() else features[0]

        return encode

    settings = (pretrained.fingerprint("text_encoder", "tokenizer"), options, dtype)
    cache = FeatureCache(data.cache_dir / "captions", settings)
    key_of = {caption: cache.key(caption.encode()) for caption in captions}
    cache.fill({key: caption for caption, key in key_of.items()}, load_encoder)
    return cache, key_of


def _device_with_room(encoder: nn.Module) -> torch.device:
    """PixArt's text encoder is far larger than its transformer, and than some cards that can train it."""
    device = local_device()
    needed = 1.1 * sum(weight.nbytes for weight in encoder.parameters())
    if device.type == "cuda" and needed > torch.cuda.mem_get_info(device)[0]:
        logger.warning("The text encoder does not fit on the GPU, so the CPU encodes the captions, slowly.")
        return torch.device("cpu")
    return device
