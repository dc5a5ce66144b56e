"""Every CPU operator of torch, registered for CUDA too. It runs on CPU views of the device's memory."""

import torch
from torch import Tensor

from support.simulated_cuda.memory import library
from support.simulated_cuda.waiting import downloads, wait

_aten, _host = torch.ops.aten, torch.ops.sim.host.default
_registrations = torch.library.Library("aten", "IMPL")  # they last as long as this object
_METADATA_ONLY = {"set_", "resize_", "is_set_to"}  # these and views touch no element
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_BATCHED_PRODUCTS = {"bmm", "baddbmm"}
_16_BITS = ({torch.bfloat16}, {torch.float16})
_COMPOSITE = {"convolution", "convolution_backward", "native_group_norm"}  # they would look for cuDNN


def install():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        base, _, overload = name.removeprefix("aten::").partition(".")
        is_missing = name.startswith("aten::") and not has_kernel(name, "CUDA")
        if is_missing and (has_kernel(name, "CPU") or base in _COMPOSITE):
            op = getattr(getattr(_aten, base), overload or "default")
            is_view = any(r.alias_info and not r.alias_info.is_write for r in op._schema.returns)
            _registrations.impl(op, _as_on_cpu(op) if is_view or base in _METADATA_ONLY else _Op(op), "CUDA")
    _registrations.impl("copy_", _copy, "CUDA")
    _registrations.impl("record_stream", lambda *_: None, "CUDA")
    _registrations.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")


def _copy(target, source, non_blocking=False):
    source = source if isinstance(source, Tensor) else torch.tensor(source)
    there, here = (_host(t) if t.is_cuda else t for t in (target, source))
    if target.is_cuda != source.is_cuda and not non_blocking and target.numel():
        wait("upload" if target.is_cuda else "download")
    if target.is_cpu and non_blocking and target.is_pinned():
        downloads.append((target.detach(), here.clone()))
    else:
        there.copy_(here)
    return target


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Fused, as on a card: it keeps no matrix of scores."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = q.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -torch.inf)
    fused = _aten._scaled_dot_product_flash_attention_for_cpu
    return fused(q, k, v, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _as_on_cpu(op):
    def run(first, *args, **kwargs):
        with torch.cuda.device(first.device):
            return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), first, *args, **kwargs)

    return run


class _Op:
    """An operator that touches elements."""

    def __init__(self, op):
        arguments = op._schema.arguments
        self.op, self.name = op, op._schema.name.removeprefix("aten::")
        self.keys = [a.name for a in arguments]
        self.written = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
        self.tensors = [i for i, a in enumerate(arguments) if str(a.type) == "Tensor" and not a.kwarg_only]
        is_fill = self.name in ("fill_", "masked_fill_", "index_fill_")
        self.takes_cpu_scalars = torch.Tag.pointwise in op.tags or is_fill

    def __call__(self, *args, **kwargs):
        devices, originals = set(), {}
        args = [self._to_host(key, x, devices, originals) for key, x in zip(self.keys, args, strict=False)]
        kwargs = {key: self._to_host(key, x, devices, originals) for key, x in kwargs.items()}
        if len(devices) > 1:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found {devices} in {self.op}"
            )
        if self.name in _WAITING:
            wait(self.name)
        # A number that torch had wrapped in a tensor reaches Python as a number, and needs another overload.
        has_number = any(isinstance(args[i], (int, float)) for i in self.tensors)
        with torch._C._DisableAutocast():
            if self.name in _BATCHED_PRODUCTS and {x.dtype for x in args} in _16_BITS:
                result = self._in_fp32(*args, **kwargs)
            else:
                result = (self.op.overloadpacket if has_number else self.op)(*args, **kwargs)
            return _to_device(result, devices, originals)

    def _in_fp32(self, *args, out=None, **kwargs):
        """As tensor cores do. A CPU without 16-bit instructions would take minutes over a large matrix."""
        result = self.op.overloadpacket(*(x.float() for x in args), **kwargs).to(args[0].dtype)
        return result if out is None else out.resize_(result.shape).copy_(result)

    def _to_host(self, key, x, devices, originals):
        if isinstance(x, (list, tuple)):
            return [self._to_host(key, item, devices, originals) for item in x]
        if isinstance(x, torch.Generator):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if isinstance(x, torch.device):
            devices.add(torch.device("cuda", library.sim_get_device() if x.index is None else x.index))
            return torch.device("cpu")
        if not isinstance(x, Tensor):
            return x
        is_index = self.name in _INDEXING and key == "indices"
        if is_index and (x.is_cpu or x.dtype == torch.bool):
            wait("index")
        if x.is_cuda:
            devices.add(x.device)
            will_grow = key in self.written and not x.numel()
            view = torch.empty(x.shape, dtype=x.dtype) if will_grow else _host(x)
            originals[id(view)] = x, view
            return view
        is_scalar = x.dim() == 0 and (
            self.name in _INDEXING or (self.takes_cpu_scalars and key not in self.written)
        )
        if not (is_index or is_scalar):
            devices.add(x.device)
        return x


def _to_device(x, devices, originals):
    if isinstance(x, (list, tuple)):
        return type(x)(_to_device(item, devices, originals) for item in x)
    if not isinstance(x, Tensor):
        return x
    if id(x) in originals:
        result = originals[id(x)][0]
        if result.data_ptr() == x.data_ptr() and result.shape == x.shape:
            return result
        result.resize_(x.shape)
    else:
        result = torch.empty_like(x, device=next(iter(devices)))
    _host(result).copy_(x)
    return result
