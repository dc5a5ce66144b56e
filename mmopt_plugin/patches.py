"""Private. Every change that we make to another library, each with the feature that needs it.

None is there to catch a mistake or to reword an error. Besides the functions below, these stay beside the
code that they serve, since each changes one object, or lasts for one step:

- ``runner.save_checkpoint`` and ``CheckpointHook.file_backend``, by ``SafeResumeHook``. mmengine writes a
  checkpoint in place, removes the older one first, and calls no hook on all ranks for ZeRO to gather in.
- ``runner.train_loop.run_iter``, when a run resumes within an epoch. The loop can only start at batch 0.
- ``state_dict`` and ``load_state_dict`` of an optimizer that runs no hooks, such as bitsandbytes', in
  ``building/named_state.py``. State is loaded by its weights' names, and Sana's group names must survive.
- The handlers of SIGINT and SIGTERM during a step, in ``engine/signals.py``. Half a step cannot be resumed.
- ``sys.stdout`` and ``sys.stderr`` during our command, in ``safety/terminal.py``. A broken pipe would cost
  the checkpoint.
- A Numba function's ``_cache``, in ``backends/cpu``. Numba's own cache would load a damaged file.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch.optim import Optimizer

from mmopt_plugin.errors import ConfigError

# The packages whose optimizers mmengine registers unasked: our prefix for them, and mmengine's list.
AUTO_REGISTERED = {
    "lion_pytorch": ("lion_pytorch_", "LION_OPTIMIZERS"),
    "bitsandbytes": ("bnb_", "BITSANDBYTES_OPTIMIZERS"),
}


def free_names(registry: Any, ours: Collection[str]) -> None:
    """For the process: moves what mmengine has registered under one of our names to a prefixed name.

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
    """For the process, once a ``SafeResumeHook`` exists: mmengine's loader fails on torch 2.6 and later."""
    from mmengine.runner import CheckpointLoader  # slow to import, and only a Runner needs it

    CheckpointLoader.register_scheme(prefixes="", loader=loader, force=True)


def allow_pictures_of(pixels: int) -> None:
    """For the process, once the trainer reads pictures: Pillow's limits refuse ordinary ones.

    Those are a 200-megapixel photograph, and a PNG with a megabyte of an editor's history in XMP.
    """
    from PIL import Image, PngImagePlugin

    Image.MAX_IMAGE_PIXELS = pixels
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # its limit for all text together


@contextlib.contextmanager
def reading_configs(
    read_file: Callable[..., Any], load: Callable[[str], dict[str, Any]], open_file: Callable[..., Any]
) -> Iterator[None]:
    """While our command reads a config: mmengine has no hook for the files that a config inherits from.

    Args:
        read_file: is called for each file, with mmengine's own reader and that reader's arguments. It
            lifts Sana's ``train`` section before the file is merged with those that inherit from it.
        load: parses YAML and JSON, where mmengine reads ``1e-4`` as text and refuses comments.
        open_file: stands in for ``open``, with which mmengine reads only UTF-8 without a byte-order mark.
    """
    from unittest import mock  # undoes each patch, and fails at once if mmengine has lost the name

    from mmengine.config import config as module

    mmengine_read, python_bases = module.Config._file2dict, module.Config._get_base_files

    def base_files(filename: str) -> list[str]:
        bases = python_bases(filename) if filename.endswith(".py") else load(filename).get("_base_", [])
        return bases if isinstance(bases, list) else [bases]

    with (
        mock.patch.multiple(
            module.Config,
            _file2dict=staticmethod(lambda *args, **kwargs: read_file(mmengine_read, *args, **kwargs)),
            _get_base_files=staticmethod(base_files),
        ),
        mock.patch.multiple(
            module,
            load=load,
            open=open_file,
            check_file_exist=lambda filename: None,  # it would not find c.YAML, which we pass as c.yaml
            is_installed=_package_folder,
            get_installed_path=_package_folder,
        ),
    ):
        yield


def _package_folder(package: str) -> str:
    """For ``mmdet::`` bases. mmengine asks ``pkg_resources``, which current setuptools lacks."""
    from mmengine.config.utils import MODULE2PACKAGE

    module = next((module for module, name in MODULE2PACKAGE.items() if name == package), package)
    spec = importlib.util.find_spec(module)
    if spec is None or not spec.submodule_search_locations:
        raise ConfigError(f"it inherits from the package {package}, which is not installed.")
    return next(iter(spec.submodule_search_locations))


def build_in_linear_time(cls: Any, groups: list[dict[str, Any]], arguments: dict[str, Any]) -> Optimizer:
    """During one optimizer's ``__init__``: hides the earlier groups from ``add_param_group``.

    torch searches them all for duplicates at each new one. With a group for each of 10,000 parameters, that
    takes half a minute, although ours are known to be disjoint.
    """
    optimizer = cls.__new__(cls)

    def add_param_group(group: dict[str, Any]) -> None:
        earlier, optimizer.param_groups = optimizer.param_groups, []
        cls.add_param_group(optimizer, group)
        earlier.extend(optimizer.param_groups)
        optimizer.param_groups = earlier

    optimizer.add_param_group = add_param_group
    optimizer.__init__(groups, **arguments)
    del optimizer.add_param_group
    return optimizer
