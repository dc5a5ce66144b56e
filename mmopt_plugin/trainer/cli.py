"""Train a PixArt or Sana transformer from a config, or run an ordinary mmengine Runner config."""

from __future__ import annotations

import argparse
import ast
import contextlib
import importlib.util
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmopt_plugin import log
from mmopt_plugin.config.errors import ConfigError, did_you_mean, opencv_cure
from mmopt_plugin.safety.writing import NO_ROOM, no_room_message

_TRAIN_EXTRA = ("diffusers", "mmcv", "sklearn", "tensorboard", "transformers")
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.device_memory and not args.dry_run:
        parser.error("--device-memory goes with --dry-run")
    if args.export and args.resume:
        parser.error("--export trains nothing, so it does not go with --resume")
    try:
        with log.keeping_early_lines():
            _run(args)
    except (ConfigError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            message = no_room_message(error, "the work dir")
        print(f"error: {message}", file=sys.stderr)
        return 1
    except ImportError as error:
        if not (cure := opencv_cure(error)):
            raise
        print(f"error: {error}.{cure}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        with contextlib.suppress(OSError):  # after SIGHUP the terminal is gone
            print(str(stop) or "Interrupted.", file=sys.stderr)
        return getattr(stop, "exit_status", 130)
    return 0


def shipped_configs() -> Path:
    """The folder of our configs: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def find_config(name: str) -> Path:
    """The user's file of that name, or else the shipped one."""
    root = shipped_configs()
    for path in (Path(name).expanduser(), root / name.removeprefix("configs/")):
        if path.is_file():
            return path
    shipped = [path.relative_to(root).as_posix() for path in root.glob("[!_]*/*.py")]
    raise ConfigError(f"--cfg: {name} is neither a file nor a shipped config. {did_you_mean(name, shipped)}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cfg",
        required=True,
        metavar="CONFIG",
        help="a Python, YAML or JSON file, or a shipped config such as digits/sana_came8bit.py",
    )
    parser.add_argument("--work-dir", metavar="DIR", help="where results go (default: work_dirs/CONFIG)")
    action = parser.add_mutually_exclusive_group()
    parser.add_argument("--resume", action="store_true", help="continue from the newest checkpoint there")
    action.add_argument(
        "--dry-run", action="store_true", help="print the groups, the lr and the memory; train nothing"
    )
    parser.add_argument(
        "--device-memory",
        type=_bytes,
        metavar="SIZE",
        help="the card that --dry-run plans for, as in 12GB (default: this one)",
    )
    action.add_argument(
        "--export", metavar="STEP", help="export the checkpoint of that step, or that file; train nothing"
    )
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        type=_override,
        default=[],
        metavar="KEY=VALUE",
        help="override config keys, as in optimizer.lr=1e-4 max_steps=100",
    )
    return parser


def _bytes(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([gm])(i?)b?)?\s*", text.lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"expected a size such as 12GB or 7.5GiB, got {text!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (2 if match[2] == "m" else 3))


def _override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    return key, _value(value)


def _value(text: str) -> Any:
    """Unlike mmengine's ``DictAction``, keep the spaces in paths and prompts."""
    text = text.strip()
    if re.fullmatch(r"\d+,\d+([eE][-+]?\d+)?", text):
        return text  # more likely a decimal comma than a pair; the key's own check will say so
    try:
        return ast.literal_eval(text)
    except (SyntaxError, TypeError, ValueError):
        pass
    if text.startswith("[") and text.endswith("]"):
        return [_value(item) for item in text[1:-1].split(",")]
    return _WORDS.get(text.lower(), text)


def _run(args: argparse.Namespace) -> None:
    # Imported here, so that --help and a wrong path answer without loading mmengine and diffusers.
    path = find_config(args.cfg)
    from mmopt_plugin.config.config_file import read_config
    from mmopt_plugin.config.keys import is_runner_config

    overrides = dict(args.cfg_options)
    cfg = read_config(path, overrides)
    cfg.work_dir = args.work_dir or cfg.get("work_dir") or f"work_dirs/{path.stem}"
    if is_runner_config(cfg):
        if args.export or args.device_memory:
            raise ConfigError("--export and --device-memory are not for Runner configs.")
        from mmopt_plugin.openmmlab.stock_runner import run_stock_config

        run_stock_config(cfg, resume=args.resume, dry_run=args.dry_run)
        return

    if missing := [name for name in _TRAIN_EXTRA if importlib.util.find_spec(name) is None]:
        raise ConfigError(f'The trainer needs {", ".join(missing)}: pip install "mmopt_plugin[train]"')
    from mmopt_plugin.trainer.config import parse_config
    from mmopt_plugin.trainer.export import export_checkpoint
    from mmopt_plugin.trainer.plan import dry_run
    from mmopt_plugin.trainer.training_run import train

    config = parse_config(cfg, overrides)
    if config.lora and importlib.util.find_spec("peft") is None:
        raise ConfigError('lora needs peft: pip install "mmopt_plugin[train]"')
    if args.dry_run:
        dry_run(config, args.device_memory)
    elif args.export:
        print(f"Exported to {export_checkpoint(config, args.export)}.")
    else:
        train(config, path, resume=args.resume)
