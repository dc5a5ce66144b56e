"""Real processes over gloo on 127.0.0.1, started once and reused. A hang fails by its timeout."""

import datetime
import importlib
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback

import torch

from support.forks import forks

TIMEOUT = 240


def _serve(rank, size, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TIMEOUT)
    torch.distributed.init_process_group(
        "gloo", f"file://{store}", rank=rank, world_size=size, timeout=timeout
    )
    while True:
        module, name, args = connection.recv()
        try:
            connection.send((None, getattr(importlib.import_module(module), name)(*args)))
        except BaseException:
            connection.send((traceback.format_exc(), None))


class Ranks:
    def __init__(self, size):
        self._size, self._processes = size, []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        self._connections = []
        for rank in range(self._size):
            ours, theirs = forks.Pipe()
            arguments = rank, self._size, os.path.join(self._folder.name, "store"), theirs
            self._processes.append(forks.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._connections.append(ours)

    def run(self, function, *args):
        """Each rank's result. After a failure the ranks may be out of step, so they are replaced."""
        if not self._processes:
            self._start()
        for connection in self._connections:
            connection.send((function.__module__, function.__name__, args))
        results, deadline = {}, time.monotonic() + TIMEOUT
        try:
            while waiting := [c for c in self._connections if c not in results]:
                ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
                assert ready, f"{len(waiting)} of {self._size} ranks hung in {function.__name__}"
                for connection in ready:
                    failure, results[connection] = connection.recv()
                    assert failure is None, f"rank {self._connections.index(connection)}: {failure}"
        except BaseException:
            self.stop()
            raise
        return [results[connection] for connection in self._connections]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes = []
