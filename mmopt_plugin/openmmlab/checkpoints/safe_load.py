"""Loads a checkpoint without running code from it, and finds damage that ``torch.load`` takes for weights."""

from __future__ import annotations

import codecs
import contextlib
import os
import pickle
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.optim.scheduler import OneCycleParamScheduler
from mmengine.utils import apply_to

from mmopt_plugin.errors import ConfigError
from mmopt_plugin.openmmlab.checkpoints.out_of_memory import is_out_of_memory

# pickle spells a reference to a method as getattr(class, name). These are all that mmengine makes.
_SAVED_METHODS = {
    HistoryBuffer: ("min", "max", "mean", "current"),
    OneCycleParamScheduler: ("_annealing_cos", "_annealing_linear"),
}
_PLAIN_DTYPES = "?bBhHiIlLqQefdFDSU"
_BYTES_AT_A_TIME = 2**22


class Damaged(ConfigError):
    """A checkpoint is not as it was written."""

    def __init__(self, message: str, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path


def load_checkpoint(
    filename: str | os.PathLike[str], map_location: Any = "cpu", *, mmap: bool = False
) -> Any:
    """Load a checkpoint with ``weights_only=True``, allowing also the types that mmengine saves.

    With ``mmap``, the processes of one machine share a single copy of the tensors.
    """
    path = Path(filename).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint at {path}.")
    if damage := damage_of(path):
        raise Damaged(f"{path} is damaged: {damage}.", path)
    mmap = mmap and zipfile.is_zipfile(path)
    try:
        with _allowing(_saved_by_mmengine()):
            checkpoint = torch.load(str(path), map_location=map_location, weights_only=True, mmap=mmap)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        if is_out_of_memory(error):
            raise
        # torch's own message advises weights_only=False.
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise ConfigError(
                f"{path} holds more than tensors and plain values: {refused[1]} could run code when loaded. "
                "If it is a class that you trust, allow it with torch.serialization.add_safe_globals."
            ) from error
        cause = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise Damaged(f"{path} is damaged, or is no checkpoint that loads safely: {cause}", path) from error
    if mmap and isinstance(checkpoint, dict) and "optimizer" in checkpoint:
        # torch's optimizers keep the step counts that they are given, which would keep the file open.
        checkpoint["optimizer"] = apply_to(
            checkpoint["optimizer"], lambda value: torch.is_tensor(value) and not value.dim(), torch.clone
        )
    return checkpoint


def damage_of(path: Path) -> str | None:
    """Return what is wrong with a checkpoint's file, or None if it is whole.

    ``torch.save`` writes a zip file with a CRC-32 for each tensor, which ``torch.load`` never checks.
    """
    with path.open("rb") as file:
        if file.read(1) == pickle.PROTO:  # the format before torch 1.6, which has no checksums
            return None
        try:
            with zipfile.ZipFile(file) as archive:
                # The checksum is 0 after torch.serialization.set_crc32_options(False).
                for member in (member for member in archive.infolist() if member.CRC):
                    with archive.open(member) as content:
                        while content.read(_BYTES_AT_A_TIME):
                            pass
        except Exception as error:  # broken headers raise many kinds
            if is_out_of_memory(error):
                raise
            return f"it is cut short, or does not match its checksums ({str(error)[:200]})"
    return None


def _saved_by_mmengine() -> list[Any]:
    rebuild_array: Any = np.zeros(0).__reduce__()[0]
    rebuild_scalar: Any = np.float64(0).__reduce__()[0]
    allowed = [HistoryBuffer, ConfigDict, OneCycleParamScheduler, Counter, codecs.encode, np.ndarray]
    allowed += [type(np.dtype(code)) for code in _PLAIN_DTYPES]
    allowed += [_under_name("numpy.dtype", _plain_dtype)]
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):  # NumPy 1 and 2
        allowed += [_under_name(f"{module}._reconstruct", rebuild_array)]
        allowed += [_under_name(f"{module}.scalar", rebuild_scalar)]
    for module in ("builtins", "__builtin__"):  # torch 2.4 does not translate pickle's older name
        builtins: dict[str, Any] = {"getattr": _saved_method, "set": set, "bytes": bytes}
        allowed += [_under_name(f"{module}.{name}", function) for name, function in builtins.items()]
    return allowed


def _saved_method(owner: Any, name: str) -> Any:
    if not isinstance(owner, type) or name not in _SAVED_METHODS.get(owner, ()):
        raise pickle.UnpicklingError(f"it asks for the attribute {name!r} of {owner!r}")
    return getattr(owner, name)


def _plain_dtype(*arguments: Any) -> np.dtype[Any]:
    dtype = np.dtype(*arguments)
    if dtype.char not in _PLAIN_DTYPES:
        raise pickle.UnpicklingError(f"it holds a NumPy array of {dtype}, not of numbers or text")
    return dtype


def _under_name(pickled_name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function, so that torch's unpickler calls it where a file refers to ``pickled_name``."""

    def stand_in(*arguments: Any) -> Any:
        return function(*arguments)

    stand_in.__module__, _, stand_in.__name__ = pickled_name.rpartition(".")
    stand_in.__qualname__ = stand_in.__name__
    return stand_in


@contextlib.contextmanager
def _allowing(allowed: list[Any]) -> Iterator[None]:
    """Let ``weights_only=True`` load these types within the context.

    ``torch.serialization.safe_globals`` is newer than torch 2.4, and drops the user's own entries.
    """
    before = list(torch.serialization.get_safe_globals())
    torch.serialization.add_safe_globals(allowed)
    try:
        yield
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)
