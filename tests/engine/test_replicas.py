"""Under DDP, Muon's processes share its iteration. One that does all of it alone is the oracle."""

import pytest
from support import replica_runs as on_rank
from support.processes import Ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks():
    pools = {size: Ranks(size) for size in (2, 4)}
    yield pools
    for pool in pools.values():
        pool.stop()


@pytest.mark.parametrize("way", on_rank.WAYS)
def test_each_matrix_is_iterated_once_to_the_bits_of_one_process(way, ranks):
    shares = ranks[2].run(on_rank.share_of_the_work, way)
    assert sum(shares) == pytest.approx(1) and max(shares) < 0.6


@pytest.mark.parametrize(
    ("machines", "settings", "total"),
    [
        ("aaaa", {}, 1),
        ("aabb", {}, 2),
        ("aaab", {}, 2),
        ("aabb", dict(share_across_machines=True), 1),
        ("aaaa", dict(share_work=False), 4),
    ],
    ids=str,
)
def test_each_machine_does_the_work_once(machines, settings, total, ranks):
    assert sum(ranks[4].run(on_rank.share_of_the_work, "wrapped later", settings, machines)) == pytest.approx(
        total
    )


def test_results_travel_while_the_next_round_is_computed(ranks):
    for events in ranks[2].run(on_rank.order_of_work):
        assert events.startswith("iterate send iterate send wait") and events.endswith("wait")


@pytest.mark.parametrize("what", ["weights", "gradients", "momentum", "later gradients"])
def test_unequal_copies_are_an_error_on_every_rank_before_any_weight_moves(what, ranks):
    assert all("share_work=False" in message for message in ranks[2].run(on_rank.refusal_of_unequal, what))


@pytest.mark.parametrize("how", ["unwrapped", "declared", "out of its wrapper", "after the other has joined"])
def test_a_model_that_trains_on_one_rank_alone_goes_on(how, ranks):
    (said, _) = ranks[2].run(on_rank.trains_alone, how)
    assert said.count("does all of its Newton-Schulz") == 1


def test_a_late_rank_costs_one_steps_sharing(ranks):
    assert ranks[2].run(on_rank.shared_steps_with_a_late_rank) == [[True, False, True]] * 2


@pytest.mark.parametrize("name", ["ZeRO", "ignored weights"])
def test_weights_that_are_no_copies_are_not_shared(name, ranks):
    assert ranks[2].run(on_rank.steps_as_without_sharing, name) == [None] * 2


def test_a_runner_shares(ranks, tmp_path):
    assert "among 2 processes" in ranks[2].run(on_rank.log_of_a_runner, tmp_path)[0]
