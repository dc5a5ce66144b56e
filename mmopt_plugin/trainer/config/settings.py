"""The trainer's config, parsed once into typed settings: each key with its reader and its default."""

from __future__ import annotations

import dataclasses
import os
import pprint
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Annotated, Any

from mmengine import Config

from mmopt_plugin.core import SCHEDULE_ARGUMENTS, ScalingRule
from mmopt_plugin.errors import ConfigError, reject_unknown
from mmopt_plugin.log import warn
from mmopt_plugin.trainer.config.keys import check_keys
from mmopt_plugin.trainer.data.settings import DigitsSettings, FolderSettings
from mmopt_plugin.values.readers import (
    as_bool,
    as_choice,
    as_dict,
    as_float,
    as_int,
    as_path,
    as_text,
    as_texts,
    is_unset,
    read_settings,
    text_type,
)

_PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_count = partial(as_int, minimum=1)
_share = partial(as_float, minimum=0, below=1)


def _component(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or is_unset(value.get("type")):
        raise ConfigError(f"{key} must be a dict with a 'type', got {value!r}.")
    return dict(value)


def _components(key: str, value: Any) -> list[dict[str, Any]]:
    items = value if isinstance(value, (list, tuple)) else [value]
    return [_component(f"{key}[{index}]", item) for index, item in enumerate(items)]


def _visualizer(key: str, value: Any) -> dict[str, Any]:
    given = as_dict(key, value)
    reject_unknown(key, given, ("type", "name", "save_dir", "vis_backends"))
    if str(given.get("type", "Visualizer")).endswith("Backend"):
        raise ConfigError(f"{key}: write dict(vis_backends=[dict(type={given['type']!r})]).")
    return {**given, "vis_backends": _components(f"{key}.vis_backends", given.get("vis_backends") or [])}


def _auto_lr(key: str, value: Any) -> dict[str, Any] | None:
    if value is False or value == {}:
        return None
    return dataclasses.asdict(ScalingRule.from_config(key, value))


def _gradient_clip(key: str, value: Any) -> float:
    if (norm := as_float(key, value)) <= 0:
        raise ConfigError(f"{key} must be positive, or None to turn it off, got {value!r}.")
    return norm


def _ema_rate(key: str, value: Any) -> float | None:
    return _share(key, value) or None


def _weight_dtype(key: str, value: Any) -> str:
    return as_choice(key, _PRECISIONS.get(str(value).lower(), value), ("fp32", "bf16"))


def _mixed_precision(key: str, value: Any) -> str:
    word = _PRECISIONS.get(str(value).lower(), str(value).lower())
    # YAML reads a bare `no` as False.
    return "no" if word in ("false", "off", "fp32") else as_choice(key, word, ("no", "fp16", "bf16"))


def _module_names(key: str, value: Any) -> list[str]:
    """Read names of modules. None holds a comma, so "to_q,to_v" is two."""
    return [name for text in as_texts(key, value) for name in re.findall(r"[^\s,]+", text)]


@dataclasses.dataclass
class _Lora:
    rank: Annotated[int, _count]
    alpha: Annotated[float | None, partial(as_float, above=0)] = None
    dropout: Annotated[float, _share] = 0.0
    target_modules: Annotated[Sequence[str], _module_names] = ("to_q", "to_k", "to_v", "to_out.0")


def _lora(key: str, value: Any) -> dict[str, Any] | None:
    """Read ``lora`` into a plain dict, which is how checkpoints hold it."""
    if value is False:
        return None
    given = {name: option for name, option in as_dict(key, value).items() if not is_unset(option)}
    if "r" in given:  # peft's name, too short for a spelling hint
        raise ConfigError("lora: unknown key 'r'. Did you mean 'rank'?")
    lora = read_settings(_Lora, key, given)
    if not lora.target_modules:
        raise ConfigError("lora.target_modules is empty. Leave it out to adapt the attention layers.")
    return dict(
        vars(lora), alpha=lora.alpha or float(lora.rank), target_modules=sorted({*lora.target_modules})
    )


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """The trainer's settings, with one field per key. ``optimizer["lr"]`` is never scaled."""

    data: Annotated[dict[str, Any], _component]  # as written; ``dataset`` has it typed
    optimizer: Annotated[dict[str, Any], _component]
    work_dir: Annotated[str, as_path]
    custom_imports: Annotated[dict[str, Any] | None, as_dict] = None
    model: Annotated[dict[str, Any] | None, _component] = None
    auto_lr: Annotated[dict[str, Any] | None, _auto_lr] = None
    lr_schedule: Annotated[str, partial(as_choice, valid=SCHEDULE_ARGUMENTS)] = "constant"
    lr_schedule_args: Annotated[dict[str, Any] | None, as_dict] = None
    train_batch_size: Annotated[int, _count] = 32
    gradient_accumulation_steps: Annotated[int, _count] = 1
    gradient_clip: Annotated[float | None, _gradient_clip] = None
    num_epochs: Annotated[int | None, _count] = None
    max_steps: Annotated[int | None, _count] = None
    mixed_precision: Annotated[str, _mixed_precision] = "no"
    weight_dtype: Annotated[str, _weight_dtype] = "fp32"
    grad_checkpointing: Annotated[bool, as_bool] = False
    use_fsdp: Annotated[bool, as_bool] = False
    ema_rate: Annotated[float | None, _ema_rate] = None
    ema_device: Annotated[str | None, partial(as_choice, valid=("cpu", "cuda"))] = None
    ema_every: Annotated[int, _count] = 1
    class_dropout_prob: Annotated[float, partial(as_float, minimum=0, maximum=1)] = 0.0
    num_workers: Annotated[int, partial(as_int, minimum=0)] = 0
    log_interval: Annotated[int, _count] = 20
    save_model_steps: Annotated[int | None, _count] = None
    max_keep_ckpts: Annotated[int | None, _count] = None
    seed: Annotated[int, partial(as_int, minimum=0, below=2**32)] = 0
    load_from: Annotated[str | None, as_path] = None
    load_transformer_from: Annotated[str | None, as_path] = None
    flow_shift: Annotated[float | None, partial(as_float, above=0)] = None
    logit_mean: Annotated[float | None, as_float] = None
    logit_std: Annotated[float | None, partial(as_float, above=0)] = None
    image_size: Annotated[int | None, _count] = None
    model_max_length: Annotated[int | None, partial(as_int, minimum=2)] = None
    validation_prompts: Annotated[list[str] | None, as_texts] = None
    variant: Annotated[str | None, as_text] = None
    lora: Annotated[dict[str, Any] | None, _lora] = None
    freeze: Annotated[list[str] | None, _module_names] = None
    step_in_backward: Annotated[bool, as_bool] = False
    eval_steps: Annotated[int | None, _count] = None
    eval_sampling_steps: Annotated[int | None, _count] = None
    custom_hooks: Annotated[list[dict[str, Any]] | None, _components] = None
    visualizer: Annotated[dict[str, Any] | None, _visualizer] = None

    @cached_property
    def dataset(self) -> DigitsSettings | FolderSettings:
        given = dict(self.data)
        if as_choice("data.type", given.pop("type"), ("Digits", "ImageFolder")) == "Digits":
            return read_settings(DigitsSettings, "data", given)
        if self.load_from is None:
            raise ConfigError("load_from is missing: an ImageFolder needs a pipeline's VAE and text encoder.")
        if is_unset(given.get("cache_dir")):
            given["cache_dir"] = os.path.join(self.work_dir, "cache")
        return read_settings(FolderSettings, "data", given)

    def __post_init__(self) -> None:
        if self.max_steps is None and self.num_epochs is None:
            raise ConfigError("Set max_steps or num_epochs: the run has no end.")
        if "ZeroRedundancyOptimizer" in str(self.optimizer["type"]):
            raise ConfigError(
                "optimizer.type: ZeRO is for Runner configs. Here, use_fsdp=True shards the state."
            )
        dataset = self.dataset  # read here, so that a mistake in it is found before any work
        if self.eval_steps and not dataset.holds_out:
            raise ConfigError(
                "eval_steps needs held-out pictures: set data.validation_share or data.validation_root."
            )
        if self.weight_dtype == "bf16" and self.mixed_precision == "fp16":
            raise ConfigError("weight_dtype='bf16' needs mixed_precision='bf16' or 'no', not 'fp16'.")
        if not self.ema_rate and (self.ema_device or self.ema_every > 1):
            warn("ema_device and ema_every do nothing without ema_rate.")
        if self.step_in_backward and self.mixed_precision == "fp16":
            raise ConfigError(
                "step_in_backward cannot go with fp16, whose loss scaler must see all gradients before any "
                "step. Turn it off, or set mixed_precision='no', or 'bf16' for a checkpoint that runs in it."
            )

    def as_values(self) -> dict[str, Any]:
        return {field.name: _literal(getattr(self, field.name)) for field in dataclasses.fields(self)}

    def as_python(self) -> str:
        """Write out a config for the same run. mmengine's dump sorts dicts, which reorders custom_keys."""
        text = "".join(
            f"{key} = {pprint.pformat(value, sort_dicts=False)}\n" for key, value in self.as_values().items()
        )
        # mmengine fills in {{...}} before Python reads the file, even inside a prompt.
        return re.sub(r"(?<=\{)\{", r"\\x7b", text)


def _literal(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(_literal, value))
    if isinstance(value, type):
        return f"{value.__module__}.{value.__name__}"
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@lru_cache(maxsize=256)  # each item of a long list asks for the list's type
def text_type_of(dotted_key: str) -> type | None:
    """Return ``str`` if that key of the trainer takes text or a path, and ``list`` if several."""
    section, _, name = dotted_key.rpartition(".")
    if name.isdecimal():
        return str if text_type_of(section) is list else None
    if dotted_key == "data.default_caption":  # its reader joins a list into lines
        return list
    cls = {"": TrainConfig, "data": FolderSettings, "lora": _Lora}.get(section)
    return text_type(cls, name) if cls else None


def parse_config(cfg: Config, overrides: Collection[str] = ()) -> TrainConfig:
    """Check and convert every key. ``overrides`` are the dotted keys given on the command line."""
    keys, given = [field.name for field in dataclasses.fields(TrainConfig)], cfg.to_dict()
    check_keys(cfg, keys, overrides)
    return read_settings(TrainConfig, "", {key: given.get(key) for key in keys})
