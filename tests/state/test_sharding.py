"""The same update on any number of processes: FSDP2, distributed checkpoints, DDP and FSDP1."""

import shutil

import pytest
import torch
from support import sharded_runs as on_rank
from support.optimizer_cases import (
    BF16,
    BY_NAME,
    COMPILED,
    CPU,
    DATA,
    DISTINCT,
    FP32,
    ONE_OF_EACH,
    RELEASED,
    Run,
    every_distinct_case,
)
from support.processes import Ranks

from tools.benchmarks.sharding import cost_per_rank
from tools.model_shapes import shapes_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:factoring")]
one_of_each = pytest.mark.parametrize("name", ONE_OF_EACH)


def compiled_once(name, dtype):
    """Fill Numba's cache here, or each rank would compile the same kernels."""
    Run(BY_NAME[name], CPU, on_rank.SHAPES, dtype).steps(1)


def narrowest_dtype(name):
    return BF16 if name in COMPILED[BF16] else FP32


@pytest.fixture(scope="module")
def ranks():
    pools = {size: Ranks(size) for size in (1, 2, 3, 4)}
    yield pools
    for pool in pools.values():
        pool.stop()


@pytest.mark.parametrize(
    ("name", "dtype", "size"),
    [(name, dtype, 2 + i % 2) for dtype in (FP32, BF16) for i, name in enumerate(COMPILED[dtype])],
    ids=str,
)
def test_fsdp2_gives_the_single_process_result_on_fused_kernels(name, dtype, size, ranks):
    compiled_once(name, dtype)
    for backends, _ in ranks[size].run(on_rank.follows_one_process, name, dtype, {}):
        assert backends.get("reference", 0) == (7 * 15 + 5 * 27 if name == "CAME" else 0)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("CAME8BitWrapper", dict(factoring="trailing")),
        ("CAME", dict(ams_bound=True, weight_decouple=False)),
        ("CautiousCAME", dict(factoring="trailing")),
        ("CautiousCAME", dict(backend="reference", optim_bits=32)),
        ("CautiousMuon", dict(backend="reference", optim_bits=32, cautious=False)),
        ("AdamW8bit", dict(cautious=True, backend="reference")),
        ("LARS8bit", dict(percentile_clipping=10)),
        *((case.name, dict(backend="reference")) for case in DISTINCT),
    ],
)
def test_so_does_the_reference_path(name, settings, ranks):
    for backends, _ in ranks[3].run(on_rank.follows_one_process, name, torch.float32, settings):
        assert backends["reference"] > 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.parametrize(
    "name",
    ["CautiousCAME-4bit", "CautiousMuon", "AdamW8bit", "DoWG8bit", "LARS8bit"],
)
def test_so_do_the_triton_kernels(name, ranks):
    arguments = name, torch.bfloat16, dict(backend="triton"), None, [(11, 40), (1, 72)]
    assert [backends for backends, _ in ranks[2].run(on_rank.follows_one_process, *arguments)] == [
        {"triton": 512}
    ] * 2


@one_of_each
def test_ranks_on_different_back_ends_still_agree(name, ranks):
    first, second = ranks[2].run(on_rank.follows_with_a_back_end_per_rank, name)
    assert "cpu" in first and "cpu" not in second


@one_of_each
def test_a_mesh_that_replicates_and_shards(name, ranks):
    results = ranks[4].run(on_rank.follows_one_process, name, narrowest_dtype(name), {}, (2, 2))
    assert len({digest for _, digest in results}) == 1
    if BY_NAME[name].skips_whole_tensors:
        assert ranks[4].run(on_rank.skips_a_bad_gradient_of_the_last_rank, name, (2, 2)) == [2] * 4


@every_distinct_case
def test_a_bad_gradient_on_one_rank_is_skipped_on_all(case, ranks):
    assert ranks[3].run(on_rank.skips_a_bad_gradient_of_the_last_rank, case.name) == [2] * 3


@every_distinct_case
def test_collectives_are_few_and_small(case, ranks):
    shapes = [(200, 100), (8,)]
    (few, _), (many, _) = (
        ranks[2].run(on_rank.collectives_of_a_step, case.name, copies * shapes, case.settings)[0]
        for copies in (1, 9)
    )
    assert len(few) == len(many) == {"CAME": 2, "Muon": 5}.get(case.algorithm, 1)
    if case.algorithm == "Muon":  # each matrix goes to one rank and back
        assert ["alltoall" in operator for operator, _ in few[1:3]] == [True, True]
        del few[1:3]
    assert all("allreduce" in operator and size < 200 * 100 / 10 for operator, size in few)


@pytest.mark.parametrize("name", ["CAMEWrapper", "CAME8BitWrapper", "Lion8bit"])
def test_the_documented_costs_are_what_two_ranks_hold_and_send(name, ranks):
    shapes = shapes_of("sana-1.6b", blocks=1)
    collectives, state = ranks[2].run(on_rank.collectives_of_a_step, name, shapes, dict(lr=1e-4))[0]
    assert (state, sum(size for _, size in collectives)) == cost_per_rank(name, shapes, ranks=2)


def test_muon_iterates_each_matrix_on_one_rank_and_shares_the_work(ranks):
    operations = ranks[3].run(on_rank.operations_of_muon)
    assert sum(operations) == on_rank.operations_of_muon(sharded=False)
    assert max(operations) < 1.3 * min(operations)


def test_unsupported_placements_are_an_error(ranks):
    assert ranks[2].run(on_rank.rejects_unsupported_placements) == [None, None]


@pytest.mark.parametrize("case", [*DISTINCT, BY_NAME["LARS"]], ids=lambda case: case.name)  # no momentum
def test_distributed_checkpoints_resume_exactly_and_reshard(case, ranks, tmp_path):
    dtype = narrowest_dtype(case.name)

    def resume(size, load_from, folder):
        previous = load_from and tmp_path / load_from
        return ranks[size].run(on_rank.save_after_two_steps, case.name, dtype, tmp_path / folder, previous)[0]

    _, uninterrupted = resume(2, None, "a")
    assert resume(2, "a", "b")[0] == uninterrupted
    resume(3, "a", "c")  # each of these compares itself with one uninterrupted process
    resume(1, "c", "d")


@pytest.mark.parametrize("case", RELEASED, ids=lambda case: case.name)
def test_the_releases_distributed_checkpoint_keeps_loading(case, ranks, tmp_path):
    shutil.unpack_archive(DATA / "format_1_distributed.zip", tmp_path)
    assert ranks[2].run(on_rank.continues_from_the_release, case.name, tmp_path) == [None, None]


@pytest.mark.parametrize(
    "name",
    [
        "CAME8BitWrapper",
        "CAME",
        "CautiousCAME",
        "CautiousCAME-4bit",
        "CautiousMuon",
        "AdamW8bit",
        "CAdamW",
        "DoWG8bit",
        "LARS8bit",
    ],
)
def test_state_moves_between_whole_and_sharded(name, ranks):
    assert ranks[3].run(on_rank.moves_between_whole_and_sharded_state, name) == [None] * 3


@pytest.mark.parametrize("case", [c for c in DISTINCT if c.algorithm != "Muon"], ids=lambda case: case.name)
def test_an_export_of_shards_is_that_of_one_process(case, ranks):
    assert ranks[3].run(on_rank.exports_like_one_process, case.name) == [None] * 3


def test_stepping_in_backward_is_refused_for_replicas(ranks):
    assert ranks[2].run(on_rank.refuses_to_step_in_backward) == [None] * 2


@pytest.mark.parametrize(
    ("name", "sums", "micro_batches"), [("CautiousCAME", 2, 2), ("CautiousMuon", 2, 1), ("AdamW", 1, 2)]
)
def test_fsdp2_steps_in_backward_with_one_message_for_each_bucket_and_pass(name, sums, micro_batches, ranks):
    all_reduces = ranks[2].run(on_rank.steps_in_backward_as_in_a_plain_step, name, None, micro_batches)
    assert all_reduces == [3 * sums] * 2


def test_hybrid_sharding_steps_in_backward_too(ranks):
    assert len(ranks[4].run(on_rank.steps_in_backward_as_in_a_plain_step, "CautiousCAME", (2, 2), 1)) == 4


@pytest.mark.parametrize(("size", "mesh_shape", "messages"), [(2, None, 2), (4, (2, 2), 4)])
def test_a_clip_in_backward_is_one_processs_for_one_more_message_a_bucket(size, mesh_shape, messages, ranks):
    expected, expected_norm, _ = on_rank.clips_in_backward(sharded=False)
    for results, norm, all_reduces in ranks[size].run(on_rank.clips_in_backward, mesh_shape):
        torch.testing.assert_close(results, expected, rtol=0, atol=1e-7)  # they move by up to 1e-4
        assert norm == pytest.approx(expected_norm, rel=1e-5)
        assert all_reduces == 3 * messages + 10 * bool(mesh_shape)  # FSDP2 has its own for replicas


@pytest.mark.parametrize("name", COMPILED[BF16])
def test_ddp_replicas_stay_identical_in_bf16(name, ranks):
    assert len(set(ranks[3].run(on_rank.replica_weights, name))) == 1


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_gets_one_warning_where_it_changes_the_rule(use_orig_params, ranks):
    for (message,) in ranks[2].run(on_rank.warnings_under_fsdp1, "CAMEWrapper", use_orig_params):
        assert "FSDP1" in message and "fully_shard" in message
    assert ranks[2].run(on_rank.warnings_under_fsdp1, "Lion", use_orig_params) == [[], []]


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("name", ["CautiousCAME", "CautiousMuon"])
def test_fsdp1_is_refused_where_no_original_does_the_same(name, use_orig_params, ranks):
    for message in ranks[2].run(on_rank.refusal_under_fsdp1, name, use_orig_params):
        assert "FSDP1" in message and "fully_shard" in message
