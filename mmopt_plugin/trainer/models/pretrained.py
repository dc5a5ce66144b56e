"""A diffusers PixArt or Sana pipeline, in a folder or on the hub, loaded one part at a time."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from mmengine.utils import digit_version
from safetensors import SafetensorError

from mmopt_plugin.errors import ConfigError, listing
from mmopt_plugin.openmmlab.checkpoints.out_of_memory import is_out_of_memory
from mmopt_plugin.trainer.models.objectives import FlowMatching, NoisePrediction, Objective
from mmopt_plugin.trainer.models.original_format import refuse_variants
from mmopt_plugin.trainer.models.transformers import PIXART, SANA, Transformer

_TRANSFORMER_OF = {"PixArtAlphaPipeline": PIXART, "PixArtSigmaPipeline": PIXART, "SanaPipeline": SANA}
_DTYPE_ARGUMENT = "dtype" if digit_version(diffusers.__version__) >= (0, 43) else "torch_dtype"
_MODELS = ("transformer", "vae", "text_encoder", "tokenizer")
_DISTILLED = {"LCMScheduler", "TCDScheduler", "FlowMatchLCMScheduler"}
_DISTILLED_NAME = re.compile(r"(?i)pixart[-_](?:alpha[-_]|sigma[-_])?(?:dmd|lcm)(?![a-z])")
_WEIGHTS = re.compile(r"\w*model(?:-\d+-of-\d+)?(?:\.(?P<variant>\w+))?(?:-\d+-of-\d+)?\.(?:safetensors|bin)")


class PretrainedPipeline:
    """A pipeline by its folder or its hub name. Nothing is read until it is needed."""

    def __init__(self, name: str, variant: str | None = None) -> None:
        self.name = name
        self._variant = variant
        self._folder = Path(name) if Path(name).is_dir() else None

    @property
    def is_on_disk(self) -> bool:
        return self._folder is not None

    @property
    def folder(self) -> Path:
        return self.download()

    def download(self) -> Path:
        """Return the pipeline's folder. One on the hub is downloaded first, once."""
        if self._folder is None:
            self._folder = Path(self._from_hub(diffusers.DiffusionPipeline.download, variant=self._variant))
        return self._folder

    @functools.cached_property
    def pipeline_class(self) -> Any:
        name = self._read_json("model_index.json").get("_class_name")
        if name not in _TRANSFORMER_OF:
            raise ConfigError(f"load_from: {self.name} is a {name}, not one of {', '.join(_TRANSFORMER_OF)}.")
        return getattr(diffusers, name)

    @property
    def transformer_type(self) -> str:
        return _TRANSFORMER_OF[self.pipeline_class.__name__]

    @property
    def vae_factor(self) -> int:
        """Pixels per latent, along one side."""
        key = "encoder_block_out_channels" if self.transformer_type == SANA else "block_out_channels"
        return 2 ** (len(self._read_json("vae/config.json")[key]) - 1)

    def config_of(self, part: str) -> dict[str, Any]:
        """Read the config of the ``transformer`` or the ``scheduler``, without downloading weights."""
        reader = diffusers.DDPMScheduler if part == "scheduler" else diffusers.SanaTransformer2DModel
        if self.is_on_disk:
            return self._read_json(f"{part}/{reader.config_name}")
        return self._from_hub(reader.load_config, subfolder=part)

    def has(self, part: str) -> bool:
        return self.is_on_disk and (self.folder / part / "config.json").is_file()

    def without_weights(self, part: str) -> Any:
        """Build the ``vae`` or the ``text_encoder`` on the meta device."""
        config, (_, name) = self._read_json(f"{part}/config.json"), self._read_json("model_index.json")[part]
        with torch.device("meta"):
            if part == "vae":
                return getattr(diffusers, name).from_config(config)
            model_class = getattr(transformers, name)
            return model_class(model_class.config_class.from_dict(config))

    def load_transformer(self, other_folder: Path | None = None) -> Transformer:
        """Load its transformer, or the one in another folder, which must fit its VAE and text encoder."""
        model_class = getattr(diffusers, self.transformer_type)
        variants = (_variants(self.folder / part) for part in _MODELS)
        if self._variant and not any(self._variant in found for found in variants):
            raise ConfigError(f"variant: {self.name} has no weights named *.{self._variant}.safetensors.")
        if other_folder:
            self._check_fit(read_architecture(other_folder), other_folder)
        folder = other_folder or self.folder / "transformer"
        with self._loading(f"the transformer in {folder}", is_own_part=not other_folder):
            transformer, report = model_class.from_pretrained(
                folder, variant=self._variant_in(folder), output_loading_info=True
            )
        # diffusers only warns of these, and leaves them random or unused.
        faults = [f"{name} is missing" for name in report["missing_keys"]]
        refuse_variants(report["unexpected_keys"], str(folder))
        if other_folder:  # published pipelines hold a buffer or two that diffusers has since dropped
            faults += [f"{name} has no place in the model" for name in report["unexpected_keys"]]
        if faults:
            raise ConfigError(f"The weights in {folder} do not fit its config.json:{listing(sorted(faults))}")
        return transformer.float()

    def load(self, *parts: str, dtype: torch.dtype = torch.float32, **given: Any) -> Any:
        """Load the pipeline with its scheduler, the named parts and the given ones, and nothing else."""
        folder, pipeline_class = self.folder, self.pipeline_class
        others = {part: given.get(part) for part in _MODELS if part not in parts}
        for part in parts:
            if not (folder / part).is_dir():
                raise ConfigError(f"load_from: {self.name} has no {part}/.")
        others["variant"] = self._variant_in(folder / parts[0]) if parts else None
        with self._loading(f"the {' and '.join(parts) or 'scheduler'}"):
            pipeline = pipeline_class.from_pretrained(folder, **{_DTYPE_ARGUMENT: dtype}, **others)
        pipeline.set_progress_bar_config(leave=False)
        return pipeline

    def fingerprint(self, *parts: str) -> list[object]:
        """List the names, sizes and times of these parts' files. Hashing gigabytes would take minutes."""
        files = sorted(path for part in parts for path in (self.folder / part).rglob("*") if path.is_file())
        stamps = [(f"{p.parent.name}/{p.name}", p.stat().st_size, p.stat().st_mtime_ns) for p in files]
        return [*stamps, *filter(None, (self._variant_in(self.folder / part) for part in parts))]

    def prompt_options(self, max_length: int | None = None) -> dict[str, Any]:
        """Return the options with which the pipeline encodes a prompt. Training must use the same."""
        defaults = inspect.signature(self.pipeline_class.__call__).parameters
        names = ("max_sequence_length", "complex_human_instruction")
        options = {name: defaults[name].default for name in names if name in defaults}
        return options | {"max_sequence_length": max_length} if max_length else options

    def check_not_distilled(self, transformer: str | None) -> None:
        """Refuse a model that draws in a few steps. Only its name tells PixArt's DMD model from others."""
        schedulers = {*self._read_json("model_index.json").get("scheduler", ())}
        signs = sorted(_DISTILLED & {self.config_of("scheduler").get("_class_name"), *schedulers})
        if signs := signs or _DISTILLED_NAME.findall(transformer or self.name):
            raise ConfigError(
                f"{transformer or self.name} is distilled to draw in a few steps, as {signs[0]} shows. The "
                "plain diffusion loss would undo that distillation. Fine-tune the model it was made from."
            )

    def objective(self) -> Objective:
        config = self._read_json("scheduler/scheduler_config.json")
        if self.transformer_type == SANA:
            return FlowMatching(config.get(shift_key(config)) or 1.0, config.get("num_train_timesteps", 1000))
        if (prediction := config.get("prediction_type", "epsilon")) != "epsilon":
            raise ConfigError(f"load_from: the scheduler's prediction_type is {prediction!r}, not 'epsilon'.")
        return NoisePrediction(diffusers.DDPMScheduler.from_config(config).alphas_cumprod)

    def _check_fit(self, architecture: Mapping[str, Any], folder: Path) -> None:
        text = self._read_json("text_encoder/config.json")
        needed = {
            "_class_name": self.transformer_type,
            "in_channels": self._read_json("vae/config.json").get("latent_channels"),
            "caption_channels": text.get("d_model") or text.get("hidden_size"),
            "guidance_embeds": False,  # Sana-Sprint has them
        }
        if architecture.get("_class_name") == "Transformer2DModel":  # as PixArt's converter writes it
            architecture = {**architecture, "_class_name": PIXART}
        for key, value in needed.items():
            if architecture.get(key) not in (value, None):
                raise ConfigError(
                    f"The transformer in {folder} does not fit the pipeline {self.name}: its {key} is "
                    f"{architecture[key]}, where that needs {value}."
                )

    def _variant_in(self, folder: Path) -> str | None:
        """Choose the variant asked for if the folder has it, else the plain files, else the only ones."""
        found = _variants(folder)
        if self._variant in found:
            return self._variant
        if None in found or not found:
            return None
        if len(found) > 1:
            choices = " or ".join(sorted(map(repr, found)))
            raise ConfigError(f"load_from: {folder} has several kinds of weights. Set variant to {choices}.")
        return found.pop()

    def _from_hub(self, fetch: Callable[..., Any], **options: Any) -> Any:
        if Path(self.name).exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.name):
            raise ConfigError(f"load_from: {self.name} is neither a pipeline's folder nor a hub name.")
        with self._loading("it from the hub, and there is no such folder"):
            return fetch(self.name, **options)

    def _read_json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        if not path.is_file():
            raise ConfigError(f"load_from: {self.name} is not a whole diffusers pipeline: it has no {name}.")
        with self._loading(name):
            return json.loads(path.read_text(encoding="utf-8"))

    @contextlib.contextmanager
    def _loading(self, what: str, *, is_own_part: bool = True) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except (OSError, RuntimeError, ValueError, SafetensorError) as error:
            if is_out_of_memory(error):
                raise MemoryError(f"There is no room in memory to load {what}.") from error
            blamed = f"load_from: {self.name}: cannot" if is_own_part else "Cannot"
            raise ConfigError(f"{blamed} load {what}. {error}") from error


def read_architecture(folder: Path) -> dict[str, Any]:
    try:
        return diffusers.SanaTransformer2DModel.load_config(folder)
    except OSError as error:
        raise ConfigError(f"{folder} holds no diffusers transformer. {error}") from error


def shift_key(scheduler_config: Mapping[str, Any]) -> str:
    """Return the shift's key, for which DPM-Solver and the flow-matching schedulers have their own names."""
    return "flow_shift" if "flow_shift" in scheduler_config else "shift"


def _variants(folder: Path) -> set[str | None]:
    matches = (_WEIGHTS.fullmatch(path.name) for path in folder.glob("*"))
    return {match["variant"] for match in matches if match}
