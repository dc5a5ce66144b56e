"""Fine-tunes a pretrained pipeline's transformer on a folder of captioned images."""

from __future__ import annotations

import dataclasses
import functools
import math
import unicodedata
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor

from mmopt_plugin.building.values import as_bool
from mmopt_plugin.errors import ConfigError, first_few, printable
from mmopt_plugin.log import logger, warn
from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.data.batches import pad_texts
from mmopt_plugin.trainer.data.feature_cache import FeatureCache
from mmopt_plugin.trainer.data.image_folder import CaptionedImage, scan_image_folder
from mmopt_plugin.trainer.data.other_layouts import kohya_folder
from mmopt_plugin.trainer.data.settings import FolderSettings
from mmopt_plugin.trainer.data.split import Split
from mmopt_plugin.trainer.data.transforms import ImageTransform
from mmopt_plugin.trainer.models.lora import continue_adapters, digest_of, merge_adapters, read_adapters
from mmopt_plugin.trainer.models.objectives import Objective, with_noise_levels
from mmopt_plugin.trainer.models.original_format import EMPTY_CAPTION, load_original, read_original
from mmopt_plugin.trainer.models.precision import warn_if_made_for_fp16
from mmopt_plugin.trainer.models.pretrained import PretrainedPipeline, read_architecture, shift_key
from mmopt_plugin.trainer.models.trainable import prepare
from mmopt_plugin.trainer.models.transformers import (
    SANA,
    Transformer,
    architecture_of,
    build_transformer,
    fp32_inputs_and_output,
    from_architecture,
    is_sana,
    parse_model,
)
from mmopt_plugin.trainer.process.processes import is_first_process, local_device
from mmopt_plugin.trainer.tasks.encoding import (
    PictureEncoder,
    cache_texts,
    encode_empty_caption,
    image_side,
    warn_of_cut_captions,
    working_bytes,
)
from mmopt_plugin.trainer.tasks.history import History
from mmopt_plugin.trainer.tasks.starting_point import RECORD, find_starting_point
from mmopt_plugin.trainer.tasks.task import Samples, Sizes

_COLUMNS = 4
_LONGEST_CAPTION = 300  # tokens, in any of the pipelines


@dataclasses.dataclass(frozen=True)
class CachedExamples:
    latents: FeatureCache
    texts: FeatureCache
    keys: list[tuple[list[str], list[str]]]  # of each picture's latents, and of its captions
    empty_text: Tensor
    buckets: dict[str, list[int]]
    held_out_names: dict[int, str]
    split: Split

    @property
    def held_out(self) -> list[int]:
        return list(self.held_out_names)

    def noise_seed(self, index: int) -> int:
        return _seed_of(self.held_out_names[index])

    def __len__(self) -> int:
        return len(self.keys) - len(self.held_out)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        latent_keys, text_keys = self.keys[index]
        return self.latents[latent_keys[0]], self.texts[text_keys[0]]

    def varied(self, index: int, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        latent_key, text_key = (keys[int(random.random() * len(keys))] for keys in self.keys[index])
        return self.latents[latent_key], self.texts[text_key]


class FineTuning:
    def __init__(self, config: TrainConfig) -> None:
        assert isinstance(config.dataset, FolderSettings) and config.load_from is not None
        self._config = config
        self._data = config.dataset
        if self._data.pipeline is not None:
            ImageTransform(self._data.pipeline)  # only to check it
        if config.eval_sampling_steps and config.validation_prompts == []:
            warn("eval_sampling_steps draws nothing, since validation_prompts is empty.")
        self._model = parse_model(config.model) if config.model else None
        self._start = find_starting_point(config.load_from, config.variant, config.load_transformer_from)
        self._pretrained = PretrainedPipeline(self._start.pipeline, self._start.variant)
        warn_if_made_for_fp16(self._start.pipeline, config)
        self.base_digest: str | None = None
        self._keeps_positions = True
        # Set by examples(), for denoise() and decode():
        self._prompts: list[tuple[str, Tensor]] = []
        self._empty_text = torch.empty(0)
        self._latent_size = torch.Size()

    @property
    def vae_factor(self) -> int:
        return self._pretrained.vae_factor

    def blank_transformer(self) -> Transformer:
        self._start.check_transformer_exists()
        if self._config.model and not (self._pretrained.is_on_disk or self._start.transformer_folder):
            logger.info(
                "load_from (%s) is not a folder here, so model is described.",
                printable(self._pretrained.name),
            )
            return build_transformer(self._config.model)
        return from_architecture(self.pretrained_architecture())

    def pretrained_architecture(self) -> dict[str, Any]:
        if folder := self._start.transformer_folder:
            return read_architecture(folder)
        has_none = self._pretrained.is_on_disk and not self._pretrained.has("transformer")
        if has_none and self._start.transformer and self._config.model:
            with torch.device("meta"):
                return architecture_of(build_transformer(self._config.model))
        return self._pretrained.transformer_config()

    def sizes(self, transformer: Transformer) -> Sizes:
        published_factor = 32 if is_sana(transformer) else 8
        factor = self.vae_factor if self._pretrained.is_on_disk else published_factor
        side = image_side(self._config.image_size, transformer.config, factor)
        others = working_bytes(self._pretrained, side, is_sana=is_sana(transformer))
        return Sizes(side // factor, self._config.model_max_length or _LONGEST_CAPTION, *others)

    def initial_transformer(self) -> Transformer:
        name, arguments = self._model or (self._pretrained.transformer_type, {})
        if name != self._pretrained.transformer_type:
            raise ConfigError(
                f"model.type is {name}, but load_from has a {self._pretrained.transformer_type}."
            )
        transformer = self.base_transformer()
        if differing := [key for key, value in arguments.items() if transformer.config[key] != value]:
            logger.warning(
                "load_from decides the architecture, and overrides model's %s.", ", ".join(differing)
            )
        earlier, lora = self._start.lora, self._config.lora
        if earlier:
            self.check_base(self._start.base_digest, f"load_from ({earlier.parent / RECORD})")
        if earlier and not lora:
            merge_adapters(transformer, read_adapters(earlier))
            self.base_digest = None  # all weights train, so the checkpoints are whole
        prepare(transformer, self._config)
        if earlier and lora:
            continue_adapters(transformer, lora, earlier)
        return transformer

    def base_transformer(self) -> Transformer:
        start = self._start
        start.check_transformer_exists()
        if file := start.transformer_file:
            self._pretrained.download()  # only its files tell whether it has a transformer
            with init_empty_weights(include_buffers=False):
                transformer = from_architecture(self.pretrained_architecture()).eval()
            self._keeps_positions = load_original(transformer, file)
        else:
            transformer = self._pretrained.load_transformer(start.transformer_folder)
        if self._config.lora or start.lora:
            self.base_digest = digest_of(transformer)
        return transformer

    def check_base(self, digest: str | None, asked_by: str) -> None:
        if digest and self.base_digest and digest != self.base_digest:
            source = self._start.transformer or f"{self._start.pipeline}'s transformer"
            raise ConfigError(
                f"{asked_by}: the weights of {source} have changed, or are not those that this LoRA was "
                f"trained on: their checksum is {self.base_digest}, and its base_digest is {digest}. Give "
                "the original ones as load_transformer_from. If they came from a run that has trained on "
                "since, --export the step that it had reached."
            )

    def empty_caption(self) -> Tensor:
        if (file := self._start.transformer_file) and EMPTY_CAPTION in (saved := read_original(file)):
            return saved[EMPTY_CAPTION]
        return encode_empty_caption(self._pretrained)

    def objective(self) -> Objective:
        return with_noise_levels(self._pretrained.objective(), self._config)

    def scheduler(self, flow_shift: float | None) -> dict[str, Any] | None:
        settings = self._pretrained.scheduler_config()
        if (key := shift_key(settings)) not in settings or settings.get("prediction_type") == "epsilon":
            return None
        # diffusers would reset the keys that a config lists as having their defaults.
        settings = {name: value for name, value in settings.items() if name != "_use_default_values"}
        return settings | {key: flow_shift or settings[key]}

    def examples(self, history: History | None = None) -> CachedExamples:
        config, data, history = self._config, self._data, history or History()
        if history.is_resumed:  # it goes on as it began, perhaps under a release that did not ask
            repeated = (
                history.data.get("folder_repeats") if data.folder_repeats is None else data.folder_repeats
            )
            data = dataclasses.replace(data, ignore_masks=True, folder_repeats=as_bool("", repeated or False))
        else:
            self._check_start()
        encoder = PictureEncoder(self._pretrained, self.pretrained_architecture(), data, config.image_size)
        trained, held_out, split = _split(data, encoder.cache, history)
        if data.pipeline and not (history.is_resumed and history.data.get("pipeline") == data.pipeline):
            encoder.transform.check_is_fixed(trained[0].path)
        repeats = _repeats(trained, data.folder_repeats, counts_epochs=bool(config.num_epochs))
        images = [*trained, *held_out.values()]
        prompts = config.validation_prompts
        if prompts is None:
            prompts = list(dict.fromkeys(image.caption for image in trained))[:_COLUMNS]
        owners: dict[str, object] = dict.fromkeys(prompts, "validation_prompts")
        owners |= {caption: image.path for image in images for caption in image.captions}
        if is_first_process():
            warn_of_cut_captions(self._pretrained, owners, config.model_max_length)
        latents, latent_keys = encoder.cache, encoder.encode([image.path for image in images])
        texts, key_of = cache_texts(self._pretrained, data, ["", *owners], config.model_max_length)
        keys = [(latent_keys[image.path], [key_of[text] for text in image.captions]) for image in images]

        by_size: dict[torch.Size, list[int]] = defaultdict(list)
        for index, image in enumerate(trained):
            by_size[latents.shape(latent_keys[image.path][0])[1:]] += [index] * repeats[index]
        sizes = sorted(by_size, key=lambda size: (-len(by_size[size]), size))
        factor = self.vae_factor
        buckets = {f"{size[1] * factor}x{size[0] * factor}": by_size[size] for size in sizes}
        self._latent_size = sizes[0]
        self._empty_text = texts[key_of[""]]
        self._prompts = [(prompt, texts[key_of[prompt]]) for prompt in prompts]
        names = dict(enumerate(held_out, start=len(trained)))
        return CachedExamples(latents, texts, keys, self._empty_text, buckets, names, split)

    def denoise(self, transformer: Transformer) -> Tensor | None:
        if not self._prompts:
            return None
        pipeline = self._pretrained.load(transformer=transformer)
        pipeline.vae_scale_factor = self.vae_factor  # which it would learn from its VAE
        if self._config.flow_shift and is_sana(transformer):
            settings = pipeline.scheduler.config
            shift = {shift_key(settings): self._config.flow_shift}
            pipeline.scheduler = pipeline.scheduler.from_config(settings, **shift)
        multiple = 32 if self._pretrained.transformer_type == SANA else 8  # the pipelines' own rule
        sides = (side * self.vae_factor for side in self._latent_size)
        height, width = (math.ceil(side / multiple) * multiple for side in sides)
        latents = []
        for _, features in self._prompts:
            text, mask = (x.to(transformer.device) for x in pad_texts([features, self._empty_text]))
            with fp32_inputs_and_output(transformer):
                output = pipeline(
                    negative_prompt=None,
                    prompt_embeds=text[:1].float(),
                    prompt_attention_mask=mask[:1],
                    negative_prompt_embeds=text[1:].float(),
                    negative_prompt_attention_mask=mask[1:],
                    height=height,
                    width=width,
                    use_resolution_binning=False,
                    generator=torch.Generator().manual_seed(self._config.seed),
                    output_type="latent",
                )
            latents.append(output.images.cpu())
        return torch.cat(latents)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Samples:
        """Not left to the pipeline: Sana's hides a lack of memory here, and fails with another error."""
        pipeline, device = self._pretrained.load("vae"), local_device()
        vae = pipeline.vae
        del vae.encoder
        vae.to(device)
        if device.type == "cuda":  # a whole picture can take more room than training does
            vae.enable_tiling()
        images: list[np.ndarray] = []
        for latent in latents.split(1):
            pixels = vae.decode(latent.to(device, vae.dtype) / vae.config.scaling_factor).sample
            images += map(np.asarray, pipeline.image_processor.postprocess(pixels.cpu()))
        return Samples(images, [prompt for prompt, _ in self._prompts], min(len(images), _COLUMNS))

    def write_origin(self, folder: Path, base_digest: str | None) -> None:
        self._start.write_record(folder, base_digest)

    def _check_start(self) -> None:
        """Refuse a model that this run would spoil."""
        self._pretrained.check_not_distilled(self._start.transformer)
        if not self._keeps_positions and not self._config.image_size:
            raise ConfigError(
                f"load_transformer_from: {self._start.transformer} was trained with other position "
                f"embeddings than those of {self._start.pipeline}. Give load_from the pipeline of its own "
                "resolution. If it is to learn this one, say so by setting image_size."
            )


def _seed_of(name: str) -> int:
    return zlib.crc32(unicodedata.normalize("NFC", name).encode(errors="replace"))


def _split(
    data: FolderSettings, cache: FeatureCache, history: History
) -> tuple[list[CaptionedImage], dict[str, CaptionedImage], Split]:
    """Return the pictures to train on, those held out by their names, and the record of both."""
    images = scan_image_folder(data.root, data, is_encoded=cache.has_file)
    named = {image.path.relative_to(data.root).as_posix(): image for image in images}
    marks_of = functools.cache(lambda image: cache.marks_of_file(image.path))
    marks = {name: marks_of(image) for name, image in named.items()}
    earlier = history.split_of(marks, _seed_of, data.root, cache.marks_of_file)
    if (other := data.validation_root) is None:
        chosen = earlier.choose(marks, data.validation_share)
        held_out = {name: image for name, image in named.items() if name in chosen}
    else:
        # Within root, its captions may be in a table further up.
        held_out = _named_within(other, images) or _named_within(
            other, scan_image_folder(other, data, "data.validation_root", cache.has_file)
        )
        learnt = earlier.trained - earlier.held_out
        if known := [name for name, image in held_out.items() if marks_of(image)[0] in learnt]:
            raise ConfigError(
                f"data.validation_root: the model has already trained on {first_few(known)}, so its loss "
                "there would hide memorising. Hold out only pictures that it has not seen."
            )
    taken = {image.path.resolve() for image in held_out.values()}
    if not (trained := [image for image in images if image.path.resolve() not in taken]):
        raise ConfigError("data.validation_root holds every picture of data.root: none is left to train.")
    return trained, held_out, earlier.after(map(marks_of, trained), map(marks_of, held_out.values()))


def _repeats(images: list[CaptionedImage], wanted: bool | None, *, counts_epochs: bool) -> list[int]:
    named = [kohya_folder(image.path)[0] for image in images]
    # Equal repeats change nothing but the length of an epoch.
    if wanted is None and (most := max(named)) > (1 if counts_epochs else min(named)):
        raise ConfigError(
            f"kohya would repeat the pictures in {images[named.index(most)].path.parent} {most} times. Set "
            "data.folder_repeats=True to do the same, or False if the number is only part of the name."
        )
    return named if wanted else [1] * len(images)


def _named_within(folder: Path, images: list[CaptionedImage]) -> dict[str, CaptionedImage]:
    """Those in the folder, by their paths from there, however links and ``..`` spell it."""
    resolved = functools.cache(Path.resolve)
    return {
        image.path.relative_to(top).as_posix(): image
        for image in images
        if (top := next((above for above in image.path.parents if resolved(above) == resolved(folder)), None))
    }
