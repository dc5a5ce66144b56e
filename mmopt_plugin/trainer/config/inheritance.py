"""Reads a config file and those that it inherits from, in mmengine's syntax.

``Config.fromfile`` lets nobody see the single files, which we must decode, parse, limit and rearrange before
they are merged. So this module goes through the bases, and mmengine fills in each ``{{...}}`` and merges.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import importlib.util
import io
import os
import re
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import IO, Any

from mmengine import Config, ConfigDict
from mmengine.config import config as mmengine_config
from mmengine.config.utils import MODULE2PACKAGE, RemoveAssignFromAST

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.log import warn
from mmopt_plugin.trainer.config import limits
from mmopt_plugin.trainer.config.keys import lift_train_section
from mmopt_plugin.trainer.config.shipped import PREFIX, find_config
from mmopt_plugin.trainer.config.syntax import parse_json, parse_yaml
from mmopt_plugin.trainer.config.text_encoding import read_text

_SUFFIXES = (".py", ".yaml", ".yml", ".json")
_CODING_LINE = re.compile(rb"(?:.*\n)??[ \t]*#\W*(?:en)?coding[:=][ \t]*([-\w.]+)")
_PATH_KEY = re.compile(r"(\w+_)?root|(work|cache)_dir|load_(transformer_)?from")


def read_with_bases(filename: str) -> Config:
    """Read a Python, YAML or JSON config, merged into its bases. Any mistake is a ``ConfigError``."""
    with _patched_mmengine(), _utf8_copy(filename) as copy:
        if Config._is_lazy_import(copy):  # the pure-Python style, whose bases are imports
            assigned = _check_python(_read(filename))
            config = Config.fromfile(filename, lazy_import=True)
            limits.check_contents(config._cfg_dict)
            lift_train_section(config._cfg_dict, assigned)
        else:
            texts: list[str] = []
            config = Config(_merged(filename, (), texts), cfg_text="\n".join(texts))
    # A Runner saves its config under this name, and mmengine knows .yaml but not .YAML.
    object.__setattr__(config, "_filename", os.path.splitext(filename)[0] + Path(copy).suffix)
    return config


def _merged(filename: str, heirs: tuple[str, ...], texts: list[str]) -> dict[str, Any]:
    """Return one file's settings, merged into its bases'. ``texts`` gathers every file that is read."""
    if (real_path := os.path.realpath(filename)) in heirs:
        raise ConfigError(f"_base_ goes in a circle, back to {filename}.")
    limits.CONFIG_FILES.check(len(texts) + 1, "its _base_")
    with _utf8_copy(filename) as copy:
        texts.insert(0, f"{filename}\n{(source := _read(filename))}")
        is_python = copy.endswith(".py")
        assigned = _check_python(source) if is_python else set()
        if Config._is_lazy_import(copy):
            raise ConfigError(
                "it is in the pure-Python style, so import it under read_base(), not in _base_."
            )
        Config._substitute_env_variables(copy, copy)
        references = Config._pre_substitute_base_vars(copy, copy)
        own = {} if is_python else _load(copy)
        bases = Config._get_base_files(copy) if is_python else own.pop("_base_", [])
        inherited = ConfigDict()
        for base in bases if isinstance(bases, list) else [bases]:
            base = str(find_config(base, "_base_")) if str(base).startswith(PREFIX) else base
            path, scope = Config._get_cfg_path(base, os.path.abspath(filename))
            settings = _merged(os.path.abspath(path), (*heirs, real_path), texts)
            if twice := inherited.keys() & settings.keys():
                raise ConfigError(f"Duplicate key is not allowed among bases: {', '.join(sorted(twice))}.")
            inherited.update(Config._dict_to_config_dict(settings, scope))
        if is_python:
            own = _run(_read(copy), filename, inherited)
        if notice := own.pop("_deprecation_", None):
            warn(f"The config file {filename} is deprecated: {notice}", DeprecationWarning)
        own = Config._substitute_base_vars(own, references, inherited)
        settings = {
            key: value for key, value in Config._merge_a_into_b(own, inherited).items() if key[:2] != "__"
        }
        limits.check_contents(settings)
        lift_train_section(settings, assigned)
        return settings


@contextlib.contextmanager
def _utf8_copy(filename: str) -> Iterator[str]:
    """Yield a copy in which mmengine can fill in ``{{...}}``. Errors meanwhile get the file's name."""
    if not os.path.isfile(filename):
        fault = "is a folder" if os.path.isdir(filename) else "does not exist"
        raise ConfigError(f"The config file {filename} {fault}.")
    with _naming_the_file(filename), tempfile.TemporaryDirectory() as folder:
        if (suffix := Path(filename).suffix.lower()) not in _SUFFIXES:
            raise ConfigError(f"a config's name must end in {', '.join(_SUFFIXES)}.")
        copy = os.path.join(folder, f"config{suffix}")
        Config._substitute_predefined_vars(os.path.abspath(filename), copy)
        yield copy


class _FileError(ConfigError):
    """An error whose message already names the file."""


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


def _run(source: str, filename: str, inherited: ConfigDict) -> dict[str, Any]:
    """Run a Python config, in which ``_base_`` holds its bases' settings, and return its variables."""
    names: dict[str, Any] = {"_base_": inherited}
    exec(compile(RemoveAssignFromAST("_base_").visit(ast.parse(source)), filename, "exec"), names)
    return {
        name: value
        for name, value in names.items()
        if not (name == "_base_" or name.startswith("__") or isinstance(value, FunctionType | ModuleType))
    }


def _load(filename: str) -> dict[str, Any]:
    """Parse a YAML or JSON file, from the UTF-8 copy in which mmengine has filled in its ``{{...}}``."""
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


def _check_python(source: str) -> set[str]:
    """Refuse what Python would misread, and return the names that the config sets itself."""
    module = ast.parse(source)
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


@contextlib.contextmanager
def _patched_mmengine() -> Iterator[None]:
    """Let mmengine read any encoding, and find packages without ``pkg_resources``, which setuptools lost."""
    names = vars(mmengine_config)
    originals = {name: names[name] for name in ("is_installed", "get_installed_path")}
    names.update(dict.fromkeys(originals, _package_folder), open=_open)
    try:
        yield
    finally:
        names.update(originals)
        del names["open"]


def _open(filename: str, mode: str = "r", **kwargs: Any) -> IO[Any]:
    """Stand in for ``open``, with which mmengine reads only UTF-8 without a byte-order mark."""
    if mode == "r":
        return io.StringIO(_read(filename))
    # mmengine's copies are UTF-8. The byte-order mark overrules any "# coding:" line in them.
    return open(filename, mode, **{**kwargs, "encoding": "utf-8-sig"})


def _read(filename: str) -> str:
    with open(filename, "rb") as file:
        declared = _CODING_LINE.match(file.read(1000))
    encoding = declared[1].decode() if declared else None
    return read_text(Path(filename), limits.CONFIG_SIZE, encoding, "a first line such as '# coding: gbk'")


def _package_folder(package: str) -> str:
    """Return the folder of the package that a base such as ``mmdet::...`` names."""
    module = next((module for module, name in MODULE2PACKAGE.items() if name == package), package)
    spec = importlib.util.find_spec(module)
    if spec is None or not spec.submodule_search_locations:
        raise ConfigError(f"it inherits from the package {package}, which is not installed.")
    return next(iter(spec.submodule_search_locations))
