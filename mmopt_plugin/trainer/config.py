"""The trainer's config keys: their defaults, and how each value is read."""

from __future__ import annotations

import dataclasses
import os
import pprint
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Annotated, Any, get_type_hints

from mmengine import Config
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FiniteFloat,
    StrictInt,
    TypeAdapter,
    ValidationError,
)

from mmopt_plugin.building.schedules import SCHEDULE_ARGUMENTS
from mmopt_plugin.config.errors import ConfigError
from mmopt_plugin.config.values import as_choice, as_dict, convert, type_names
from mmopt_plugin.log import warn
from mmopt_plugin.trainer.config_values import (
    as_auto_lr,
    as_hooks,
    as_list,
    as_lora,
    as_mixed_precision,
    as_names,
    as_path,
    as_typed_dict,
    as_weight_dtype,
    is_unset,
)
from mmopt_plugin.trainer.unknown_keys import check_keys

# pydantic's faults, in the words of our other messages.
_MUST_BE = {
    "greater_than": "positive, or None to turn it off",
    "greater_than_equal": "at least {ge}",
    "less_than": "below {lt}",
    "less_than_equal": "at most {le}",
    "finite_number": "a finite number",
    "string_type": "text",
}


def _read_by(reader: Callable[[str, Any], Any]) -> BeforeValidator:
    return BeforeValidator(lambda value, info: reader(info.field_name, value))


_Count = Annotated[StrictInt, Field(ge=1)]
_Path = Annotated[str, _read_by(as_path)]
_Settings = Annotated[dict[Any, Any], _read_by(as_dict)]
_Component = Annotated[dict[Any, Any], _read_by(as_typed_dict)]


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """One field per key, which ``parse_config`` holds to its type. ``optimizer["lr"]`` is never scaled."""

    data: _Component
    optimizer: _Component
    work_dir: _Path
    custom_imports: _Settings | None = None
    model: _Component | None = None
    auto_lr: Annotated[dict[str, Any] | None, _read_by(as_auto_lr)] = None
    lr_schedule: Annotated[str, _read_by(partial(as_choice, valid=SCHEDULE_ARGUMENTS))] = "constant"
    lr_schedule_args: _Settings | None = None
    train_batch_size: _Count = 32
    gradient_accumulation_steps: _Count = 1
    gradient_clip: Annotated[FiniteFloat, Field(gt=0)] | None = None
    num_epochs: _Count | None = None
    max_steps: _Count | None = None
    mixed_precision: Annotated[str, _read_by(as_mixed_precision)] = "no"
    weight_dtype: Annotated[str, _read_by(as_weight_dtype)] = "fp32"
    grad_checkpointing: bool = False
    use_fsdp: bool = False
    ema_rate: Annotated[FiniteFloat, Field(ge=0, lt=1), AfterValidator(lambda rate: rate or None)] | None = (
        None
    )
    ema_device: Annotated[str, _read_by(partial(as_choice, valid=("cpu", "cuda")))] | None = None
    ema_every: _Count = 1
    class_dropout_prob: Annotated[FiniteFloat, Field(ge=0, le=1)] = 0.0
    num_workers: Annotated[StrictInt, Field(ge=0)] = 0
    log_interval: _Count = 20
    save_model_steps: _Count | None = None
    max_keep_ckpts: _Count | None = None
    seed: Annotated[StrictInt, Field(ge=0, lt=2**32)] = 0
    load_from: _Path | None = None
    image_size: _Count | None = None
    model_max_length: Annotated[StrictInt, Field(ge=2)] | None = None
    validation_prompts: Annotated[list[str], _read_by(as_list)] | None = None
    variant: str | None = None
    lora: Annotated[dict[str, Any] | None, _read_by(as_lora)] = None
    freeze: Annotated[list[str], _read_by(as_names)] | None = None
    step_in_backward: bool = False
    eval_steps: _Count | None = None
    eval_sampling_steps: _Count | None = None
    custom_hooks: Annotated[list[Any], _read_by(as_hooks)] | None = None

    def __post_init__(self) -> None:
        if self.max_steps is None and self.num_epochs is None:
            raise ConfigError("Set max_steps or num_epochs: the run has no end.")
        if "ZeroRedundancyOptimizer" in str(self.optimizer["type"]):
            raise ConfigError(
                "optimizer.type: ZeRO is for Runner configs. Here, use_fsdp=True shards the state."
            )
        if self.weight_dtype == "bf16" and self.mixed_precision == "fp16":
            raise ConfigError("weight_dtype='bf16' needs mixed_precision='bf16' or 'no', not 'fp16'.")
        if not self.ema_rate and (self.ema_device or self.ema_every > 1):
            warn("ema_device and ema_every do nothing without ema_rate.")
        if self.step_in_backward:
            self._check_step_in_backward()

    def _check_step_in_backward(self) -> None:
        cures = {
            "gradient_accumulation_steps=1": self.gradient_accumulation_steps > 1,
            "gradient_clip=None": self.gradient_clip is not None,
            "mixed_precision='no', or 'bf16' for a checkpoint that runs in it": self.mixed_precision
            == "fp16",
            "use_fsdp=False": self.use_fsdp,
        }
        if needed := [cure for cure, is_needed in cures.items() if is_needed]:
            raise ConfigError(
                "step_in_backward frees each gradient at once, so none can be added up, clipped by the whole "
                f"norm, unscaled or shared. Turn it off, or set {' and '.join(needed)}."
            )

    def as_python(self) -> str:
        """A config file for the same run. mmengine's own dump sorts dicts, which reorders custom_keys."""
        values = {field.name: _literal(getattr(self, field.name)) for field in dataclasses.fields(self)}
        text = "".join(
            f"{key} = {pprint.pformat(value, sort_dicts=False)}\n" for key, value in values.items()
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


def parse_config(cfg: Config, overrides: Collection[str] = ()) -> TrainConfig:
    """Check and convert every key. ``overrides`` are the dotted keys given on the command line."""
    given = cfg.to_dict()
    check_keys(cfg, [field.name for field in dataclasses.fields(TrainConfig)], overrides)
    values = {
        key: convert(key, given[key], type_names(hint))
        for key, hint in get_type_hints(TrainConfig).items()
        if not is_unset(given.get(key))
    }
    try:
        return TypeAdapter(TrainConfig).validate_python(values)
    except ValidationError as error:
        raise _explained(error.errors()[0]) from error


def _explained(fault: Mapping[str, Any]) -> ConfigError:
    key, context = ".".join(map(str, fault["loc"])), fault.get("ctx", {})
    if isinstance(context.get("error"), ConfigError):
        return context["error"]
    if fault["type"] == "missing":
        return ConfigError(f"The config has no {key}: add {key} = dict(type=...).")
    wanted = _MUST_BE.get(fault["type"], fault["msg"].removeprefix("Input should be ")).format(**context)
    return ConfigError(f"{key} must be {wanted}, got {fault['input']!r}.")
