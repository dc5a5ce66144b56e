"""ZeRO-1. What the ranks check is in zero_ranks.py."""

import pytest
from hosts.processes import run_script


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_every_optimizer_and_a_runner_on_two_ranks(tmp_path, backend):
    assert "all ranks agree" in run_script("zero_ranks.py", tmp_path, backend)
