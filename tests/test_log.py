"""Our lines reach the host's log file once, and the terminal once."""

import contextlib
import logging
import os
import sys
import warnings

import pytest
from mmengine.logging import MMLogger

from mmopt_plugin import log

LINE = "100% of the gradients were bad"


@pytest.fixture
def mmcv_logger():
    """mmcv 1.x's own ``get_logger``, of which PixArt's and Sana's are variants."""
    mmcv_logging = pytest.importorskip("mmcv.utils.logging", reason="needs mmcv 1.x")
    before = dict(mmcv_logging.logger_initialized)
    yield mmcv_logging.get_logger
    for name in mmcv_logging.logger_initialized.keys() - before:
        del mmcv_logging.logger_initialized[name]
        while handlers := logging.getLogger(name).handlers:
            handlers.pop().close()


@pytest.fixture(params=["mmengine", "mmcv"])
def open_log(request):
    if request.param == "mmcv":
        return request.getfixturevalue("mmcv_logger")
    return MMLogger.get_instance


@contextlib.contextmanager
def as_in_a_script(action="always", root_handlers=()):
    """Without pytest's handlers on the root logger, and with warnings printed rather than recorded."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setattr(logging.root, "handlers", list(root_handlers))
        warnings.simplefilter(action)
        warnings.showwarning = lambda message, *_: print(message, file=sys.stderr)
        yield


def times_shown(capsys):
    return "".join(capsys.readouterr()).count(LINE)


@pytest.mark.parametrize("action", ["always", "ignore"])
@pytest.mark.parametrize("basic_config", [False, True])
def test_without_a_host(action, basic_config, capsys):
    with as_in_a_script(action, [logging.StreamHandler()] * basic_config):
        log.warn(LINE)
    assert times_shown(capsys) == 1


@pytest.mark.parametrize("action", ["always", "ignore"])
@pytest.mark.parametrize("basic_config", [False, True])
def test_with_a_host(open_log, action, basic_config, tmp_path, capsys):
    open_log("host", log_file=str(tmp_path / "train.log"))
    with as_in_a_script(action, [logging.StreamHandler()] * basic_config):
        log.warn(LINE)
    assert (times_shown(capsys), (tmp_path / "train.log").read_text().count(LINE)) == (1, 1)


def test_filters_and_recorders_still_get_a_warning(open_log, tmp_path, caplog):
    open_log("host", log_file=str(tmp_path / "train.log"))
    with pytest.warns(RuntimeWarning, match=LINE):
        log.warn(LINE, RuntimeWarning)
    assert caplog.messages == [LINE]
    with as_in_a_script("error"), pytest.raises(UserWarning, match=LINE):
        log.warn(LINE)


def test_lines_from_one_template_all_arrive_at_the_hosts_level(open_log, tmp_path):
    open_log("host", log_file=str(tmp_path / "train.log"), log_level=logging.WARNING)
    for level, word in ((logging.WARNING, "first"), (logging.WARNING, "second"), (logging.INFO, "third")):
        logging.getLogger("mmopt_plugin.building").log(level, "the %s", word)
    lines = (tmp_path / "train.log").read_text().splitlines()
    assert [line.split()[-1] for line in lines] == ["first", "second"]


def test_a_logger_with_a_real_file_is_preferred(mmcv_logger, tmp_path, capsys):
    for name, path in (("early", os.devnull), ("host", tmp_path / "train.log"), ("late", os.devnull)):
        mmcv_logger(name, log_file=str(path))
    with as_in_a_script():
        log.warn(LINE)
    assert (times_shown(capsys), (tmp_path / "train.log").read_text().count(LINE)) == (1, 1)


def test_a_log_kept_in_a_file_leaves_the_terminal_to_the_warning(tmp_path, capsys):
    with (
        contextlib.closing(logging.FileHandler(tmp_path / "own.log")) as file,
        as_in_a_script("always", [file]),
    ):
        log.warn(LINE)
    assert (times_shown(capsys), (tmp_path / "own.log").read_text().count(LINE)) == (1, 1)


def test_other_ranks_keep_quiet(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "3")
    with as_in_a_script("ignore"):
        log.warn(LINE)
    assert times_shown(capsys) == 0
