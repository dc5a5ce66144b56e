"""ZeRO-1 on two ranks. What they check is in zero_ranks.py."""

import pytest
from support.processes import outcomes_of

from mmopt_plugin.optimizers import OPTIMIZERS

SCENARIOS = [*OPTIMIZERS, "accelerate", "runner"]


@pytest.fixture(scope="module")
def outcomes():
    return outcomes_of("zero_ranks.py", SCENARIOS)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_two_ranks_step_and_resume_as_one(scenario, outcomes):
    assert outcomes[scenario] == "passed", outcomes[scenario]
