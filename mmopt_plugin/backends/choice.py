"""Which back end steps a weight, and why. Numba and our Triton kernels load on first use."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from mmopt_plugin.backends.rule import Rule
from mmopt_plugin.state.sharding import local

BACKENDS = ("auto", "reference", "cpu", "triton")
BY_DEVICE = {"cpu": "cpu", "cuda": "triton"}
OLDEST_TRITON = (3, 4)
_FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_CURES = {
    "cpu": "Numba cannot be imported ({}). To get the kernels, run: pip install numba",
    "triton": "Triton cannot be imported ({}). To get the kernels, install torch 2.8 or later, which "
    "brings a new enough Triton on Linux. On Windows, also install the version of the package "
    "triton-windows that goes with your torch",
}


def load(backend: str) -> ModuleType:
    """Import a back end's module.

    It has ``variant_of``, ``describe`` and ``Batch``; if fused, also ``runs_on`` and ``unsupported``.
    """
    if backend == "triton":
        version = importlib.import_module("triton").__version__
        if tuple(int(part) for part in version.split(".")[:2]) < OLDEST_TRITON:
            oldest = ".".join(map(str, OLDEST_TRITON))
            raise ImportError(f"the kernels need Triton {oldest} or later, and this is {version}")
    return importlib.import_module(f"{__package__}.{backend}.batch")


@functools.cache
def import_failure(backend: str) -> str | None:
    try:
        load(backend)
    except ImportError as error:
        return _CURES[backend].format(error)
    return None


def choose(requested: str, rule: Rule, weight: Tensor, grad: Tensor | None) -> tuple[str, str | None]:
    """Choose the back end for one local weight, and give the reason if that is the reference unasked."""
    if requested == "reference":
        return requested, None
    backend = BY_DEVICE.get(weight.device.type) if requested == "auto" else requested
    if backend is None:
        return "reference", f"there are no fused kernels for {weight.device.type} devices"
    if failure := import_failure(backend):
        if requested != "auto":
            raise RuntimeError(f"backend={requested!r} cannot run: {failure}.")
        return "reference", failure
    module = load(backend)
    if not module.runs_on(weight.device):
        if requested == "auto":
            return (
                "reference",
                "TRITON_INTERPRET is set, and the interpreter only takes CPU tensors. Unset it",
            )
        raise RuntimeError(f"backend={requested!r} cannot step weights on the device '{weight.device}'.")
    reason = _uncovered(rule, weight, grad) or module.unsupported(rule, weight)
    return ("reference", reason) if reason else (backend, None)


def _uncovered(rule: Rule, weight: Tensor, grad: Tensor | None) -> str | None:
    if rule.kernel is None:
        return rule.unfused_because
    if weight.dtype not in _FUSED_DTYPES:
        return f"the kernels do not take {weight.dtype}, only fp32, bf16 and fp16"
    if grad is not None and (grad.dtype, grad.device) != (weight.dtype, weight.device):
        return "the gradient's dtype or device is not the weight's"
    for tensor in (weight,) if grad is None else (weight, local(grad)):
        has_channels = tensor.dim() > 1 + rule.row_dims
        if not (tensor.is_contiguous() or (has_channels and tensor.movedim(1, -1).is_contiguous())):
            return "the weight or its gradient is neither contiguous nor channels_last"
        is_lazy = tensor.is_neg() or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if is_lazy or (tensor.numel() and not tensor.data_ptr()):
            return "the weight or its gradient is a tensor subclass or a lazy view"
    return None
