"""Private. Sends the ``mmopt_plugin`` logger's lines to wherever the user is already looking.

Each line goes to the host's log file, if there is one, and once to the terminal.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator

import torch.distributed as dist

from mmopt_plugin.errors import LIST_BREAK, printable

logger = logging.getLogger("mmopt_plugin")


class _HostHandler(logging.Handler):
    """Looks for the host's log at every line, since a host opens it long after importing us."""

    def __init__(self) -> None:
        super().__init__()
        self.name = __name__
        self.early_lines: list[logging.LogRecord] = []  # which a log file has yet to get
        self.keeps_all = False

    def emit(self, record: logging.LogRecord) -> None:
        host = _host_logger()
        if self.keeps_all:
            self.early_lines.append(record)
        elif _log_files(host):
            write_early_lines(host)

        handlers = []
        if host and host.isEnabledFor(record.levelno):
            handlers = host.handlers  # not host.handle, which may pass the line to the root logger again
        elif not host and not logger.root.handlers and _is_first_rank():
            handlers = [logging.StreamHandler()]
            handlers[0].setFormatter(logging.Formatter(f"{logger.name}: %(message)s"))
        is_shown = getattr(record, "is_shown", False) or any(
            _is_terminal(handler) and record.levelno >= handler.level for handler in _configured_handlers()
        )
        _hand_to(_off_terminal(handlers) if is_shown else handlers, record)


_handler = _HostHandler()


def connect() -> None:
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    # By name, because the package may be imported afresh while the logger lives on.
    logger.handlers = [*(handler for handler in logger.handlers if handler.name != __name__), _handler]
    logger.addFilter(escape)


def escape(record: logging.LogRecord) -> bool:
    """Warnings name the user's files. Only an info line may hold a table."""
    text = printable(message := record.getMessage(), LIST_BREAK if record.levelno > logging.INFO else "\n")
    if text != message:
        record.msg, record.args = text, ()
    return True


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """A Python warning that is logged too, since hosts switch warnings off. The terminal gets one of them."""
    message = printable(message, LIST_BREAK)
    with warnings.catch_warnings(record=True) as passed_the_filters:
        warnings.warn_explicit(message, category, logger.name, 0)
    if not passed_the_filters:
        logger.warning(message)
        return
    warnings.warn_explicit(message, category, logger.name, 0)
    if logger.isEnabledFor(logging.WARNING):
        _hand_to(_off_terminal(_configured_handlers()), _shown_warning(message))


def warn_at_import(message: str) -> None:
    """A host imports us before it opens its log, which then gets this line along with our next one."""
    warn(message)
    if not _handler.keeps_all and not _log_files(_host_logger()):
        _handler.early_lines.append(_shown_warning(message))


@contextlib.contextmanager
def keeping_early_lines() -> Iterator[None]:
    """For a script that says things before its Runner has a log file. See :func:`write_early_lines`."""
    _handler.keeps_all = True
    try:
        yield
    finally:
        write_early_lines(None)


def write_early_lines(host: logging.Logger | None) -> None:
    """Into the host's file alone: the terminal has had them."""
    records, _handler.early_lines, _handler.keeps_all = _handler.early_lines, [], False
    for record in records:
        _hand_to(_log_files(host), record)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """For a trial of something that will speak when it is done for real."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def _shown_warning(message: str) -> logging.LogRecord:
    return logger.makeRecord(logger.name, logging.WARNING, "", 0, message, (), None, extra={"is_shown": True})


def _hand_to(handlers: Iterable[logging.Handler], record: logging.LogRecord) -> None:
    # mmengine drops a warning whose template it has seen, so the arguments go into the text.
    whole = logging.makeLogRecord(dict(vars(record), name=logger.name, msg=record.getMessage(), args=()))
    for handler in handlers:
        if record.levelno >= handler.level:
            handler.handle(whole)


def _configured_handlers() -> list[logging.Handler]:
    """Those that ``logging`` itself gives our lines to."""
    return [*logger.handlers, *(logger.root.handlers if logger.propagate else ())]


def _host_logger() -> logging.Logger | None:
    """A running Runner's, or else the newest in mmcv 1.x's style, as PixArt's and Sana's are."""
    runner_class = getattr(sys.modules.get("mmengine.logging"), "MMLogger", None)
    # Asking for the current one would make one.
    if runner_class and runner_class._instance_dict and runner_class.get_current_instance().log_file:
        return runner_class.get_current_instance()
    names = getattr(sys.modules.get("mmcv.utils.logging"), "logger_initialized", {})
    newest_first = [logging.getLogger(name) for name in reversed(names) if name != logger.name]
    in_use = [host for host in newest_first if host.handlers]
    return max(in_use, key=lambda host: bool(_log_files(host)), default=None)


def _log_files(host: logging.Logger | None) -> list[logging.Handler]:
    handlers = host.handlers if host else []
    return [h for h in handlers if isinstance(h, logging.FileHandler) and h.baseFilename != os.devnull]


def _off_terminal(handlers: Iterable[logging.Handler]) -> list[logging.Handler]:
    return [handler for handler in handlers if not _is_terminal(handler)]


def _is_terminal(handler: logging.Handler) -> bool:
    streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return isinstance(handler, logging.StreamHandler) and handler.stream in streams


def _is_first_rank() -> bool:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"
