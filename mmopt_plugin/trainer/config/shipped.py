"""Finds the configs that come with the package."""

from __future__ import annotations

from pathlib import Path

from mmopt_plugin.errors import ConfigError, did_you_mean

PREFIX = "mmopt_plugin::"  # in `_base_`, as mmengine names another package's config


def shipped_configs() -> Path:
    """Return the folder of our configs: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[2]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def find_config(name: str, asked_by: str = "--cfg") -> Path:
    """Return the user's file of that name, or else the shipped one."""
    root = shipped_configs()
    for path in (Path(name).expanduser(), root / name.removeprefix(PREFIX).removeprefix("configs/")):
        if path.is_file():
            return path
    shipped = [path.relative_to(root).as_posix() for path in root.rglob("*.py")]
    hint = did_you_mean(name.removeprefix(PREFIX), shipped)
    raise ConfigError(f"{asked_by}: {name} is neither a file nor a shipped config. {hint}")
