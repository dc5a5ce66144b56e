"""Things that happen to a run: real signals, writes that the system refuses, and damage on disk."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import zipfile

import psutil
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS


@HOOKS.register_module(force=True)
class Mishap(Hook):
    """Strikes at the start of one iteration, counted from 1, on one rank."""

    def __init__(self, at, signals=(), whom="self", rank=0, largest_file=None, fill=None):
        self.at, self.signals, self.whom, self.rank = at, signals, whom, rank
        self.largest_file, self.fill = largest_file, fill

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter + 1 != self.at or runner.rank != self.rank:
            return
        for name in self.signals:
            if self.whom == "group":  # from another process, as from a terminal or a scheduler
                subprocess.run(["sh", "-c", f"kill -s {name.removeprefix('SIG')} 0"])
            else:
                os.kill(os.getpid(), signal.Signals[name])
        if self.largest_file is not None:
            limit_files(self.largest_file)
        if self.fill:
            with contextlib.suppress(OSError), open(self.fill, "wb", buffering=0) as file:
                while True:
                    file.write(bytes(4096))


@HOOKS.register_module(force=True)
class FailingSave(Hook):
    """The system refuses the second write of such a checkpoint part way, or kills the process there."""

    def __init__(self, best=False, kill=False):
        self.best, self.kill, self.saves = best, kill, 0

    def before_save_checkpoint(self, runner, checkpoint):
        self.saves += ("optimizer" not in checkpoint) == self.best
        if self.saves == 2:
            checkpoint["ballast"] = torch.ones(10**6)
            if self.kill:
                signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
            limit_files(10**6)


def mishap(at, *signals, **others):
    return dict(type="Mishap", at=at, signals=list(signals), **others)


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


@contextlib.contextmanager
def limits_undone():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def capped(megabytes=600, cpu_seconds=30):
    """Caps on top of what the process has used. CPU time, unlike the clock, ignores a busy machine."""
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a cap on memory")
    before = resource.getrlimit(resource.RLIMIT_AS)
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail(f"no answer in {cpu_seconds} s"))
    resource.setrlimit(
        resource.RLIMIT_AS, (psutil.Process().memory_info().vms + megabytes * 10**6, before[1])
    )
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.fixture(autouse=True)
def usual_signals():
    """A shell starts its background jobs with Ctrl-C ignored, and nohup ignores SIGHUP."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    after = {number: signal.signal(number, handler) for number, handler in before.items()}
    assert after == usual


def zero_inside_a_tensor(path, count=4096):
    with zipfile.ZipFile(path) as archive:
        largest = max((m for m in archive.infolist() if "/data/" in m.filename), key=lambda m: m.file_size)
        content = archive.read(largest)
    count, whole = min(count, len(content)), path.read_bytes()
    start = whole.index(content, largest.header_offset)
    assert any(content[:count])
    path.write_bytes(whole[:start] + bytes(count) + whole[start + count :])


def on_a_small_disk(folder, size, copy):
    """What to put before a command, so that it alone sees ``folder`` as a disk. ``copy`` gets the files."""
    folder.mkdir()
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    script = f'mount -t tmpfs -o size={size} none "$0"'
    if sys.platform != "linux" or subprocess.run([*mount, script, folder], capture_output=True).returncode:
        pytest.skip("needs user namespaces, to mount a tmpfs")
    script += ' || exit; copy=$1; shift; "$@"; status=$?; cp -r "$0" "$copy"; exit $status'
    return [*mount, script, folder, copy]
