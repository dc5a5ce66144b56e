"""Train a PixArt or Sana transformer from a config, or run an ordinary mmengine Runner config."""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import sys
from collections.abc import Sequence

import mmopt_plugin
from mmopt_plugin.errors import LIST_BREAK, ConfigError, opencv_cure, printable
from mmopt_plugin.openmmlab import host_log
from mmopt_plugin.openmmlab.checkpoints.writing import NO_ROOM, no_room_message
from mmopt_plugin.trainer.config.command_line import Unread
from mmopt_plugin.trainer.config.shipped import find_config
from mmopt_plugin.trainer.process.terminal import outliving_the_terminal

_TRAIN_EXTRA = ("diffusers", "mmcv", "sklearn", "tensorboard", "transformers")


@outliving_the_terminal()
def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if (args.device_memory or args.processes) and not args.dry_run:
        parser.error("--device-memory and --processes go with --dry-run. To train on several, use torchrun")
    if args.format and not args.export:
        parser.error("--format goes with --export")
    if args.export and args.resume:
        parser.error("--export trains nothing, so it does not go with --resume")
    try:
        with host_log.keeping_early_lines():
            _run(args)
    except (ConfigError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            message = no_room_message(error, "the work dir")
        print(f"error: {printable(message, LIST_BREAK)}", file=sys.stderr)
        return 1
    except ImportError as error:
        if not (cure := opencv_cure(error)):
            raise
        print(f"error: {error}.{cure}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        print(printable(stop) or "Interrupted.", file=sys.stderr)
        return getattr(stop, "exit_status", 130)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--version", action="version", version=f"mmopt_plugin {mmopt_plugin.__version__}")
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
    parser.add_argument(
        "--processes",
        type=_count,
        metavar="N",
        help="the number of cards that --dry-run plans for (default: 1, or torchrun's)",
    )
    action.add_argument(
        "--export", metavar="STEP", help="export the checkpoint of that step, or that file; train nothing"
    )
    parser.add_argument(
        "--format",
        choices=("merged", "pth"),
        type=str.lower,
        help="with --export: a whole diffusers transformer with any LoRA merged in, or a .pth for Sana's and "
        "PixArt's own code",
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


def _count(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def _bytes(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([gm])(i?)b?)?\s*", text.lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"expected a size such as 12GB or 7.5GiB, got {text!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (2 if match[2] == "m" else 3))


def _override(text: str) -> tuple[str, Unread]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    return key, Unread(value)


def _run(args: argparse.Namespace) -> None:
    # Imported here, so that --help and a wrong path answer without loading mmengine and diffusers.
    path = find_config(args.cfg)
    from mmopt_plugin.trainer.config.config_file import read_config
    from mmopt_plugin.trainer.config.keys import is_runner_config
    from mmopt_plugin.trainer.config.settings import parse_config, text_type_of

    overrides = dict(args.cfg_options)
    cfg = read_config(path, overrides, text_type_of)
    cfg.work_dir = args.work_dir or cfg.get("work_dir") or f"work_dirs/{path.stem}"
    processes = args.processes or int(os.environ.get("WORLD_SIZE", 1))
    if is_runner_config(cfg):
        if args.export or args.device_memory:
            raise ConfigError("--export and --device-memory are not for Runner configs.")
        from mmopt_plugin.trainer.runner.stock_runner import run_stock_config

        run_stock_config(cfg, resume=args.resume, dry_run=args.dry_run, processes=processes)
        return

    if missing := [name for name in _TRAIN_EXTRA if importlib.util.find_spec(name) is None]:
        raise ConfigError(f'The trainer needs {", ".join(missing)}: pip install "mmopt_plugin[train]"')
    from mmopt_plugin.trainer.export import export_checkpoint
    from mmopt_plugin.trainer.plan import dry_run
    from mmopt_plugin.trainer.tasks.history import History
    from mmopt_plugin.trainer.training_run import train

    config = parse_config(cfg, overrides)
    if config.lora and importlib.util.find_spec("peft") is None:
        raise ConfigError('lora needs peft: pip install "mmopt_plugin[train]"')
    if args.dry_run:
        dry_run(History.of_start(config).fill(config), args.device_memory, processes)
    elif args.export:
        print(f"Exported to {printable(export_checkpoint(config, args.export, args.format))}.")
    else:
        train(config, path, resume=args.resume)
