"""Controls a run's output: mutes it, and keeps the run alive when nobody reads it any more."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from mmopt_plugin import log

_READER_IS_GONE = (errno.EPIPE, errno.EIO, errno.EINVAL)  # a pipe's, a terminal's, and a pipe's on Windows


@contextlib.contextmanager
def outliving_the_terminal() -> Iterator[None]:
    """Drop the output, and go on, once the terminal or the pipe has closed.

    Ctrl-C ends the ``tee`` behind a pipe at once, and a progress bar would then fail before the save.
    """
    out, err = (stream and _Output(stream) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            yield
        finally:  # a flush that fails as Python exits would replace the exit status
            for stream in filter(None, (out, err)):
                stream.flush()


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Drop our log lines and Python's warnings."""
    level = log.logger.level
    log.logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        log.logger.setLevel(level)


class _Output:
    """A stream that writes to the null device once its reader is gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __eq__(self, other: object) -> bool:
        """Equal the wrapped stream, since logging handlers are told apart by their streams."""
        return other is self or other == self._stream

    def __hash__(self) -> int:
        return hash(self._stream)

    def write(self, text: str) -> int:
        self._try(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            if error.errno not in _READER_IS_GONE:
                raise
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
