"""Runs a script of scenarios in a fresh interpreter, so that many tests share the cost of its imports."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

HERE = Path(__file__).parent


def outcome_of(scenario, *arguments):
    try:
        scenario(*arguments)
    except Exception:
        return traceback.format_exc()
    return "passed"


def report(run):
    """For the script: ``run`` gives the outcome of each scenario that the command line names."""
    _, path, *scenarios = sys.argv
    Path(path).write_text(json.dumps({name: run(name) for name in scenarios}))


def outcomes_of(script, scenarios, timeout=600):
    """For the tests. The limit also ends the processes that the script forks."""
    path = os.pathsep.join([str(HERE.parents[1]), str(HERE.parent), os.environ.get("PYTHONPATH", "")])
    with tempfile.NamedTemporaryFile() as outcomes:
        process = subprocess.Popen(
            [sys.executable, HERE / script, outcomes.name, *scenarios],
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
            raise AssertionError(f"{script} hung:\n{process.communicate()[0][-4000:]}") from None
        assert process.returncode == 0, output[-4000:]
        return json.load(outcomes)
