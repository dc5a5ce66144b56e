"""Encodes pictures and captions once, with the pipeline's VAE and text encoder, one model at a time."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmopt_plugin.core import has_bf16_instructions
from mmopt_plugin.errors import ConfigError, listing
from mmopt_plugin.log import logger, warn
from mmopt_plugin.trainer.data.feature_cache import FeatureCache
from mmopt_plugin.trainer.data.settings import FolderSettings
from mmopt_plugin.trainer.data.transforms import ImageTransform, bucket_shapes
from mmopt_plugin.trainer.models.pretrained import PretrainedPipeline
from mmopt_plugin.trainer.process.processes import local_device

_SPECIAL_TOKENS = 4  # more than a tokenizer adds to a caption
_ENCODER_OVERHEAD = 1.1  # a text encoder with its activations, as a multiple of its weights
# For a pipeline that is not downloaded yet: the parameters of the VAE's encoder and decoder, its channels at
# full resolution, the side of a tile, and the parameters of the text encoder.
_PUBLISHED_SANA = (153e6, 159e6, 128, 512, 2.61e9)
_PUBLISHED_PIXART = (34e6, 49e6, 128, 1024, 4.76e9)
# How many full-resolution feature maps a VAE holds at its peak, while it encodes and while it decodes.
_FEATURE_MAPS_SANA = (5, 5)
_FEATURE_MAPS_PIXART = (5, 6)


def image_side(image_size: int | None, architecture: Mapping[str, Any], vae_factor: int) -> int:
    """Return the pictures' side in pixels: the config's, or else the model's own."""
    size = image_size or vae_factor * architecture["sample_size"]
    if size % (multiple := vae_factor * architecture["patch_size"]):
        raise ConfigError(f"image_size must be a multiple of {multiple} for this model, got {size}.")
    return size


class PictureEncoder:
    """Transforms pictures, and encodes them into a cache with the VAE."""

    def __init__(
        self,
        pretrained: PretrainedPipeline,
        architecture: Mapping[str, Any],
        data: FolderSettings,
        image_size: int | None,
    ) -> None:
        self.pretrained, self.data = pretrained, data
        self._vae_factor = pretrained.vae_factor
        size = image_side(image_size, architecture, self._vae_factor)
        self._multiple = self._vae_factor * architecture["patch_size"]
        buckets = bucket_shapes(size, self._multiple) if data.aspect_buckets else []
        self.transform = ImageTransform(data.pipeline, buckets, size)
        settings = (pretrained.fingerprint("vae"), self.transform.steps, *buckets)
        self.cache = FeatureCache(data.cache_dir / "images", settings)

    def encode(self, paths: Sequence[Path]) -> dict[Path, list[str]]:
        """Encode the pictures. Return each one's key and, with ``random_flip``, its mirror image's."""
        cache, data = self.cache, self.data
        own_keys = {path: cache.key_of_file(path) for path in paths}
        if data.pipeline is not None and not data.aspect_buckets:
            shapes = {
                path: self.size_of(key) if key in cache else self.transform(path).shape[1:]
                for path, key in own_keys.items()
            }
            _check_one_shape(shapes, self._multiple)
        keys = {
            path: [key, cache.key(f"{key} flipped".encode())] if data.random_flip else [key]
            for path, key in own_keys.items()
        }
        sources = {key: (path, bool(i)) for path in paths for i, key in enumerate(keys[path])}
        cache.fill(sources, self._load_encoder)
        return keys

    def size_of(self, key: str) -> tuple[int, ...]:
        """Return an encoded picture's height and width, in pixels."""
        return tuple(side * self._vae_factor for side in self.cache.shape(key)[1:])

    def _load_encoder(self) -> Callable[[tuple[Path, bool]], Tensor]:
        vae = self.pretrained.load("vae").vae
        del vae.decoder
        vae.to(local_device())

        @torch.no_grad()
        def encode(source: tuple[Path, bool]) -> Tensor:
            path, is_flipped = source
            pixels = self.transform(path).flip(-1) if is_flipped else self.transform(path)
            output = vae.encode(pixels[None].to(vae.device))
            latent = output.latent_dist.mode() if "latent_dist" in output else output.latent
            return latent[0] * vae.config.scaling_factor

        return encode


def _check_one_shape(shapes: Mapping[Path, Sequence[int]], multiple: int) -> None:
    """Refuse transforms that give several sizes, or one that the model cannot take."""
    faults = [
        f"{path}: data.pipeline gave {width}x{height} pixels, and this model needs multiples of {multiple}."
        for path, (height, width) in shapes.items()
        if height % multiple or width % multiple
    ]
    if faults:
        raise ConfigError(f"data: {len(faults):,} of the images cannot be encoded:{listing(faults)}")
    examples = {f"{width}x{height}": path for path, (height, width) in shapes.items()}
    if len(examples) > 1:
        found = listing([f"{size}: {path}" for size, path in examples.items()])
        raise ConfigError(
            f"data.pipeline must give one size, unless data.aspect_buckets=True. It gives:{found}"
        )


def cache_texts(
    pretrained: PretrainedPipeline, data: FolderSettings, captions: Sequence[str], max_length: int | None
) -> tuple[FeatureCache, dict[str, str]]:
    """Encode the captions, and return the cache with each caption's key."""
    options = pretrained.prompt_options(max_length)
    # That of the stored features, wherever the encoder has found room, so that the cache's keys stay.
    dtype = torch.bfloat16 if torch.cuda.is_available() and torch.cuda.is_bf16_supported() else torch.float32

    def load_encoder() -> Callable[[str], Tensor]:
        device, working_dtype = _place_text_encoder(_text_encoder_size(pretrained), dtype)
        pipeline = pretrained.load("text_encoder", "tokenizer", dtype=working_dtype).to(device)
        _skip_padding(pipeline.text_encoder)

        @torch.no_grad()
        def encode(caption: str) -> Tensor:
            # The empty caption stands for guidance's negative prompt, which Sana encodes differently.
            outputs = pipeline.encode_prompt(
                caption, do_classifier_free_guidance=not caption, device=device, **options
            )
            features, mask = outputs[:2] if caption else outputs[2:]
            # Padding is masked out of attention, so only the real tokens are stored.
            return (features[0][mask[0].bool()] if mask.any() else features[0]).to(dtype)

        return encode

    settings = (pretrained.fingerprint("text_encoder", "tokenizer"), options, dtype)
    cache = FeatureCache(data.cache_dir / "captions", settings)
    key_of = {caption: cache.key(caption.encode()) for caption in captions}
    cache.fill({key: caption for caption, key in key_of.items()}, load_encoder)
    return cache, key_of


def warn_of_cut_captions(
    pretrained: PretrainedPipeline, owners: Mapping[str, object], max_length: int | None
) -> None:
    """Warn once of the captions that are longer than the model takes.

    ``owners`` has each caption with what it belongs to. Tokens are counted as the pipeline does.
    """
    options = pretrained.prompt_options(max_length)
    length = room = options["max_sequence_length"]
    # No token is shorter than a byte, so most folders need no tokenizer.
    if not (long := [caption for caption in owners if len(caption.encode()) + _SPECIAL_TOKENS > length]):
        return
    tokenizer = pretrained.load("tokenizer").tokenizer
    if instruction := "\n".join(options.get("complex_human_instruction") or ()):
        room += len(tokenizer.encode(instruction)) - 2
    texts = (instruction + caption.lower().strip() for caption in long)
    counts = (len(tokenizer.encode(text, verbose=False)) for text in texts)
    if cut := [caption for caption, count in zip(long, counts, strict=True) if count > room]:
        warn(
            f"{len(cut):,} of {len(owners):,} captions are cut at model_max_length={length} tokens, so the "
            f"model never sees how they end. One is that of {owners[cut[0]]}, which ends in {cut[0][-60:]!r}."
        )


@torch.no_grad()
def encode_empty_caption(pretrained: PretrainedPipeline) -> Tensor:
    """Encode the empty caption with its padding, on the CPU, since a run may be using the card."""
    dtype = _dtype_on_the_cpu(_text_encoder_size(pretrained), torch.bfloat16)
    pipeline = pretrained.load("text_encoder", "tokenizer", dtype=dtype)
    pipeline.tokenizer.padding_side = "right"
    length = pretrained.prompt_options()["max_sequence_length"]
    tokens = pipeline.tokenizer("", max_length=length, padding="max_length", return_tensors="pt")
    return pipeline.text_encoder(tokens.input_ids, attention_mask=tokens.attention_mask)[0][0]


def _place_text_encoder(parameters: int, dtype: torch.dtype) -> tuple[torch.device, torch.dtype]:
    """Choose the text encoder's device and dtype. PixArt's is too large for some cards that can train."""
    device, needed = local_device(), _ENCODER_OVERHEAD * parameters * dtype.itemsize
    if device.type == "cpu" or needed <= torch.cuda.mem_get_info(device)[0]:
        return device, dtype
    dtype = _dtype_on_the_cpu(parameters, dtype)
    logger.warning(f"The text encoder does not fit on the GPU, so the CPU encodes the captions, in {dtype}.")
    return torch.device("cpu"), dtype


def _dtype_on_the_cpu(parameters: int, otherwise: torch.dtype) -> torch.dtype:
    """Choose fp32 if that is faster here, and there is room.

    Without instructions for bf16, a processor is many times faster in fp32. Each process loads a copy.
    """
    needed = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * _ENCODER_OVERHEAD * parameters * 4
    has_room = needed <= psutil.virtual_memory().available
    return torch.float32 if has_room and not has_bf16_instructions() else otherwise


def _skip_padding(encoder: nn.Module) -> None:
    """Encode only a caption's own tokens, and give zeros for the padding on either side of them.

    The pipeline still gets the shape that it asked for, so Sana's picks the same tokens after its
    instruction. Padding is masked out, and T5 and Gemma see only relative positions, so no feature changes.
    """
    encode_all = encoder.forward

    def forward(input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor]:
        length, real = input_ids.shape[1], attention_mask.any(0).nonzero().flatten().tolist()
        start, end = (real[0], real[-1] + 1) if real else (0, length)
        features = encode_all(input_ids[:, start:end], attention_mask=attention_mask[:, start:end])[0]
        return (F.pad(features, (0, 0, start, length - end)),)

    encoder.forward = forward


def working_bytes(pretrained: PretrainedPipeline, side: int, *, is_sana: bool) -> tuple[int, int, int]:
    """Estimate the bytes that the VAE's encoder, its decoder and the text encoder take on a card."""
    encoder, decoder, channels, tile, text_encoder = _PUBLISHED_SANA if is_sana else _PUBLISHED_PIXART
    if pretrained.has("vae") and pretrained.has("text_encoder"):
        vae, text_encoder = pretrained.without_weights("vae"), _text_encoder_size(pretrained)
        encoder, decoder = (sum(p.numel() for p in half.parameters()) for half in (vae.encoder, vae.decoder))
        channels = vae.config["encoder_block_out_channels" if is_sana else "block_out_channels"][0]
        tile = vae.tile_sample_min_height if is_sana else vae.tile_sample_min_size
    encoding, decoding = _FEATURE_MAPS_SANA if is_sana else _FEATURE_MAPS_PIXART
    return (
        int(4 * (encoder + encoding * channels * side**2)),
        int(4 * (decoder + decoding * channels * min(side, tile) ** 2)),
        int(2 * _ENCODER_OVERHEAD * text_encoder),
    )


def _text_encoder_size(pretrained: PretrainedPipeline) -> int:
    return pretrained.without_weights("text_encoder").num_parameters()
