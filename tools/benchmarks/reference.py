"""What a step costs without kernels: its time, its torch operations, and the peak of its temporaries."""

from __future__ import annotations

import argparse
import itertools
import weakref
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mmopt_plugin.check import timing
from mmopt_plugin.optimizers import OPTIMIZERS
from tools.benchmarks.common import DTYPES, a_group_each, header, milliseconds, ratio, row
from tools.model_shapes import shapes_of

_ORIGINAL_OF = {"CAMEWrapper": "came-pytorch", "CAME8BitWrapper": "came-pytorch", "Lion": "lion-pytorch"}


class Cost(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations = self.computations = self.peak = 0  # computations are the operations but views
        self._alive: dict[int, int] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        self.operations += operator.namespace == "aten" and "detach" not in operator.__name__
        self.computations += operator.namespace == "aten" and not operator.is_view
        is_fresh = not operator.is_view and not operator._schema.is_mutable
        if is_fresh and torch.is_tensor(result):
            storage = result.untyped_storage()
            self._alive[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self._alive.pop, id(storage))
            self.peak = max(self.peak, sum(self._alive.values()))
        return result


def cost(cls: Any, dtype: torch.dtype = torch.float32, **settings: Any) -> Cost:
    """Count the operations and memory of the second step on four PixArt blocks, on meta tensors."""
    params = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes_of("pixart", blocks=4)]
    optimizer = cls(a_group_each(params), lr=1e-4, **settings)
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer.step()
    with Cost() as measured:
        optimizer.step()
    return measured


def against_originals(args: argparse.Namespace) -> None:
    """The reference path beside the packages whose equations it computes."""
    import came_pytorch
    import lion_pytorch

    classes: dict[str, Any] = {"came-pytorch": came_pytorch.CAME, "lion-pytorch": lion_pytorch.Lion}
    classes |= {name: partial(OPTIMIZERS[name], backend="reference") for name in _ORIGINAL_OF}  # type: ignore[call-arg]
    weights = {key: timing.make_weights(shapes_of("pixart", 4), DTYPES[key], "cpu") for key in DTYPES}
    steps, costs, baselines = {}, {}, {}
    for name, key in itertools.product(classes, DTYPES):
        steps[title := f"{name}, {key}"] = classes[name](a_group_each(weights[key]), lr=1e-6).step
        costs[title] = cost(classes[name], DTYPES[key])
        baselines[title] = f"{_ORIGINAL_OF.get(name, name) if key == 'fp32' else name}, fp32"
    times = timing.interleave(steps, args.rounds, "cpu")

    title = "Four PixArt blocks. An fp32 row is set against its original, a bf16 row against its own fp32."
    header(title, "optimizer", "ms", "time", "operations", "temporaries, MB")
    for own, base in baselines.items():
        operations = f"{costs[own].operations / costs[base].operations:.2f}×"
        row(
            own, milliseconds(times[own]), ratio(times, own, base), operations, f"{costs[own].peak / 1e6:.0f}"
        )
