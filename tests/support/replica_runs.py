"""What each rank does in the tests of Muon under DDP."""

import contextlib
import copy
import datetime
import io
import itertools
import logging

import pytest
import torch
import torch.distributed as dist
from mmengine import Config
from mmengine.runner import Runner
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

from mmopt_plugin import CautiousMuon, build_optimizer
from mmopt_plugin.backends.newton_schulz import NewtonSchulz
from mmopt_plugin.engine import replicas, whole_matrices
from support import toy
from support.muon_models import misleading
from support.optimizer_cases import assert_same_bits, gradient

_SETTINGS = dict(lr=1e-2, min_8bit_size=64, backend="reference")
WAYS = ["wrapped model", "wrapped later", "constructor", "declared", "kernels"]


class Model(torch.nn.Module):
    """Its gradient depends only on the step, so that any number of ranks sees exactly the same."""

    def __init__(self):
        super().__init__()
        self.body = misleading()

    def forward(self, step):
        grads = (
            (8 * gradient(p.shape, index, step)).round() / 16 for index, p in enumerate(self.parameters())
        )
        return sum((weight * grad).sum() for weight, grad in zip(self.parameters(), grads, strict=True))


def train(model, optimizer, steps):
    """Return the operations of the last step."""
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        with FlopCounterMode(display=False) as counter:
            optimizer.step()
    return counter.get_total_flops()


def alone(steps, **settings):
    optimizer = CautiousMuon(model := Model(), share_work=False, **{**_SETTINGS, **settings})
    return model, optimizer, train(model, optimizer, steps)


@contextlib.contextmanager
def impatient(seconds):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replicas, "_PATIENCE", datetime.timedelta(seconds=seconds))
        yield


@contextlib.contextmanager
def logged():
    logging.getLogger("mmopt_plugin").addHandler(handler := logging.StreamHandler(io.StringIO()))
    yield handler.stream
    logging.getLogger("mmopt_plugin").removeHandler(handler)


def share_of_the_work(way, settings=None, machines="aa"):
    backend = "cpu" if way == "kernels" else "reference"
    expected, unshared, whole = alone(range(3), backend=backend)
    model, settings = Model(), {**_SETTINGS, "backend": backend, **(settings or {})}
    if way == "declared":
        wrapped, optimizer = model, CautiousMuon(model, share_work=True, **settings)
    elif way == "wrapped model":
        optimizer = CautiousMuon(wrapped := DistributedDataParallel(model), **settings)
    else:
        config = dict(settings, type="CautiousMuon")
        optimizer = (
            build_optimizer(model, config) if way == "constructor" else CautiousMuon(model, **settings)
        )
        wrapped = DistributedDataParallel(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GROUP_RANK", machines[dist.get_rank()])
        train(wrapped, optimizer, [0])
        optimizer.load_state_dict(optimizer.state_dict())  # as accelerate does
        own = train(wrapped, optimizer, [1, 2])
    assert_same_bits(list(model.parameters()), list(expected.parameters()))
    if dist.get_rank() == 0:  # which must need no other rank
        torch.testing.assert_close(
            optimizer.state_dict()["state"], unshared.state_dict()["state"], rtol=0, atol=0
        )
    return own / whole


def order_of_work():
    events, apply_, broadcast = [], NewtonSchulz.apply_, dist.broadcast

    class Transfer:
        def __init__(self, *args, **kwargs):
            events.append("send")
            self.work = broadcast(*args, **kwargs)

        def wait(self):
            events.append("wait")
            self.work.wait()

    params = [torch.ones(8, 8, requires_grad=True) for _ in range(6)]
    sum(param.sum() for param in params).backward()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(whole_matrices, "_LEAST_ROUND", 1)
        patch.setattr(NewtonSchulz, "apply_", lambda *args: events.append("iterate") or apply_(*args))
        patch.setattr(dist, "broadcast", Transfer)
        CautiousMuon(params, share_work=True, **_SETTINGS).step()
    return " ".join(event for event, _ in itertools.groupby(events))


def refusal_of_unequal(what):
    optimizer = CautiousMuon(wrapped := DistributedDataParallel(model := Model()), **_SETTINGS)
    if what == "later gradients":
        train(wrapped, optimizer, range(3))
    if what == "momentum" and dist.get_rank() == 0:
        optimizer.load_state_dict(alone([0])[1].state_dict())
    if what == "weights" and dist.get_rank() == 0:
        model.body.blocks.get_parameter("1.attn.proj.weight").data.mul_(1.01)
    before = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="equal copies") as error:
        train(model, optimizer, [dist.get_rank() * ("gradients" in what)])
    assert_same_bits(list(model.parameters()), list(before.parameters()))
    return str(error.value)


def trains_alone(how):
    model, steps = Model(), range(6)
    wrapped = model if how in ("unwrapped", "declared") else DistributedDataParallel(model)
    optimizer = CautiousMuon(model, share_work=True if how == "declared" else None, **_SETTINGS)
    with logged() as log:
        if how == "after the other has joined":
            with wrapped.join():
                train(wrapped, optimizer, steps[:2])
                if dist.get_rank() == 0:
                    with impatient(0.1):
                        train(wrapped, optimizer, steps[2:])
        elif dist.get_rank() == 0:
            with impatient(0.1):
                train(model, optimizer, steps)
            assert_same_bits(list(model.parameters()), list(alone(steps)[0].parameters()))
    # Rank 0 alone has counted those meetings, and the next test's would not match.
    counts = [replicas._first_meetings.copy()]
    dist.broadcast_object_list(counts)
    replicas._first_meetings |= counts[0]
    return log.getvalue()


def shared_steps_with_a_late_rank():
    expected, _, whole = alone(range(3))
    optimizer = CautiousMuon(model := Model(), share_work=True, **_SETTINGS)
    counts = [train(model, optimizer, [0])]
    if dist.get_rank() == 1:
        dist.barrier()  # so it comes only once the other has ended that step
    with impatient(0.1):
        counts.append(train(model, optimizer, [1]))
    if dist.get_rank() == 0:
        dist.barrier()
    counts.append(train(model, optimizer, [2]))
    assert_same_bits(list(model.parameters()), list(expected.parameters()))
    return [count < whole for count in counts]


def steps_as_without_sharing(name):
    results = []
    for share_work in (None, False):
        model, settings = Model(), dict(_SETTINGS, share_work=share_work)
        if name == "ZeRO":
            optimizer = ZeroRedundancyOptimizer(model.parameters(), CautiousMuon, **settings)
        else:  # as with experts that differ from rank to rank
            experts = [name for name, _ in model.named_parameters() if "experts" in name]
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, experts)
            optimizer = CautiousMuon(model, **settings)
        with logged() as log:
            train(DistributedDataParallel(model), optimizer, [dist.get_rank(), 2])
        assert "does all of" not in log.getvalue()
        results.append(list(model.parameters()))
    assert_same_bits(*results)


def log_of_a_runner(folder):
    optimizer = dict(type="mmopt_plugin.CautiousMuon", **_SETTINGS)
    settings = toy.settings(folder, optim_wrapper=dict(optimizer=optimizer), launcher="pytorch")
    settings["model_wrapper_cfg"] = dict(type="MMDistributedDataParallel", device_ids=None)
    with logged() as log:
        Runner.from_cfg(Config(settings)).train()
    return log.getvalue()
