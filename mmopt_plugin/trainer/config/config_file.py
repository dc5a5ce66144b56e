"""Reads a config as the command does: its files, then ``--cfg-options``, then its ``custom_imports``."""

from __future__ import annotations

import importlib
import os
from typing import Any

from mmengine import Config

from mmopt_plugin.errors import ConfigError, reject_unknown
from mmopt_plugin.log import warn
from mmopt_plugin.trainer.config import limits
from mmopt_plugin.trainer.config.inheritance import read_with_bases
from mmopt_plugin.trainer.config.keys import TextTypes, apply_overrides, text_types
from mmopt_plugin.trainer.config.syntax import settle
from mmopt_plugin.values.readers import DELETE_KEY, as_bool, as_dict


def read_config(
    path: str | os.PathLike[str],
    overrides: dict[str, Any] | None = None,
    text_type_of: TextTypes = lambda _: None,
) -> Config:
    """Read a Python, YAML or JSON config, apply dotted ``overrides`` and import its ``custom_imports``.

    Keys under ``train``, where Sana keeps them, come out at the top. Any mistake is a ``ConfigError``.
    ``text_type_of`` says which of the trainer's keys take text, which stays as it was typed.
    """
    config = read_with_bases(os.path.expanduser(path))
    text_type_of = text_types(config, text_type_of)
    settle(config._cfg_dict, text_type_of)
    apply_overrides(config, overrides or {}, text_type_of)
    for node in limits.walk(config._cfg_dict):
        if isinstance(node, dict):
            dict.pop(node, DELETE_KEY, None)
    _import_custom_modules(config.get("custom_imports"))
    return config


def _import_custom_modules(custom_imports: Any) -> None:
    settings = as_dict("custom_imports (as in dict(imports=['mmopt_plugin']))", custom_imports)
    reject_unknown("custom_imports", settings, ("imports", "allow_failed_imports"))
    names = settings.get("imports") or []
    may_fail = as_bool("custom_imports.allow_failed_imports", settings.get("allow_failed_imports", False))
    for name in names if isinstance(names, list | tuple) else [names]:
        try:
            importlib.import_module(str(name))
        except (ImportError, TypeError, ValueError) as error:
            message = f"custom_imports: cannot import {name!r} ({error}). Is it installed, or on PYTHONPATH?"
            if not may_fail:
                raise ConfigError(message) from error
            warn(message)
