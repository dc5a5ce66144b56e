"""The one way for a test to start processes. A hang fails by a timeout, and nothing outlives the test.

A process is a fork of a server that has done the ten seconds of imports, unless it must be ``fresh``.
This module imports neither torch nor the package, so that a fresh one starts without them.
"""

import contextlib
import datetime
import functools
import importlib
import multiprocessing.connection
import os
import runpy
import signal
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).parents[2]
TIMEOUT = 400
_SLOW_IMPORTS = [
    "mmopt_plugin.backends.cpu.batch",
    "mmopt_plugin.trainer.training_run",
    "diffusers.models.transformers",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "pytest",
]


@functools.cache
def _context(method):
    context = multiprocessing.get_context(method)
    if method == "forkserver":
        # Some of these imports would start CUDA, which does not survive a fork.
        has_cuda = importlib.import_module("torch").cuda.is_available()
        context.set_forkserver_preload([] if has_cuda else _SLOW_IMPORTS)
    return context


def _begin(environment, output, function, arguments):
    os.setsid()  # so that a signal to its group reaches its data workers, and not the tests
    os.environ.clear()
    os.environ.update(environment)
    with open(output, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    function(*arguments)


class Process:
    """Calls a function in a new process. ``method`` is multiprocessing's: "spawn" has imported nothing."""

    def __init__(self, function, *arguments, method="forkserver", **environment):
        path = os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
        environment = {**os.environ, "PYTHONPATH": path, **environment}
        self._output = tempfile.NamedTemporaryFile("r")  # noqa: SIM115 (closed by close())
        self._process = _context(method).Process(
            target=_begin, args=(environment, self._output.name, function, arguments)
        )
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def output(self):
        return Path(self._output.name).read_text(errors="replace")

    def wait(self):
        """The exit status and the output."""
        self._process.join(TIMEOUT)
        assert self._process.exitcode is not None, f"It hung:\n{self.output()[-4000:]}"
        return self._process.exitcode, self.output()

    def wait_until_paused(self):
        process, deadline = importlib.import_module("psutil").Process(self.pid), time.monotonic() + TIMEOUT
        while process.status() != "stopped":
            assert time.monotonic() < deadline, f"It never paused:\n{self.output()[-4000:]}"
            self._process.join(0.05)
            assert self._process.is_alive(), f"It ended:\n{self.output()[-4000:]}"

    def close(self):
        self._process.terminate()  # only torchrun can reach its workers, and it passes this on
        self._process.join(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.join()
        self._output.close()


def _serve(connection):
    with contextlib.suppress(EOFError):
        while True:
            module, name, arguments = connection.recv()
            try:
                connection.send((None, getattr(importlib.import_module(module), name)(*arguments)))
            except BaseException:
                connection.send((traceback.format_exc(), None))


def _join_group(store):
    torch = importlib.import_module("torch")
    torch.set_num_threads(1)
    if store:
        place = dict(rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
        timeout = datetime.timedelta(seconds=TIMEOUT)
        torch.distributed.init_process_group("gloo", f"file://{store}", timeout=timeout, **place)


class Workers:
    """Processes that start at the first call, and serve the later ones too."""

    def __init__(self, size=1, method="forkserver"):
        self._size, self._method, self._processes = size, method, {}
        self._cleanup = contextlib.ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def _start(self, **environment):
        for rank in range(self._size):
            ours, theirs = multiprocessing.Pipe()
            place = dict(RANK=str(rank), LOCAL_RANK=str(rank)) if environment else {}
            process = Process(_serve, theirs, method=self._method, **environment, **place)
            self._processes[ours] = self._cleanup.enter_context(process)
            theirs.close()

    def run(self, function, *arguments):
        """Each one's result. After a failure they may be out of step, so they are replaced."""
        if not self._processes:
            self._start()
        for connection in self._processes:
            connection.send((function.__module__, function.__name__, arguments))
        results, deadline = {}, time.monotonic() + TIMEOUT
        try:
            while waiting := [c for c in self._processes if c not in results]:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                assert ready, f"{len(waiting)} of {self._size} processes hung in {function.__name__}"
                for connection in ready:
                    failure, results[connection] = connection.recv()
                    assert failure is None, f"rank {list(self._processes).index(connection)}: {failure}"
        except BaseException:
            print(*(process.output()[-4000:] for process in self._processes.values()), sep="\n")
            self.stop()
            raise
        return [results[connection] for connection in self._processes]

    def stop(self):
        for process in self._processes.values():
            process.kill()
        self._processes = {}
        self._cleanup.close()


class Ranks(Workers):
    """Workers on the CPU with torchrun's variables, and in one gloo group unless they are to start it."""

    def __init__(self, size, in_a_group=True):
        super().__init__(size)
        self._in_a_group = in_a_group

    def _start(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        super()._start(
            WORLD_SIZE=str(self._size),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=str(port),
            GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
            CUDA_VISIBLE_DEVICES="",
        )
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory())
        self.run(_join_group, self._in_a_group and os.path.join(folder, "store"))


def train_py(arguments, processes=None, fresh=False, before=()):
    """For a Process: becomes ``tools/train.py``, under torchrun if there are ``processes``.

    Only a ``fresh`` interpreter can have a command ``before`` it, or show what goes wrong as Python exits.
    """
    command = [str(ROOT / "tools/train.py"), *map(str, arguments)]
    torchrun = [f"--nproc-per-node={processes}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    torchrun += ["--local-addr=127.0.0.1"]
    if fresh:
        launcher = ["-m", "torch.distributed.run", *torchrun] if processes else []
        command = [*map(str, before), sys.executable, *launcher, *command]
        os.execvpe(command[0], command, {**os.environ, "OMP_NUM_THREADS": "1"})
    elif processes:
        importlib.import_module("torch").set_num_threads(1)
        main = importlib.import_module("torch.distributed.run").main
        main([*torchrun, "--start-method=fork", "--run-path", *command])
    else:
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")


def started(arguments, **options):
    return Process(functools.partial(train_py, arguments, **options))


def finished(arguments, **options):
    """The exit status and the output of ``tools/train.py``."""
    with started(arguments, **options) as process:
        return process.wait()
