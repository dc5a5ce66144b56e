"""How the Triton back end shares out work on a GPU. These are counts, so they need none."""

import math

import numpy as np
import pytest
import torch
from support.optimizer_cases import BY_NAME

from mmopt_plugin.backends import table
from mmopt_plugin.backends.param_info import ParamInfo
from mmopt_plugin.optimizers.base import engine_of
from mmopt_plugin.state.sharding import Shard

batch = pytest.importorskip("mmopt_plugin.backends.triton.batch")

# The matrices of one of Sana-1.6B's 20 blocks.
SANA_BLOCK = [*8 * [(2240, 2240)], (11200, 2240, 1, 1), (2240, 5600, 1, 1)]
WITH_ROWS = ["CAMEWrapper", "CAME8BitWrapper", "AdamW8bit", "Lion8bit", "CAdamW"]


def slot_of(name, shape, ranks=1, **settings):
    """The first rank's part of a weight, without its memory."""
    optimizer = BY_NAME[name].cls([torch.zeros(1)], lr=0.1, **settings)
    group = {**optimizer.param_groups[0], "min_8bit_size": 0}
    rule = engine_of(optimizer).algorithm.rule(shape, group, {})
    shard = Shard(shape, (math.ceil(shape[0] / ranks), *shape[1:]))
    param = torch.empty(shard.local_shape, device="meta")
    param.grad = torch.empty_like(param)
    return ParamInfo(param, {}, shard, rule, 0, True, torch.zeros(2))


def tile_sizes(info):
    sizes = batch.sizes_of(info)
    edges = np.arange(sizes["tiles"] + 1) * sizes["tile_rows"] * sizes["columns"]
    return np.diff(edges.clip(max=sizes["numel"]))


def busy_share(info):
    """The elements, as a share of the lanes of all the chunks that cover them."""
    sizes, chunk = batch.sizes_of(info), batch.chunk_shape(info)
    blocks = np.diff([*range(0, sizes["columns"], sizes["block"]), sizes["columns"]])
    across = np.ceil(blocks / chunk.columns).sum()
    down = np.ceil(tile_sizes(info) / sizes["columns"] / chunk.rows).sum()
    return sizes["numel"] / (down * across * chunk.rows * chunk.columns)


@pytest.mark.parametrize("name", [*WITH_ROWS, "AdamW"])
@pytest.mark.parametrize("rank", [4, 8, 16, 32, 64, 128, 256])
def test_lora_matrices_keep_the_lanes_busy(name, rank):
    assert busy_share(slot_of(name, (1152, rank))) >= 0.9
    assert busy_share(slot_of(name, (rank, 1152))) >= 0.75


@pytest.mark.parametrize("name", WITH_ROWS)
def test_no_row_length_idles_more_than_half_of_the_lanes(name):
    shares = {columns: busy_share(slot_of(name, (1024, columns))) for columns in range(2, 600)}
    assert min(shares.values()) >= 0.5, min(shares, key=shares.get)


@pytest.mark.parametrize("name", ["CAME8BitWrapper", "AdamW8bit", "Lion8bit", "DoWG8bit", "LARS8bit"])
@pytest.mark.parametrize("columns", [3, 8, 9, 32, 33, 129, 256, 257, 2048, 5600])
def test_a_block_of_the_default_size_is_computed_once(name, columns):
    info = slot_of(name, (64, columns), **({"momentum": 0.9} if name == "LARS8bit" else {}))
    chunk = batch.chunk_shape(info)
    assert any(info.rule.codes) and chunk.kept * chunk.columns >= batch.sizes_of(info)["block"]


@pytest.mark.parametrize("name", ["CAMEWrapper", "CAME8BitWrapper", "AdamW8bit", "Lion"])
def test_a_rank_of_eight_has_many_even_tiles(name):
    tiles = np.concatenate([tile_sizes(slot_of(name, shape, ranks=8)) for shape in SANA_BLOCK])
    assert tiles.sum() * 8 == sum(map(math.prod, SANA_BLOCK))
    assert 20 * len(tiles) >= 132 * 16  # an H100's multiprocessors, and the most programs that each holds
    assert tiles.max() <= 1.5 * tiles.mean()


@pytest.mark.parametrize("ranks", [1, 2, 8, 64])
def test_partial_sums_take_little_room_on_any_rank(ranks):
    """They are those of one slice at a time, out of all of Sana-1.6B."""
    infos = 20 * [slot_of("CAMEWrapper", shape, ranks) for shape in SANA_BLOCK]
    tiles = np.array([len(tile_sizes(info)) for info in infos])
    edges = np.cumsum([0, *tiles * [len(info.sums[0]) for info in infos]])
    floats = max(edges[end] - edges[start] for start, end in batch._slices(edges, tiles.sum()))
    assert floats <= 0.017 * 20 * sum(map(math.prod, SANA_BLOCK))


@pytest.mark.parametrize("name", [*WITH_ROWS, "AdamW"])
@pytest.mark.parametrize("columns", [1, 4, 27, 64, 200, 300, 2240, 5600])
@pytest.mark.parametrize("block_size", [8, 100, 2048, 3000])
def test_the_first_use_check_runs_the_kernels_that_the_weight_will(name, columns, block_size, monkeypatch):
    def slot_with(columns, block_size):
        takes_blocks = "block_size" in BY_NAME[name].settings
        return slot_of(name, (9, columns), **({"block_size": block_size} if takes_blocks else {}))

    monkeypatch.setattr(batch, "INTERPRETED", False)
    monkeypatch.setattr(batch, "_is_aligned", lambda info: batch.sizes_of(info)["columns"] % 4 == 0)
    info = slot_with(columns, block_size)
    variant, *sizes = batch.probe_of(info)
    assert batch.chunk_shape(slot_with(*sizes)) == batch.chunk_shape(info)
    assert not table.has_rows(info.rule) or batch.variant_of(slot_with(*sizes))[0] == variant
