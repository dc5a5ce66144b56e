"""Builds and calls diffusers' PixArt and Sana transformers."""

from __future__ import annotations

import contextlib
import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any

import diffusers
import torch
from diffusers.models.attention_processor import SanaLinearAttnProcessor2_0
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mmopt_plugin.errors import ConfigError, reject_unknown
from mmopt_plugin.values.readers import as_choice, as_float, as_int, convert, is_unset, types_in

PIXART, SANA = "PixArtTransformer2DModel", "SanaTransformer2DModel"
Transformer = Any  # one of the two; diffusers is untyped
PIXART_VAE_FACTOR = 8


def is_sana(transformer: Transformer) -> bool:
    return isinstance(transformer, diffusers.SanaTransformer2DModel)


def parse_model(model: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the class name and the converted arguments in a config's ``model``."""
    given = dict(model)
    name = as_choice("model.type", str(given.pop("type")).rpartition(".")[2], (PIXART, SANA))
    parameters = inspect.signature(getattr(diffusers, name), eval_str=True).parameters
    reject_unknown("model", given, parameters)
    return name, {key: _argument(parameters[key], value) for key, value in given.items()}


def _argument(parameter: inspect.Parameter, value: Any) -> Any:
    key, types = f"model.{parameter.name}", types_in(parameter.annotation)
    if is_unset(value):
        return None if type(None) in types else parameter.default
    # diffusers calls interpolation_scale an int, but PixArt-Σ at 256 px has 0.5.
    if float in types or parameter.name == "interpolation_scale":
        return as_float(key, value)
    return as_int(key, value, minimum=1) if int in types else convert(key, value, types)


def build_transformer(model: Mapping[str, Any]) -> Transformer:
    """Build a transformer with random weights from a config's ``model``."""
    name, arguments = parse_model(model)
    try:
        return getattr(diffusers, name)(**arguments)
    except (ValueError, NotImplementedError) as error:
        raise ConfigError(f"model: {error}") from error


def architecture_of(transformer: Transformer) -> dict[str, Any]:
    """Return what the transformer's ``config.json`` would hold, even if FSDP2 has renamed its class."""
    settings = {
        key: value for key, value in json.loads(transformer.to_json_string()).items() if key[0] != "_"
    }
    return {**settings, "_class_name": SANA if is_sana(transformer) else PIXART}


def from_architecture(architecture: Mapping[str, Any]) -> Transformer:
    """Build a transformer with random weights. Early PixArt pipelines name ``Transformer2DModel``."""
    name = SANA if architecture.get("_class_name") == SANA else PIXART
    return getattr(diffusers, name).from_config(dict(architecture))


class _MatmulOutsideAutocast(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.matmul:
            return func(*args, **(kwargs or {}))
        with torch.autocast(args[0].device.type, enabled=False):
            return func(*args, **(kwargs or {}))


class _Fp32LinearAttention(SanaLinearAttnProcessor2_0):
    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        with _MatmulOutsideAutocast():
            return super().__call__(*args, **kwargs)


def keep_linear_attention_in_fp32(transformer: Transformer) -> None:
    """Keep Sana's linear attention out of autocast.

    diffusers casts Sana's attention to fp32, and autocast undoes that. In fp16 it then divides 0 by 0.
    """
    for module in transformer.modules():
        if isinstance(getattr(module, "processor", None), SanaLinearAttnProcessor2_0):
            module.set_processor(_Fp32LinearAttention())


@contextlib.contextmanager
def fp32_inputs_and_output(transformer: Transformer) -> Iterator[None]:
    """Let an fp32 pipeline call the transformer, whatever the dtype of its weights."""
    dtype = transformer.proj_out.weight.dtype

    def cast_inputs(_: nn.Module, args: Any, kwargs: Any) -> Any:
        text = kwargs["encoder_hidden_states"].to(dtype)
        return (args[0].to(dtype), *args[1:]), {**kwargs, "encoder_hidden_states": text}

    with (
        transformer.register_forward_pre_hook(cast_inputs, with_kwargs=True),
        transformer.register_forward_hook(lambda _, __, output: (output[0].float(),)),
    ):
        yield


def predict(
    transformer: Transformer,
    noisy: Tensor,
    timesteps: Tensor,
    text: Tensor,
    text_mask: Tensor,
    vae_factor: int = PIXART_VAE_FACTOR,
) -> Tensor:
    """Return the fp32 prediction for ``noisy``, without the variance channels that PixArt appends."""
    dtype = transformer.proj_out.weight.dtype
    batch_size, channels, height, width = noisy.shape
    conditions = {}
    if getattr(transformer, "use_additional_conditions", False):  # PixArt-α at 1024 px
        pixels = torch.tensor([[height, width]]).to(noisy.device, non_blocking=True) * vae_factor
        conditions["added_cond_kwargs"] = {
            "resolution": pixels.float().repeat(batch_size, 1),
            "aspect_ratio": torch.full((batch_size, 1), height / width, device=noisy.device),
        }
    output = transformer(
        noisy.to(dtype),
        encoder_hidden_states=text.to(dtype),
        encoder_attention_mask=text_mask,
        timestep=timesteps * transformer.config.get("timestep_scale", 1),
        return_dict=False,
        **conditions,
    )[0]
    return output[:, :channels].float()
