"""What mmengine's checkpoint lacks for a run that was stopped anywhere: its batch, and its random state."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_gather_object, get_dist_info

POSITION = "mmopt_position"  # its key in the meta of a checkpoint that a signal asked for
EPOCH_SHARE = "mmopt_epoch_share"  # in the meta of any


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
