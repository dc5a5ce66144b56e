"""Writes files so that a kill or a full disk leaves the old content or the new, never a part."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PARTIAL_NAMES = f"*.{'[0-9a-f]' * 8}.partial"


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that becomes ``path`` once it is written whole."""
    with _partial_of(path) as partial:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield where to write the file or folder that becomes ``path`` once it is whole.

    Anything that the writer puts beside it goes beside ``path``.
    """
    with _partial_of(path) as folder:
        folder.mkdir(parents=True)
        yield folder / path.name
        for written in filter(Path.is_file, folder.rglob("*")):
            with written.open("r+b") as file:
                os.fsync(file.fileno())
        _move_content(folder, path.parent)
        _flush_names(path.parent)


def no_room_message(error: OSError, folder: Path | str) -> str:
    """Return the message for a full disk.

    ``folder`` stands in where the error names no file, as a log's does not.
    """
    place = error.filename or f"in {folder}"
    return f"Cannot write {place}: {error.strerror}. Free some space there, and run the command again."


def remove_leftovers(folder: Path) -> None:
    """Remove the partial files of killed writers. Only the one process that writes there may call this."""
    for leftover in folder.glob(_PARTIAL_NAMES):
        _remove(leftover)


@contextlib.contextmanager
def _partial_of(path: Path) -> Iterator[Path]:
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
    except Exception as error:
        if code := _why_no_room(error):
            raise OSError(code, os.strerror(code), str(path)) from error
        raise
    finally:
        _remove(partial)


def _why_no_room(error: BaseException | None) -> int | None:
    """Return the error number of a full disk, if that is what caused the error.

    torch wraps the system's error in one of its own, and safetensors keeps only the words.
    """
    while error is not None:
        for code in NO_ROOM:
            if getattr(error, "errno", None) == code or os.strerror(code) in str(error):
                return code
        error = error.__context__
    return None


def _move_content(source: Path, folder: Path) -> None:
    for written in list(source.iterdir()):
        if (target := folder / written.name).is_dir() and written.is_dir():
            _move_content(written, target)  # which may hold files of the user's too
        elif folder.is_symlink():  # perhaps to another disk
            shutil.move(written, target)
        else:
            written.replace(target)


def _flush_names(folder: Path) -> None:
    """Write a folder's entries to disk.

    A power cut could otherwise keep the removal of an older checkpoint, and lose the new one's name.
    """
    with contextlib.suppress(OSError):  # Windows and some network drives cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
