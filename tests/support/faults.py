"""Things that happen to a run: real signals, writes that the system refuses, and damage on disk."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

ROOT = Path(__file__).parents[2]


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


@contextlib.contextmanager
def started(arguments, processes=None, before=()):
    """``tools/train.py`` in a process group of its own, of which nothing outlives the block."""
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*before, sys.executable, *(torchrun if processes else []), ROOT / "tools/train.py", *arguments]
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    with subprocess.Popen(
        list(map(str, command)),
        env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if processes and process.poll() is None:  # only torchrun can reach its workers
                process.terminate()
                process.wait()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finished(arguments, **options):
    """The exit status and the output."""
    with started(arguments, **options) as process:
        output, _ = process.communicate(timeout=600)
    return process.returncode, output


def on_a_small_disk(folder, size, copy):
    """What to put before a command, so that it alone sees ``folder`` as a disk. ``copy`` gets the files."""
    folder.mkdir()
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    script = f'mount -t tmpfs -o size={size} none "$0"'
    if sys.platform != "linux" or subprocess.run([*mount, script, folder], capture_output=True).returncode:
        pytest.skip("needs user namespaces, to mount a tmpfs")
    script += ' || exit; copy=$1; shift; "$@"; status=$?; cp -r "$0" "$copy"; exit $status'
    return [*mount, script, folder, copy]
