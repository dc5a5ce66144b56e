"""What mmengine's checkpoint lacks for a run that was stopped anywhere.

That is its batch, its random state, and the gradients of an unfinished accumulation.
"""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_gather_object, all_reduce, get_dist_info, is_main_process
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mmopt_plugin.building.model_walk import unwrap
from mmopt_plugin.openmmlab.optim_wrapper import weights_of, wrappers_of

POSITION = "mmopt_position"  # its key in the meta of a checkpoint that a signal asked for
EPOCH_SHARE = "mmopt_epoch_share"  # in the meta of any
ACCUMULATED = "mmopt_accumulated"  # its key in the state of each wrapper


def gather_position(next_batch: int) -> dict[str, Any]:
    """Return the place in the epoch, and each rank's random state. Every process calls this together."""
    name, key, *rest = np.random.get_state()
    states: dict[str, Any] = {"python": random.getstate(), "numpy": (name, np.asarray(key).tolist(), *rest)}
    states["torch"] = torch.get_rng_state()
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    return {"batch": next_batch, "randomness": all_gather_object(states)}


def restore_randomness(position: dict[str, Any]) -> None:
    """Give this rank its saved random state, unless the number of ranks has changed."""
    rank, world_size = get_dist_info()
    if world_size == len(position["randomness"]):
        states = position["randomness"][rank]
        random.setstate(states["python"])
        np.random.set_state(states["numpy"])
        torch.set_rng_state(states["torch"].cpu())
        if "cuda" in states and torch.cuda.is_available():
            torch.cuda.set_rng_state(states["cuda"].cpu())


def skip_trained_batches(runner: Any, count: int) -> None:
    """Make a loop by epochs skip this epoch's first batches. A loop by iterations does so by itself."""
    loop = runner.train_loop
    if not count or not hasattr(loop, "run_epoch"):
        return
    runner.logger.info(f"Skipping the {count:,} batches of this epoch that are trained.")
    run_iter, epoch = loop.run_iter, runner.epoch

    def run_unless_trained(index: int, data_batch: Any) -> None:
        if index >= count or runner.epoch != epoch:
            run_iter(index, data_batch)

    loop.run_iter = run_unless_trained


def trained_share(checkpoint: dict[str, Any]) -> float:
    """Return how much of the checkpoint's epoch is trained, for a loop by epochs."""
    meta, info = checkpoint["meta"], checkpoint.get("message_hub", {}).get("runtime_info", {})
    if EPOCH_SHARE in meta:
        return meta[EPOCH_SHARE]
    if not (info.get("max_iters") and info.get("max_epochs") and meta.keys() >= {"iter", "epoch"}):
        return 0.0
    # It was written without our hook. Its counts tell, unless its epochs have differed in length.
    share = meta["iter"] * info["max_epochs"] / info["max_iters"] - meta["epoch"]
    return share if 0 < share <= 1 and info.get("epoch") == meta["epoch"] else 0.0


@torch.no_grad()
def gather_accumulated(runner: Any) -> dict[str, Any]:
    """Return the gradients of each wrapper that is between two updates. Every process calls this together."""
    model = getattr(runner.model, "_orig_mod", runner.model)
    if runner.world_size > 1 and not isinstance(model, DistributedDataParallel):  # its weights may be shards
        return {}
    accumulated = {}
    for name, wrapper in wrappers_of(runner).items():
        if wrapper.should_update():
            continue
        weights, gradients = _named_weights(runner, wrapper), {}
        used = all_gather_object([key for key, weight in weights.items() if weight.grad is not None])
        for key in sorted(set().union(*used)):
            own = weights[key].grad
            gradient = torch.zeros_like(weights[key]) if own is None else own.clone()
            if runner.world_size > 1:  # as DDP would have at the update
                all_reduce(gradient := gradient.to_dense().contiguous(), op="mean")
            if is_main_process():
                gradients[key] = gradient.cpu()
        accumulated[name] = dict(progress=_progress(wrapper), gradients=gradients)
    return accumulated


def restore_accumulated(runner: Any, accumulated: Mapping[str, Any]) -> None:
    """Give the weights the gradients that :func:`gather_accumulated` has saved."""
    for name, wrapper in wrappers_of(runner).items():
        # Under another accumulative_counts, they belong to no update.
        if name in accumulated and accumulated[name]["progress"] == _progress(wrapper):
            gradients = accumulated[name]["gradients"]
            for key, weight in _named_weights(runner, wrapper).items():
                if key in gradients:  # also of a frozen weight, which a hook may be about to unfreeze
                    gradient = gradients[key].to(weight)
                    weight.grad = gradient if gradient.is_sparse else torch.empty_like(weight).copy_(gradient)


def _progress(wrapper: Any) -> tuple[int, int]:
    return wrapper.inner_count % wrapper._accumulative_counts, wrapper._accumulative_counts


def _named_weights(runner: Any, wrapper: Any) -> dict[str, Tensor]:
    own = set(weights_of(wrapper.optimizer))
    return {name: weight for name, weight in unwrap(runner.model).named_parameters() if weight in own}
