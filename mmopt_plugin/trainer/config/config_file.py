"""Reads a config file as people write and save it. mmengine does the reading, so its whole syntax works."""

from __future__ import annotations

import ast
import collections
import contextlib
import importlib
import io
import os
import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from mmengine import Config

from mmopt_plugin.building.values import DELETE_KEY, as_bool, as_dict
from mmopt_plugin.errors import ConfigError, reject_unknown
from mmopt_plugin.log import warn
from mmopt_plugin.patches import reading_configs
from mmopt_plugin.trainer.config import limits
from mmopt_plugin.trainer.config.keys import TextTypes, apply_overrides, lift_train_section, text_types
from mmopt_plugin.trainer.config.spelling import settle
from mmopt_plugin.trainer.config.syntax import parse_json, parse_yaml
from mmopt_plugin.trainer.config.text_encoding import read_text

_SUFFIXES = (".py", ".yaml", ".yml", ".json")
_CODING_LINE = re.compile(rb"(?:.*\n)??[ \t]*#\W*(?:en)?coding[:=][ \t]*([-\w.]+)")
_PATH_KEY = re.compile(r"(\w+_)?root|(work|cache)_dir|load_(transformer_)?from")


def read_config(
    path: str | os.PathLike[str],
    overrides: dict[str, Any] | None = None,
    text_type_of: TextTypes = lambda _: None,
) -> Config:
    """Read a Python, YAML or JSON config, apply dotted ``overrides`` and import its ``custom_imports``.

    Keys under ``train``, where Sana keeps them, come out at the top. Any mistake is a ``ConfigError``.
    ``text_type_of`` says which of the trainer's keys take text, which stays as it was typed.
    """
    filename = os.path.expanduser(path)
    _check_exists(filename)
    with reading_configs(_Inheritance().read, _load, _open), _naming_the_file(filename):
        assigned = _check_file(filename)
        config = Config.fromfile(_with_lower_suffix(filename), import_custom_modules=False)
        limits.check_contents(config._cfg_dict)
        lift_train_section(config._cfg_dict, assigned)  # for the pure-Python style
    text_type_of = text_types(config, text_type_of)
    settle(config._cfg_dict, text_type_of)
    apply_overrides(config, overrides or {}, text_type_of)
    for node in limits.walk(config._cfg_dict):
        if isinstance(node, dict):
            dict.pop(node, DELETE_KEY, None)
    _import_custom_modules(config.get("custom_imports"))
    return config


class _FileError(ConfigError):
    """Already says which file."""


@contextlib.contextmanager
def _naming_the_file(filename: str) -> Iterator[None]:
    try:
        yield
    except _FileError:
        raise
    except ConfigError as error:
        raise _FileError(f"{filename}: {error}") from error
    except RecursionError as error:
        raise _FileError(str(limits.NESTING.error(filename))) from error
    except SyntaxError as error:
        line = f" ({error.text.strip()!r})" if error.text else ""
        raise _FileError(f"{filename}: line {error.lineno}{line}: {error.msg}.") from error
    except Exception as error:  # a Python config is a program, and can raise anything
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename.endswith(filename)]
        line = f" line {frames[-1].lineno}:" if frames else ""
        raise _FileError(f"{filename}:{line} {type(error).__name__}: {error}") from error


class _Inheritance:
    """Follows mmengine through one config and its bases."""

    def __init__(self) -> None:
        self._open_files: list[str] = []
        self._count = 0

    def read(self, mmengine_read: Callable[..., Any], filename: str, *args: Any, **kwargs: Any) -> Any:
        if os.path.realpath(filename) in self._open_files:
            raise ConfigError(f"_base_ goes in a circle, back to {filename}.")
        self._count += 1
        limits.CONFIG_FILES.check(self._count, "its _base_")
        _check_exists(filename)  # here, so that the message names the file that asks for it
        self._open_files.append(os.path.realpath(filename))
        with _naming_the_file(filename):
            assigned = _check_file(filename)
            settings, *rest = mmengine_read(_with_lower_suffix(filename), *args, **kwargs)
            limits.check_contents(settings)
            lift_train_section(settings, assigned)
        self._open_files.pop()
        return settings, *rest


def _load(filename: str) -> dict[str, Any]:
    """A YAML or JSON file, from the UTF-8 copy in which mmengine has filled in its ``{{...}}``."""
    text = Path(filename).read_text(encoding="utf-8-sig")
    settings = parse_json(text) if filename.endswith(".json") else parse_yaml(text)
    if settings is None:
        raise ConfigError("it is empty.")
    limits.check_contents(settings)
    if not isinstance(settings, dict):
        raise ConfigError(f"it must hold keys and their values, not {str(settings)[:60]!r}.")
    for key in settings:
        if not isinstance(key, str):
            raise ConfigError(f"the key {key!r} must be a name.")
    settings.pop("$schema", None)  # for the editor
    lift_train_section(settings, set(settings))
    return settings


def _open(filename: str, mode: str = "r", **kwargs: Any) -> IO[Any]:
    if mode == "r":
        return io.StringIO(_read(_on_disk(filename)))
    # mmengine's copies are UTF-8. The byte-order mark overrules any "# coding:" line in them.
    return open(filename, mode, **{**kwargs, "encoding": "utf-8-sig"})


def _read(path: Path) -> str:
    with path.open("rb") as file:
        declared = _CODING_LINE.match(file.read(1000))
    encoding = declared[1].decode() if declared else None
    return read_text(path, limits.CONFIG_SIZE, encoding, "a first line such as '# coding: gbk'")


def _with_lower_suffix(filename: str) -> str:
    """mmengine knows ``.yaml`` but not ``.YAML``. ``_on_disk`` finds the file again."""
    stem, suffix = os.path.splitext(filename)
    alias = stem + suffix.lower()
    if alias != filename and os.path.exists(alias) and not os.path.samefile(alias, filename):
        raise ConfigError(f"its name differs from {alias} only in letter case. Rename one.")
    return alias


def _on_disk(filename: str) -> Path:
    path = Path(filename)
    spellings = (path.suffix, path.suffix.upper(), path.suffix.title())
    return next((found for suffix in spellings if (found := path.with_suffix(suffix)).exists()), path)


def _check_exists(filename: str) -> None:
    if not (path := _on_disk(filename)).is_file():
        fault = "is a folder" if path.is_dir() else "does not exist"
        raise ConfigError(f"The config file {filename} {fault}.")


def _check_file(filename: str) -> set[str]:
    """Refuse what mmengine would misread. Returns the names that a Python config sets itself."""
    path = _on_disk(filename)
    if path.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"a config's name must end in {', '.join(_SUFFIXES)}.")
    module = ast.parse(source := _read(path) if path.suffix.lower() == ".py" else "")
    for node in ast.walk(module):
        for key, value in _named_values(node):
            is_number = isinstance(value, ast.Constant) and type(value.value) is int
            typed = ast.get_source_segment(source, value) if is_number and _PATH_KEY.fullmatch(key) else None
            if typed and typed != ast.unparse(value):  # 2024_05_01 would be the folder 20240501
                raise ConfigError(f"line {value.lineno}: {key} is a path, so put {typed} in quotes.")
        if isinstance(node, ast.Dict):
            counts = collections.Counter(ast.unparse(key) for key in node.keys if key is not None)
            if twice := next((key for key, count in counts.items() if count > 1), None):
                raise ConfigError(f"line {node.lineno}: the key {twice} is given twice. Keep one.")
    targets = [target for s in module.body if isinstance(s, ast.Assign) for target in s.targets]
    return {target.id for target in targets if isinstance(target, ast.Name)}


def _named_values(node: ast.AST) -> list[tuple[str, ast.expr]]:
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return [(str(key.value), value) for key, value in pairs if isinstance(key, ast.Constant)]
    if isinstance(node, ast.Assign):
        return [(ast.unparse(target).rpartition(".")[2], node.value) for target in node.targets]
    return [(node.arg or "", node.value)] if isinstance(node, ast.keyword) else []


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
