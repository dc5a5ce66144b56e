"""Times what happens before the first step: importing the plugin, and building groups for many tensors."""

from __future__ import annotations

import contextlib
import importlib
import logging
import time

import torch
from torch import nn

PARAMWISE_CFG = dict(
    bias_decay_mult=0,
    norm_decay_mult=0,
    custom_keys={f"{block}.0.": dict(lr_mult=0.5) for block in range(20)},
)


class Block(nn.Sequential):
    """Four tensors."""

    zero_weight_decay = "1.weight"

    def __init__(self) -> None:
        super().__init__(nn.Linear(4, 4), nn.LayerNorm(4))


def main() -> None:
    for host in ("mmengine.optim", "mmcv.runner"):
        with contextlib.suppress(ImportError):
            importlib.import_module(host)
    start = time.perf_counter()
    import mmopt_plugin

    print(f"import mmopt_plugin, after its hosts: {time.perf_counter() - start:.2f} s")

    logging.getLogger("mmopt_plugin").setLevel(logging.WARNING)
    torch.optim.SGD(Block().parameters())  # the first optimizer of a process imports torch._dynamo
    models = {count: nn.Sequential(*(Block() for _ in range(count // 4))) for count in (10_000, 20_000)}
    for constructor in ("MyOptimizerConstructor", "ParamwiseConstructor"):
        for name in ("AdamW", "CAME8BitWrapper"):
            cfg = dict(
                type=name, lr=1e-4, weight_decay=0.1, constructor=constructor, paramwise_cfg=PARAMWISE_CFG
            )
            for count, model in models.items():
                start = time.perf_counter()
                mmopt_plugin.build_optimizer(model, cfg)
                print(f"{constructor:<23} {name:<16} {count:,} tensors: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
