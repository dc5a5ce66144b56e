"""Sends our logger's lines to the log of mmengine or mmcv 1.x, or without one to the terminal."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Iterable, Iterator

import torch.distributed as dist

from mmopt_plugin.log import configured_handlers, is_terminal, logger


class _HostHandler(logging.Handler):
    """Looks for the host's log at every line, since a host opens it long after importing us."""

    def __init__(self) -> None:
        super().__init__()
        self.name = __name__
        self.early_lines: list[logging.LogRecord] = []  # which a log file has yet to get
        self.keeps_lines = False

    def emit(self, record: logging.LogRecord) -> None:
        host = _host_logger()
        if self.keeps_lines:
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
            is_terminal(handler) and record.levelno >= handler.level for handler in configured_handlers()
        )
        _hand_to([handler for handler in handlers if not (is_shown and is_terminal(handler))], record)


_handler = _HostHandler()


def connect() -> None:
    """Attach the handler, and let info lines through unless the user has chosen a level."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    # By name, because the package may be imported afresh while the logger lives on.
    logger.handlers = [*(handler for handler in logger.handlers if handler.name != __name__), _handler]


@contextlib.contextmanager
def keeping_early_lines(*, drops_the_rest: bool = True) -> Iterator[None]:
    """Keep the lines of this context for a log file that opens later. See :func:`write_early_lines`."""
    before, _handler.keeps_lines = _handler.keeps_lines, drops_the_rest or not _log_files(_host_logger())
    try:
        yield
    finally:
        _handler.keeps_lines = before
        if drops_the_rest:
            write_early_lines(None)


def write_early_lines(host: logging.Logger | None) -> None:
    """Write the kept lines into the host's file alone, since the terminal has had them."""
    records, _handler.early_lines, _handler.keeps_lines = _handler.early_lines, [], False
    for record in records:
        _hand_to(_log_files(host), record)


def _hand_to(handlers: Iterable[logging.Handler], record: logging.LogRecord) -> None:
    # mmengine drops a warning whose template it has seen, so the arguments go into the text.
    whole = logging.makeLogRecord(dict(vars(record), name=logger.name, msg=record.getMessage(), args=()))
    for handler in handlers:
        if record.levelno >= handler.level:
            handler.handle(whole)


def _host_logger() -> logging.Logger | None:
    """Find a running Runner's logger, or else the newest in mmcv 1.x's style, as PixArt's and Sana's are."""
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


def _is_first_rank() -> bool:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"
