"""Private. Lists every change that we make to another library, each with the feature that needs it.

None is there to catch a mistake or to reword an error. Besides the functions below, these stay beside the
code that they serve.

The optimizers:

- The handlers of SIGINT and SIGTERM during a step, in ``engine/signals.py``. Half a step cannot be resumed.
- A fork hook, in ``backends/cpu/threads.py``. A child has none of its parent's threads.
- A Numba function's ``_cache``, in ``backends/cpu/disk_cache.py``. Numba's own would load a damaged file.
- ``add_param_group`` of another project's optimizer while it is built, in ``building/optimizer_spec.py``.
  torch's takes half a minute for 10,000 groups.
- ``state_dict`` and ``load_state_dict`` of an optimizer that runs no hooks, such as bitsandbytes', in
  ``building/named_state.py``. State is loaded by its weights' names, and Sana's group names must survive.
- DDP's reducer, in ``building/ddp.py``. It is rebuilt when weights are frozen or unfrozen after the wrapping.
  torch's hook for new submodules tells us of each DDP, and mmcv's ``train_step`` is wrapped to check.

In a Runner:

- Its list of hooks, in ``openmmlab/runner_auto_lr.py``, so that one hook can register another.
- ``runner.save_checkpoint`` and ``CheckpointHook.file_backend``, by ``SafeResumeHook``. mmengine writes a
  checkpoint in place, removes the older one first, and calls no hook on all ranks for ZeRO to gather in.
- ``runner.train_loop.run_iter``, in ``openmmlab/checkpoints/position.py``, when a run resumes within an
  epoch. The loop can only start at batch 0.
- torch's safe globals while a checkpoint loads, in ``openmmlab/checkpoints/safe_load.py``. To take ours
  out again, they are cleared and the user's are put back.

In our command:

- ``open``, ``is_installed`` and ``get_installed_path`` in mmengine's config module while a config is read, in
  ``trainer/config/inheritance.py``. They know only UTF-8, and need ``pkg_resources``.
- ``sys.stdout`` and ``sys.stderr``, in ``trainer/process/terminal.py``. A broken pipe would cost the
  checkpoint.
- The handlers of the signals that stop a run, and a fork hook that spares its data workers, in
  ``trainer/process/stopping.py``.
- Pillow's limits on a picture's size, in ``trainer/data/image_decoding.py``. They refuse ordinary pictures.
- A text encoder's ``forward``, in ``trainer/tasks/encoding.py``, while captions are encoded.
- ``MLFLOW_ALLOW_FILE_STORE`` in the environment, in ``trainer/loop/visualizer.py``. Without it, MLflow
  refuses the folder that mmengine gives it.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Collection
from typing import Any

from mmopt_plugin.building.hosts import AUTO_REGISTERED


def free_names(registry: Any, ours: Collection[str]) -> None:
    """Move what mmengine has registered under one of our names to a prefixed name, for the process.

    Otherwise ``type="Lion"`` would change its meaning with what else is installed.
    """
    entries = registry.module_dict
    # mmengine.optim fails to import if it finds "Lion" taken, whether by us or by the user.
    too_early = () if "mmengine.optim" in sys.modules else entries.keys() & ours
    users_own = {name: entries.pop(name) for name in too_early}
    try:
        builder = importlib.import_module("mmengine.optim.optimizer.builder")
        for package, (prefix, list_name) in AUTO_REGISTERED.items():
            for name in getattr(builder, list_name, ()):
                if name in ours and getattr(entries.get(name), "__module__", "").startswith(package):
                    entries.setdefault(prefix + name, entries.pop(name))
    finally:
        entries.update(users_own)


def load_checkpoints_with(loader: Callable[..., Any]) -> None:
    """Replace mmengine's loader, which fails on torch 2.6 and later, once a ``SafeResumeHook`` exists."""
    from mmengine.runner import CheckpointLoader  # slow to import, and only a Runner needs it

    CheckpointLoader.register_scheme(prefixes="", loader=loader, force=True)
