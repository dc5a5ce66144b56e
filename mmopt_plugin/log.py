"""Private. The ``mmopt_plugin`` logger, and warnings that reach it even where Python's are switched off."""

from __future__ import annotations

import logging
import sys
import warnings

from mmopt_plugin.errors import LIST_BREAK, printable

logger = logging.getLogger("mmopt_plugin")


def escape(record: logging.LogRecord) -> bool:
    """Escape what a terminal would obey, since lines name the user's files. Info lines may hold tables."""
    text = printable(message := record.getMessage(), LIST_BREAK if record.levelno > logging.INFO else "\n")
    if text != message:
        record.msg, record.args = text, ()
    return True


logger.addFilter(escape)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Log a warning and raise it as a Python warning too. The terminal shows only one of the two."""
    message = printable(message, LIST_BREAK)
    with warnings.catch_warnings(record=True) as passed_the_filters:
        warnings.warn_explicit(message, category, logger.name, 0)
    if not passed_the_filters:
        logger.warning(message)
        return
    warnings.warn_explicit(message, category, logger.name, 0)
    record = logger.makeRecord(
        logger.name, logging.WARNING, "", 0, message, (), None, extra={"is_shown": True}
    )
    for handler in configured_handlers() if logger.isEnabledFor(logging.WARNING) else ():
        if not is_terminal(handler) and record.levelno >= handler.level:
            handler.handle(record)


def configured_handlers() -> list[logging.Handler]:
    """Return the handlers that ``logging`` itself gives our lines to."""
    return [*logger.handlers, *(logger.root.handlers if logger.propagate else ())]


def is_terminal(handler: logging.Handler) -> bool:
    streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return isinstance(handler, logging.StreamHandler) and handler.stream in streams
