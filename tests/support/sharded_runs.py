"""What each rank does in the sharding tests. A single process in the same rank is the oracle."""

import functools
import hashlib
import math
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.flop_counter import FlopCounterMode

from mmopt_plugin import build_optimizer, shard_model, step_in_backward
from mmopt_plugin.optimizers import report
from support.optimizer_cases import (
    BY_NAME,
    COMPILED,
    assert_moved_alike,
    assert_same_bits,
    gradient,
    noise,
    weights,
)

# Uneven shards, shards that are empty on all ranks but one, vectors, and both kinds of convolution.
SHAPES = [(11, 40), (1, 70), (2, 50), (7,), (1,), (7, 15, 1, 1), (5, 3, 3, 3)]


@functools.cache
def mesh_of(shape=None):
    names = None if shape is None else ("replicate", "shard")
    return init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)


class Model(torch.nn.Module):
    """Its gradient is its input, so that any number of ranks sees exactly the same gradients."""

    def __init__(self, shapes, dtype):
        super().__init__()
        self.weights = torch.nn.ParameterList(weights(shapes, dtype))

    def forward(self, grads):
        return sum((weight * grad).sum() for weight, grad in zip(self.weights, grads, strict=True))


class Training:
    def __init__(self, name, mesh=None, dtype=torch.float32, shapes=SHAPES, **settings):
        self.model, self.shapes, self.dtype = Model(shapes, dtype), shapes, dtype
        self.start = self.weights()
        if mesh is not None:
            fully_shard(self.model, mesh=mesh)
        self.optimizer = BY_NAME[name].cls(self.model.parameters(), **{**BY_NAME[name].settings, **settings})

    def backward(self, step):
        self.optimizer.zero_grad()
        # Multiples of 1/16, and of 3, survive being averaged over up to four ranks in any dtype.
        grads = [3 * (8 * gradient(shape, i, step)).round() / 16 for i, shape in enumerate(self.shapes)]
        self.model([grad.to(self.dtype) for grad in grads]).backward()

    def steps(self, count, first=0):
        for step in range(first, first + count):
            self.backward(step)
            self.optimizer.step()
        return self

    def weights(self):
        whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in self.model.parameters())
        return [weight.detach().clone() for weight in whole]

    def assert_follows(self, alone, name):
        tolerance = BY_NAME[name].tolerance / 10 if self.dtype == torch.float32 else 2e-2
        assert_moved_alike(self.weights(), alone.weights(), alone.start, tolerance)


def digest(tensors):
    return hashlib.sha256(b"".join(t.detach().float().numpy().tobytes() for t in tensors)).hexdigest()


def follows_one_process(name, dtype, settings, mesh_shape=None, shapes=SHAPES):
    sharded = Training(name, mesh_of(mesh_shape), dtype, shapes, **settings).steps(3)
    alone = Training(name, None, dtype, shapes, **{**settings, "backend": "reference"}).steps(3)
    sharded.assert_follows(alone, name)
    assert report.state_bytes(sharded.optimizer) == report.state_bytes(alone.optimizer)
    return report.backends(sharded.optimizer), digest(sharded.weights())


def follows_with_a_back_end_per_rank(name):
    return follows_one_process(name, torch.float32, dict(backend=["cpu", "reference"][dist.get_rank()]))[0]


def skips_a_bad_gradient_of_the_last_rank(name, mesh_shape=None):
    shapes = [(12, 40), (6,), (12, 40)]
    sharded, alone = (Training(name, mesh, shapes=shapes).steps(1) for mesh in (mesh_of(mesh_shape), None))
    for training in (sharded, alone):
        training.backward(1)
        for param, value in zip(training.model.parameters(), (math.nan, 1e20), strict=False):
            if training is alone:
                param.grad.view(-1)[-1] = value
            elif dist.get_rank() == dist.get_world_size() - 1:
                param.grad.to_local().view(-1)[-1] = value
        with pytest.warns(RuntimeWarning, match="non-finite"):
            training.optimizer.step()
    sharded.steps(1, first=2).assert_follows(alone.steps(1, first=2), name)
    return sharded.optimizer.nonfinite_count


class _Traffic(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.collectives = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # so that the collectives inside a DTensor operation are seen too
        if "c10d" in operator.namespace:
            tensors = [t for t in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(t)]
            self.collectives.append((operator.__name__, sum(t.numel() * t.element_size() for t in tensors)))
        return operator(*args, **(kwargs or {}))


def collectives_of_a_step(name, shapes, settings):
    """(operator, bytes) for the first step, and this rank's bytes of state after it."""
    params = []
    for shape in shapes:
        rows = torch.ones(shape[0], 1, device="meta").chunk(dist.get_world_size())[dist.get_rank()]
        stride = torch.empty(shape, device="meta").stride()
        local = torch.ones(len(rows), *shape[1:])
        params.append(
            DTensor.from_local(local, mesh_of(), [Shard(0)], shape=torch.Size(shape), stride=stride)
        )
        params[-1].grad = params[-1].clone()
    optimizer = BY_NAME[name].cls([dict(params=[param]) for param in params], **settings)
    with _Traffic() as traffic:
        optimizer.step()
    state = [value for each in optimizer.state.values() for value in each.values() if torch.is_tensor(value)]
    local_state = [value.to_local() if isinstance(value, DTensor) else value for value in state]
    return traffic.collectives, sum(value.numel() * value.element_size() for value in local_state)


def operations_of_muon(sharded=True):
    """With parts that the shards' edges cut through."""
    shapes = [(22, 40), (40, 22), (8, 6, 2, 2), (2, 6, 20)] * 3  # the last is a stack of two experts
    training, alone = (
        Training("CautiousMuon", mesh, shapes=shapes) for mesh in (mesh_of() if sharded else None, None)
    )
    for each in (training, alone):
        each.optimizer.param_groups[0]["split"] = 2
    training.backward(0)
    with FlopCounterMode(display=False) as counter:
        training.optimizer.step()
    training.assert_follows(alone.steps(1), "CautiousMuon")
    return counter.get_total_flops()


def rejects_unsupported_placements():
    good = distribute_tensor(noise((4, 4), 0), mesh_of(), [Shard(0)])
    good.grad = good.clone()
    for weight, grad in [(Shard(1), Shard(1)), (Partial(), Partial()), (Replicate(), Partial())]:
        bad = DTensor.from_local(torch.ones(4, 4), mesh_of(), [weight])
        bad.grad = DTensor.from_local(torch.ones(4, 4), mesh_of(), [grad])
        with pytest.raises(ValueError, match=r"parameter 1 .*placements"):
            BY_NAME["CAME"].cls([good, bad]).step()
    assert_same_bits([good.full_tensor()], [noise((4, 4), 0)])


def save_after_two_steps(name, dtype, folder, load_from=None):
    """Resume from ``load_from``, take two steps, and save. Returns the weights then, and two steps on."""
    training, first = Training(name, mesh_of(), dtype, **(dict(lr=123.0) if load_from else {})), 0
    if load_from:
        model, optimizer = get_state_dict(training.model, training.optimizer)
        assert_same_bits(training.weights(), training.start)
        loaded = {"model": model, "optimizer": optimizer, "step": 0}
        dcp.load(loaded, checkpoint_id=load_from)
        set_state_dict(
            training.model, training.optimizer, model_state_dict=model, optim_state_dict=loaded["optimizer"]
        )
        first = loaded["step"]
    halfway = digest(training.steps(2, first).weights())
    training.assert_follows(Training(name, None, dtype).steps(first + 2), name)
    model, optimizer = get_state_dict(training.model, training.optimizer)
    dcp.save({"model": model, "optimizer": optimizer, "step": first + 2}, checkpoint_id=folder)
    return halfway, digest(training.steps(2, first + 2).weights())


def continues_from_the_release(name, folder):
    """The checkpoint has one group per parameter, from ``build_optimizer``, after two steps on two ranks."""
    training = Training(name, mesh_of(), torch.bfloat16 if "8" in name else torch.float32, [(9, 40), (7,)])
    backend = "cpu" if name in COMPILED[training.dtype] else "reference"
    training.optimizer = build_optimizer(
        training.model, {**BY_NAME[name].settings, "type": name, "lr": 123.0, "backend": backend}
    )
    model, optimizer = get_state_dict(training.model, training.optimizer)
    loaded = {name: {"model": model, "optimizer": optimizer}, "expected": {name: training.weights()}}
    dcp.load(loaded, checkpoint_id=folder)
    saved = dict(model_state_dict=model, optim_state_dict=loaded[name]["optimizer"])
    set_state_dict(training.model, training.optimizer, **saved)
    halfway = training.weights()
    assert_moved_alike(training.steps(2, first=2).weights(), loaded["expected"][name], halfway)


def moves_between_whole_and_sharded_state(name):
    alone, sharded = Training(name).steps(2), Training(name, mesh_of())
    whole = StateDictOptions(full_state_dict=True)
    model, _ = get_state_dict(alone.model, alone.optimizer)
    set_state_dict(sharded.model, [], model_state_dict=model, optim_state_dict={}, options=whole)
    sharded.optimizer.load_state_dict(alone.optimizer.state_dict())
    sharded.steps(1, first=2).assert_follows(alone.steps(1, first=2), name)

    model, optimizer = get_state_dict(sharded.model, sharded.optimizer, options=whole)
    for again in (Training(name), Training(name, mesh_of())):
        saved = dict(model_state_dict=dict(model), optim_state_dict=optimizer)
        set_state_dict(again.model, again.optimizer, **saved, options=whole)
        again.steps(1, first=3).assert_follows(Training(name).steps(4), name)


def exports_like_one_process(name):
    sharded, alone = (
        Training(name, mesh).steps(1).optimizer.export_state_dict() for mesh in (mesh_of(), None)
    )
    assert sharded["param_groups"] == alone["param_groups"]
    for index, expected in alone["state"].items():
        actual = {
            k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in sharded["state"][index].items()
        }
        torch.testing.assert_close(actual, expected, rtol=0.05, atol=1e-5)


def refuses_to_step_in_backward():
    with pytest.raises(RuntimeError, match=r"before its gradient is averaged.*fully_shard"):
        step_in_backward(Training("Lion").optimizer, max_grad_norm=None)


def blocks_in_backward(name, mesh_shape, *, in_backward=True, sharded=True, **options):
    """Ten blocks, each sharded by itself, of which four fill a bucket. All ranks get one batch."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(512 - i % 2, 511 + i % 2, bias=False) for i in range(10)))
    for layer in model:
        torch.nn.init.orthogonal_(layer.weight)
    for module in [*model, model] if sharded else ():
        fully_shard(module, mesh=mesh_of(mesh_shape))
    optimizer = BY_NAME[name].cls(model.parameters(), lr=1.0 if "LARS" in name else 1e-3)
    handle = step_in_backward(optimizer, **{"max_grad_norm": None, **options}) if in_backward else None
    for step in range(2):
        with _Traffic() as traffic:
            for micro_batch in range(options.get("accumulation_steps", 1)):
                model(noise((2, 512), 10 * step + micro_batch)).square().sum().backward()
            assert all((param.grad is None) == in_backward for param in model.parameters())
            optimizer.step()
            optimizer.zero_grad()
    results = [(param.full_tensor() if sharded else param).detach() for param in model.parameters()]
    return results, handle and handle.grad_norm, sum("allreduce" in op for op, _ in traffic.collectives)


def steps_in_backward_as_in_a_plain_step(name, mesh_shape, micro_batches):
    (ours, _, all_reduces), (plain, _, _) = (
        blocks_in_backward(name, mesh_shape, in_backward=flag, accumulation_steps=micro_batches)
        for flag in (True, False)
    )
    assert_same_bits(ours, plain)
    return all_reduces


def clips_in_backward(mesh_shape=None, sharded=True):
    results, norm, all_reduces = blocks_in_backward(
        "PytorchLARS", mesh_shape, sharded=sharded, max_grad_norm=0.01
    )
    return [weight.numpy() for weight in results], norm.item(), all_reduces


def replica_weights(name):
    torch.manual_seed(dist.get_rank())
    training = Training(name, dtype=torch.bfloat16)
    replica = torch.nn.parallel.DistributedDataParallel(training.model, gradient_as_bucket_view=True)
    for _ in range(4):
        training.optimizer.zero_grad()
        replica([torch.randn(shape, dtype=torch.bfloat16) for shape in SHAPES]).backward()
        training.optimizer.step()
    assert not torch.equal(training.weights()[0], training.start[0])
    return digest(training.weights())


def warnings_under_fsdp1(name, use_orig_params):
    model = FullyShardedDataParallel(
        torch.nn.Linear(8, 8), device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer = BY_NAME[name].cls(model.parameters(), lr=0.1)
        for _ in range(3):
            model(torch.ones(2, 8)).sum().backward()
            optimizer.step()
    return [str(warning.message) for warning in caught if name in str(warning.message)]


def refusal_under_fsdp1(name, use_orig_params):
    try:
        return warnings_under_fsdp1(name, use_orig_params)
    except RuntimeError as error:
        return str(error)


def most_gradient_buffers_under_hsdp():
    """Of twelve blocks, how many have their gradients in memory at once. The result is a plain step's."""
    ends, buffers, most = [], {}, 0

    def count(param):
        nonlocal most
        storage = StorageWeakRef(param.grad.to_local().untyped_storage())
        buffers[storage.cdata] = storage
        most = max(most, sum(not each.expired() for each in buffers.values()))

    for in_backward in (False, True):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(900, 900) for _ in range(12)))
        for module in (*model, model):
            fully_shard(module, mesh=mesh_of((2, 1)))
        optimizer = BY_NAME["Lion"].cls(model.parameters(), backend="reference")
        if in_backward:
            for param in model.parameters():
                param.register_post_accumulate_grad_hook(count)
            step_in_backward(optimizer, max_grad_norm=None)
        model(torch.ones(1, 900)).sum().backward()
        optimizer.step()
        ends.append([param.full_tensor() for param in model.parameters()])
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    return most


def most_whole_blocks_under_reentrant_checkpoints():
    blocks = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(10))
    model, whole_ones, most = torch.nn.Module(), [], 0

    def note(block, _):
        nonlocal most
        whole_ones.append(block.weight)
        most = max(most, len({id(each) for each in whole_ones if each.untyped_storage().nbytes()}))

    def forward(hidden):
        for block in blocks:
            hidden = torch.utils.checkpoint.checkpoint(block, hidden, use_reentrant=True)
        return hidden

    model.blocks, model.forward = blocks, forward
    shard_model(model)
    for block in blocks:
        block.register_forward_pre_hook(note)
    model(torch.ones(1, 8, requires_grad=True)).sum().backward()
    return most
