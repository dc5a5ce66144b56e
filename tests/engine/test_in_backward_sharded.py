"""Stepping in backward under accelerate's FSDP2, HSDP and CPU offload, whose order of work torch decides."""

import copy

import pytest
import torch
from support.processes import Ranks
from torch import nn

import mmopt_plugin


def blocks(device):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(640, 640) for _ in range(6))).to(device)


@pytest.mark.gpu
def test_accelerates_fsdp2_keeps_loaded_state_and_steps_in_the_last_micro_batch(card, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    model, inputs = blocks("cuda"), torch.randn(4, 640, device="cuda")
    earlier = mmopt_plugin.CautiousCAME(model.parameters(), backend="reference")
    model(inputs).sum().backward()
    earlier.step()
    earlier.zero_grad()
    saved, optimizer = (
        earlier.state_dict(),
        mmopt_plugin.CautiousCAME(model.parameters(), backend="reference"),
    )
    optimizer.load_state_dict(saved)
    with card.as_rank_0_of_2(), monkeypatch.context() as patch:
        patch.setenv("ACCELERATE_USE_FSDP", "true")
        try:
            plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
            accelerator = accelerate.Accelerator(fsdp_plugin=plugin, gradient_accumulation_steps=3)
            model, optimizer = accelerator.prepare(model, optimizer)
            mmopt_plugin.step_in_backward(optimizer, max_grad_norm=None)
            shard = optimizer.state[model[0].weight]["exp_avg"].to_local()
            assert torch.equal(shard.cpu(), saved["state"][0]["exp_avg"][:320].cpu())
            inputs = inputs.to(accelerator.device)
            for steps in (1, 1, 2, 2, 2, 3):
                with accelerator.accumulate(model):
                    accelerator.backward(model(inputs).sum())
                    assert {state["step"] for state in optimizer.state.values()} == {steps}
                    optimizer.step()
                    optimizer.zero_grad()
        finally:
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
            accelerate.state.GradientState._reset_state()


@pytest.mark.gpu
def test_an_offloaded_gradient_is_awaited(card):
    """Before 2.13, torch calls the hook as this test does: right after it has begun the copy."""
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    with card.as_rank_0_of_2():
        torch.distributed.init_process_group("nccl")
        mesh = torch.distributed.init_device_mesh("cuda", (2,))
        layer = fully_shard(nn.Linear(1024, 1024, bias=False), mesh=mesh, offload_policy=CPUOffloadPolicy())
        optimizer = mmopt_plugin.Lion(layer.parameters(), lr=1.0, backend="reference")
        mmopt_plugin.step_in_backward(optimizer, max_grad_norm=None)
        ((number, ours),) = layer.weight._post_accumulate_grad_hooks.items()

        def still_on_its_way(weight):
            rows = weight.grad.to_local()
            card.downloads.append((rows.zero_(), torch.ones_like(rows)))
            ours(weight)

        layer.weight._post_accumulate_grad_hooks[number] = still_on_its_way
        weight = layer.weight
        before = copy.deepcopy(weight.detach().to_local())
        layer(torch.ones(1, 1024, device="cuda")).sum().backward()
        torch.testing.assert_close(weight.detach().to_local(), before - 1)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.6", reason="needs FSDP2")
def test_hsdp_frees_its_gradients_and_reentrant_checkpoints_their_blocks():
    from support import sharded_runs

    with Ranks(2) as ranks:
        assert max(ranks.run(sharded_runs.most_gradient_buffers_under_hsdp)) <= 3
        assert max(ranks.run(sharded_runs.most_whole_blocks_under_reentrant_checkpoints)) <= 3
