"""The command: its options, the order of its work, and its report."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import itertools
import logging
import math
import platform
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from mmopt_plugin import log
from mmopt_plugin.check import agreement, speed, timing
from mmopt_plugin.optimizers import OPTIMIZERS
from mmopt_plugin.version import VERSION

_MUON = "CautiousMuon"
_MAIN_CLASSES = ("CautiousCAME", _MUON, "AdamW8bit", "CAME8BitWrapper", "AdamW", "Lion")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_COLUMNS = ("optimizer", "weights", "back end", "against the reference", "why this back end")
# Triton's distribution has another name in some builds of torch.
_TRITONS = ("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm", "triton-windows")


class _Report:
    """Markdown that is printed as it grows, and lines up in a terminal."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        if file:
            file.write_text("", encoding="utf-8")

    def say(self, text: str) -> None:
        print(text, flush=True)
        if self._file:
            with self._file.open("a", encoding="utf-8") as stream:
                print(text, file=stream)

    def table(self, title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        widths = [20, *(max(len(column), 9) for column in columns[1:])]

        def line(cells: Sequence[str]) -> None:
            texts = (" ".join(cell.split()).replace("|", r"\|") for cell in cells)
            self.say(f"| {' | '.join(map(str.ljust, texts, widths))} |")

        self.say(f"\n## {title}\n")
        line(columns)
        line(["-" * width for width in widths])
        for row in rows:
            line(row)


@contextlib.contextmanager
def _without_advice() -> Iterator[None]:
    """Silence the logger, whose lines are for whoever trains, and would break up the tables."""
    level = log.logger.level
    log.logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.logger.setLevel(level)


@_without_advice()
def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"--device cuda: torch {torch.__version__} finds no CUDA or ROCm device")
    if not args.seconds > 0:
        parser.error("--seconds must be positive; inf sets no limit")
    try:
        out = _Report(args.markdown)
    except OSError as error:
        parser.error(f"--markdown: cannot write {args.markdown}: {error.strerror}")
    deadline = (began := time.monotonic()) + args.seconds

    out.say(
        f"# mmopt_plugin check\n\n- {_versions()}\n- {args.device}: {timing.describe_machine(args.device)}"
    )
    names = sorted(dict.fromkeys(args.optimizers), key=(*_MAIN_CLASSES, *OPTIMIZERS).index)
    failed, skipped = [], []

    def row(name: str, dtype: str) -> Sequence[str]:
        if time.monotonic() >= deadline:
            skipped.append(name)
            return name, dtype, "", "not checked", "out of time"
        finding = agreement.compare(name, _DTYPES[dtype], args.device)
        if finding.has_failed:
            failed.append(f"{name} in {dtype}")
        return name, dtype, finding.backend, finding.verdict, finding.reason

    # What matters most comes first, since compiling the other kernels may take all the time that is left.
    first, *dtypes = dict.fromkeys(args.dtypes)
    main = [name for name in names if name in _MAIN_CLASSES] or names
    out.table(f"Back ends for {first} weights", _COLUMNS, (row(name, first) for name in main))
    if not args.no_timing and time.monotonic() < deadline:
        _time(out, main, first, args.device, deadline)
    if rest := [(name, first) for name in names[len(main) :]] + [(n, d) for d in dtypes for n in names]:
        out.table("Back ends for other classes and weights", _COLUMNS, itertools.starmap(row, rest))

    out.say(f"\n## Result, after {time.monotonic() - began:.0f} s\n")
    out.say(f"FAILED: {', '.join(failed)}." if failed else "No disagreement with the reference was found.")
    if skipped:
        out.say(
            f"{len(skipped)} rows were not checked within {args.seconds:g} s. Compiled kernels are cached, "
            "so a second run gets further; --seconds inf checks them all."
        )
    if args.markdown:
        print(f"This report is in {args.markdown}.", file=sys.stderr)
    return 1 if failed else 0


def _time(out: _Report, names: Sequence[str], dtype: str, device: str, deadline: float) -> None:
    try:
        if _MUON in names:  # it is no pass over memory, so it has other weights and its own peers
            shapes = speed.muon_shapes(device)
            title = f"Muon's speed on the matrices of one block of width {min(shapes[0])}"
            out.table(title, speed.MUON_COLUMNS, speed.muon_rows(shapes, device))
        if others := [name for name in names if name != _MUON]:
            shapes = speed.shapes_for(device)
            size = f"{sum(map(math.prod, shapes)) / 1e6:.1f} M {dtype} parameters"
            title = f"Speed, and bytes per parameter, on {size} in Sana's blocks of width {shapes[0][0]}"
            out.table(title, speed.COLUMNS, speed.rows(others, shapes, _DTYPES[dtype], device, deadline))
    except Exception as error:  # such as a card that another program has filled; the verdict must still come
        out.say(f"\nThe timing stopped early. {type(error).__name__}: {error}")


def _versions() -> str:
    def version(*distributions: str) -> str:
        found = (
            each.version for name in distributions for each in importlib.metadata.distributions(name=name)
        )
        return next(found, "not installed")

    versions = {
        "mmopt_plugin": VERSION,
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "CUDA": torch.version.cuda,
        "ROCm": torch.version.hip,
        "Triton": version(*_TRITONS),
        "Numba": version("numba"),
        "NumPy": version("numpy"),
    }
    return ", ".join(f"{name} {number}" for name, number in versions.items() if number)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m mmopt_plugin")
    parser.add_argument("--version", action="version", version=f"mmopt_plugin {VERSION}")
    summary = "Show each optimizer's back end, check it against the reference, and time the main ones."
    check = parser.add_subparsers(dest="command", required=True).add_parser(
        "check", help=summary, description=f"{summary} The exit status is 1 if a class disagrees or fails."
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    check.add_argument("--device", choices=["cpu", "cuda"], default=device, help="cuda is also ROCm's name")
    check.add_argument(
        "--optimizers",
        nargs="+",
        choices=OPTIMIZERS,
        default=list(OPTIMIZERS),
        metavar="NAME",
        help=f"default: {', '.join(OPTIMIZERS)}",
    )
    check.add_argument(
        "--dtypes",
        nargs="+",
        choices=_DTYPES,
        default=["bf16", "fp32"],
        help="the first is timed (default: bf16 fp32)",
    )
    check.add_argument(
        "--seconds", type=float, default=240, help="start nothing new after this long (default: %(default)s)"
    )
    check.add_argument("--no-timing", action="store_true", help="only compare with the reference")
    check.add_argument(
        "--markdown",
        type=Path,
        nargs="?",
        const=Path("mmopt_check.md"),
        metavar="FILE",
        help="also write the report to this file, or to %(const)s",
    )
    return parser
