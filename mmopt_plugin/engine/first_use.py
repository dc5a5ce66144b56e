"""Checks each Triton kernel variant against the reference, on the device, before it touches a weight."""

from __future__ import annotations

import re
from typing import NamedTuple

import torch
from torch import Tensor

from mmopt_plugin.backends import choice
from mmopt_plugin.backends.param_info import ParamInfo, Variant
from mmopt_plugin.backends.table import variant_of
from mmopt_plugin.engine.algorithm import Algorithm, Group
from mmopt_plugin.engine.bucket import Bucket, assign_backend
from mmopt_plugin.engine.settings import SettingsReader
from mmopt_plugin.state.sharding import Shard
from mmopt_plugin.state.spec import StateSpec
from mmopt_plugin.state.storage import Packing, convert_state

_TOLERANCE = 0.05  # a few flipped signs or roundings pass; a wrong row, block or factor does not
_LR = 0.05  # large steps, so that errors show in bf16 too
_ROWS = {"cuda": 261, "cpu": 19}  # on a GPU they span several chunks; the interpreter is slow
_NO_COMPILER = re.compile(r"C compiler|Python\.h|\b(gcc|cc|clang)\b")


class Failure(NamedTuple):
    """Why a kernel cannot be used."""

    reason: str
    disagrees: bool  # it ran and gave a wrong result, where other failures did not run


_failures: dict[tuple[torch.device, Variant, int, int], Failure | None] = {}


def kernel_failure(algorithm: Algorithm, info: ParamInfo, group: Group) -> Failure | None:
    """Check this weight's Triton kernel, once in a process. Returns None if it works here."""
    device, (variant, columns, block) = info.weight.device, choice.load("triton").probe_of(info)
    if (key := (device, variant, columns, block)) not in _failures:
        _failures[key] = _failure(algorithm, variant, device, columns, {**group, "block_size": block})
    if (failure := _failures[key]) and group["backend"] == "triton":
        raise RuntimeError(f"backend='triton' cannot run: {failure.reason}.")
    return failure


def _failure(
    algorithm: Algorithm, variant: Variant, device: torch.device, columns: int, group: Group
) -> Failure | None:
    kernel = f"the Triton kernel '{variant.kernel}' for {variant.weight_dtype} on {device}"
    cure = "Another version of Triton may work"
    probe = {**group, "weight_decay": 0.1, **algorithm.probe_settings}
    probe["min_8bit_size"] = 0 if variant.is_coded else 1 << 62
    expected = _probe(algorithm, variant, device, columns, probe, "reference")
    try:
        actual = _probe(algorithm, variant, device, columns, probe, "triton")
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:  # Triton, its compilers and the driver have no common exception
        if _NO_COMPILER.search(str(error)):
            cure = "Triton needs a C compiler and Python's headers: install gcc and python3-dev, or set CC"
        return Failure(f"{kernel} failed to compile or run ({type(error).__name__}: {error}). {cure}", False)
    for name, values in expected.items():
        if not (actual[name] - values).norm() <= _TOLERANCE * values.norm():
            return Failure(f"{kernel} disagrees with the reference on {name}. {cure}", True)
    return None


def _probe(
    algorithm: Algorithm, variant: Variant, device: torch.device, columns: int, group: Group, backend: str
) -> dict[str, Tensor]:
    """Take three steps on a small tensor of this variant, the second with a bad gradient."""
    rows = _ROWS[device.type]
    for shape in ((rows, columns), (rows * columns,)):  # the second, if it is a vector's variant
        param = torch.zeros(shape, dtype=variant.weight_dtype, device=device)
        param.grad = torch.empty_like(param)
        rule = algorithm.rule(shape, group, {})
        state = convert_state({}, rule.state, param, algorithm.packing, copy=False)
        info = ParamInfo(
            param, state, Shard(shape, shape), rule, 1, True, param.new_zeros(2, dtype=torch.float32)
        )
        if variant_of(info) == variant._replace(channels_last=(False, False), aligned=False):
            break
    if backend == "triton" and any(variant.channels_last):
        # The same elements as a convolution. Its own rule would depend on settings such as CAME's factoring.
        info.param, grad = (
            torch.empty(
                (rows, columns // 4, 2, 2),
                dtype=variant.weight_dtype,
                device=device,
                memory_format=torch.channels_last if is_channels_last else torch.contiguous_format,
            )
            for is_channels_last in variant.channels_last
        )
        info.param.grad = grad
    generator = torch.Generator("cpu").manual_seed(0)
    random = torch.randn(4, rows * columns, generator=generator, dtype=torch.float32, device="cpu")
    random[2, -1] = float("nan")
    start, *grads = (values.view(info.param.shape).to(device, variant.weight_dtype) for values in random)
    info.param.copy_(start)

    settings = SettingsReader(algorithm, algorithm.name).settings_of(group)
    assign_backend(info, backend, algorithm)
    bucket, skipped = Bucket(algorithm, [info]), []
    for step, grad in enumerate(grads):
        bucket.step([info.grad.copy_(grad).data_ptr()], [step], [settings], [_LR])
        skipped.append(info.outcome[0].clone())
    plain = {name: StateSpec(spec.shape) for name, spec in rule.state.items()}
    results = convert_state(state, plain, param, Packing(), copy=False)
    del results["step"]
    moved = (info.param.float() - start.float()).flatten()
    return {"the weights": moved, "bad gradients": torch.stack(skipped), **results}
