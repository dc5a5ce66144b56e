"""Fine-tunes a pretrained pipeline's transformer on a folder of captioned images."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor

from mmopt_plugin.errors import ConfigError, printable
from mmopt_plugin.log import logger, warn
from mmopt_plugin.trainer.config.settings import TrainConfig
from mmopt_plugin.trainer.data.batches import Examples, pad_texts
from mmopt_plugin.trainer.data.settings import FolderSettings
from mmopt_plugin.trainer.data.transforms import ImageTransform
from mmopt_plugin.trainer.models.lora import continue_adapters, digest_of, merge_adapters, read_adapters
from mmopt_plugin.trainer.models.objectives import Objective, with_noise_levels
from mmopt_plugin.trainer.models.original_format import EMPTY_CAPTION, load_original, read_original
from mmopt_plugin.trainer.models.precision import warn_if_made_for_fp16
from mmopt_plugin.trainer.models.pretrained import PretrainedPipeline, read_architecture, shift_key
from mmopt_plugin.trainer.models.trainable import prepare
from mmopt_plugin.trainer.models.transformers import (
    Transformer,
    architecture_of,
    build_transformer,
    fp32_inputs_and_output,
    from_architecture,
    is_sana,
    parse_model,
)
from mmopt_plugin.trainer.process.processes import local_device
from mmopt_plugin.trainer.tasks.encoding import (
    PictureEncoder,
    encode_empty_caption,
    image_side,
    working_bytes,
)
from mmopt_plugin.trainer.tasks.folder_examples import DEFAULT_PROMPTS, encode_folder
from mmopt_plugin.trainer.tasks.history import NO_HISTORY, History
from mmopt_plugin.trainer.tasks.starting_point import RECORD, find_starting_point
from mmopt_plugin.trainer.tasks.task import Samples, Sizes, Task

_LONGEST_CAPTION = 300  # tokens, in any of the pipelines


class FineTuning(Task):
    """Loads the model that ``load_from`` names, and draws samples with its pipeline."""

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
        self._keeps_positions = True
        self._prompts: list[tuple[str, Tensor]] = []  # with their features, once the data is encoded

    @property
    def vae_factor(self) -> int:
        return self._pretrained.vae_factor

    def blank_transformer(self) -> Transformer:
        self._start.check_transformer_exists()
        if self._config.model and not (self._pretrained.is_on_disk or self._start.transformer_folder):
            name = printable(self._start.pipeline)
            logger.info("load_from (%s) is not a folder here, so model is described.", name)
            return build_transformer(self._config.model)
        return from_architecture(self.pretrained_architecture())

    def pretrained_architecture(self) -> dict[str, Any]:
        if folder := self._start.transformer_folder:
            return read_architecture(folder)
        has_none = self._pretrained.is_on_disk and not self._pretrained.has("transformer")
        if has_none and self._start.transformer and self._config.model:
            with torch.device("meta"):
                return architecture_of(build_transformer(self._config.model))
        return self._pretrained.config_of("transformer")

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
        settings = self._pretrained.config_of("scheduler")
        if (key := shift_key(settings)) not in settings or settings.get("prediction_type") == "epsilon":
            return None
        # diffusers would reset the keys that a config lists as having their defaults.
        settings = {name: value for name, value in settings.items() if name != "_use_default_values"}
        return settings | {key: flow_shift or settings[key]}

    def examples(self, history: History = NO_HISTORY) -> Examples:
        if not history.is_resumed:
            self._check_start()
        architecture = self.pretrained_architecture()
        encoder = PictureEncoder(self._pretrained, architecture, self._data, self._config.image_size)
        self._examples, self._prompts = encode_folder(encoder, self._config, history)
        return self._examples

    def denoise(self, transformer: Transformer) -> Tensor | None:
        if not self._prompts:
            return None
        pipeline = self._pretrained.load(transformer=transformer)
        pipeline.vae_scale_factor = self.vae_factor  # which it would learn from its VAE
        if self._config.flow_shift and is_sana(transformer):
            settings = pipeline.scheduler.config
            shift = {shift_key(settings): self._config.flow_shift}
            pipeline.scheduler = pipeline.scheduler.from_config(settings, **shift)
        multiple = 32 if is_sana(transformer) else 8  # the pipelines' own rule
        sides = map(int, next(iter(self._examples.buckets)).split("x"))  # of the most common size
        width, height = (math.ceil(side / multiple) * multiple for side in sides)
        latents = []
        for _, features in self._prompts:
            text, mask = (x.to(transformer.device) for x in pad_texts([features, self._examples.empty_text]))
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
        """Turn latents into pictures with the VAE.

        Sana's pipeline would hide a lack of memory here, and fail with another error.
        """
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
        return Samples(images, [prompt for prompt, _ in self._prompts], min(len(images), DEFAULT_PROMPTS))

    def origin(self) -> dict[str, Any]:
        return self._start.as_record()

    def _check_start(self) -> None:
        """Refuse a model that this run would spoil."""
        self._pretrained.check_not_distilled(self._start.transformer)
        if not self._keeps_positions and not self._config.image_size:
            raise ConfigError(
                f"load_transformer_from: {self._start.transformer} was trained with other position "
                f"embeddings than those of {self._start.pipeline}. Give load_from the pipeline of its own "
                "resolution. If it is to learn this one, say so by setting image_size."
            )
