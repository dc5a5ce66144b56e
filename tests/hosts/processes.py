"""Runs a script in a fresh interpreter, with a limit that also ends the processes that it forks."""

import os
import signal
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def run_script(name, *arguments, timeout=240):
    path = os.pathsep.join([str(HERE.parents[1]), str(HERE.parent), os.environ.get("PYTHONPATH", "")])
    process = subprocess.Popen(
        [sys.executable, str(HERE / name), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise AssertionError(f"{name} hung:\n{process.communicate()[0][-4000:]}") from None
    assert process.returncode == 0, output[-4000:]
    return output
