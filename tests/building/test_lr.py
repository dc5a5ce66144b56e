"""``auto_scale_lr`` and ``build_lr_scheduler``."""

import io
import itertools
import logging
import math
from types import SimpleNamespace

import pytest
import torch
from mmengine import Config
from support.accelerate_ranks import lrs_with_split_batches
from support.processes import Ranks
from torch.utils.data import DataLoader

from mmopt_plugin import auto_scale_lr, build_lr_scheduler
from mmopt_plugin.errors import ConfigError


@pytest.mark.parametrize(
    ("auto_lr", "ratio"),
    [
        ({}, 4),
        (dict(rule="sqrt"), 2),
        (dict(rule="SQRT", base_batch_size="64"), 4),
        (dict(base_batch_size=2048), 0.5),
    ],
)
def test_scaling(auto_lr, ratio):
    cfg = dict(type="AdamW", lr="1e-4")
    assert auto_scale_lr(1024, cfg, **auto_lr) == ratio
    assert cfg == dict(type="AdamW", lr=1e-4 * ratio)


def test_the_log_has_digits_enough(caplog):
    with caplog.at_level(logging.INFO, "mmopt_plugin"):
        auto_scale_lr(512, dict(lr=2e-6), "sqrt")
    assert "lr 2e-06 x sqrt(512 / 256) = 2e-06 x 1.41421 = 2.82843e-06" in caplog.text


@pytest.mark.parametrize(
    ("batch", "cfg", "auto_lr", "message"),
    [
        (8, dict(lr=1), dict(rule="sqr"), "auto_lr.rule: .*Did you mean 'sqrt'"),
        (8, dict(lr=1), dict(base_batchsize=8), "Did you mean 'base_batch_size'"),
        (8, dict(lr=1), dict(base_batch_size=0), "base_batch_size must be at least 1"),
        (0, dict(lr=1), {}, "batch size.* must be at least 1"),
        (8, {}, {}, "no 'lr'"),
    ],
)
def test_scaling_mistakes_change_nothing(batch, cfg, auto_lr, message):
    before = dict(cfg)
    with pytest.raises(ConfigError, match=message):
        auto_scale_lr(batch, cfg, **auto_lr)
    assert cfg == before


def sgd():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)


def follow(scheduler, steps):
    lrs = []
    for _ in range(steps):
        lrs += scheduler.get_last_lr()
        scheduler.optimizer.step()
        scheduler.step()
    return lrs


def schedule(name, **args):
    return dict(lr_schedule=name, lr_schedule_args=args, num_epochs=2)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (schedule("constant", num_warmup_steps="4"), {0: 0, 1: 0.25, 4: 1, 119: 1}),
        (dict(lr_schedule="Constant", lr_schedule_args=None), {0: 1, 119: 1}),
        (schedule("constant", warmup_ratio=0.07), {6: 6 / 7, 7: 1}),
        (dict(schedule("constant", warmup_ratio=0.2), gradient_accumulation_steps=4), {4: 0.8, 5: 1}),
        (schedule("cosine", warmup_ratio="0.1", min_lr_ratio=0.2), {5: 0.5, 55: 0.6, 100: 0.2, 119: 0.2}),
        (schedule("cosine", num_warmup_steps=10), {5: 0.5, 10: 1, 40: 0.75, 55: 0.5, 100: 0, 119: 0}),
        (
            schedule("cosine_decay_to_constant", num_warmup_steps=6),
            {3: 0.5, 6: 1, 36: 0.625, 66: 0.25, 119: 0.25},
        ),
        (schedule("cosine_decay_to_constant", num_decay="0.2"), {0: 1, 10: 0.625, 20: 0.25}),
    ],
)
def test_schedules_at_known_points(config, expected):
    lrs = follow(build_lr_scheduler(config, sgd(), range(50), 4.0), 120)
    assert {step: lrs[step] for step in expected} == pytest.approx(expected)


def test_cosine_equals_diffusers():
    theirs = pytest.importorskip("diffusers.optimization").get_cosine_schedule_with_warmup(sgd(), 7, 100)
    ours = build_lr_scheduler(schedule("cosine", num_warmup_steps=7), sgd(), range(50), 1)
    assert follow(ours, 101) == pytest.approx(follow(theirs, 101))


@pytest.mark.parametrize(
    "wrap",
    [
        Config,
        lambda d: SimpleNamespace(**d),
        lambda d: dict(train=d),
        lambda d: SimpleNamespace(train=SimpleNamespace(**d)),
    ],
)
def test_any_kind_of_config(wrap):
    scheduler = build_lr_scheduler(wrap(schedule("cosine")), sgd(), range(1), 1)
    assert type(scheduler) is torch.optim.lr_scheduler.LambdaLR
    assert follow(scheduler, 3) == pytest.approx([1, 0.5, 0])


@pytest.mark.parametrize("wrap", [dict, lambda d: SimpleNamespace(train=SimpleNamespace(**d))])
def test_a_cosine_spans_the_updates_that_accelerate_makes(wrap):
    accelerator = pytest.importorskip("accelerate").Accelerator(gradient_accumulation_steps=4, cpu=True)
    try:
        config = wrap(dict(schedule("cosine"), gradient_accumulation_steps=4))
        loader, optimizer, lrs = DataLoader(range(10)), sgd(), []
        scheduler = build_lr_scheduler(config, optimizer, loader)
        loader, optimizer, scheduler = accelerator.prepare(loader, optimizer, scheduler)
        for _ in itertools.chain(loader, loader):
            with accelerator.accumulate():
                optimizer.step()
                scheduler.step()
                lrs += scheduler.get_last_lr() * accelerator.sync_gradients
    finally:
        accelerator.state._reset_state(reset_partial_state=True)
        accelerator.gradient_state._reset_state()
    assert lrs == pytest.approx([(1 + math.cos(math.pi * step / 6)) / 2 for step in range(1, 7)])


def test_a_cosine_ends_with_the_run_where_two_processes_split_each_batch():
    with Ranks(2) as ranks:
        assert ranks.run(lrs_with_split_batches) == [pytest.approx([0.5, 0])] * 2


def test_a_run_that_began_on_pixarts_curve_decays_from_where_it_is():
    old = build_lr_scheduler(schedule("cosine"), sgd(), range(40))
    follow(old, 10)
    config, curves = dict(schedule("cosine"), gradient_accumulation_steps=4), []
    for steps in (5, 6):  # the second resume must stay on the first one's curve
        new = build_lr_scheduler(config, sgd(), range(40))
        with pytest.warns(UserWarning, match="decays from there"):
            new.load_state_dict(old.state_dict())
        curves += follow(old := new, steps)
    reached = (1 + math.cos(math.pi * 10 / 80)) / 2
    assert curves == pytest.approx([reached * (1 + math.cos(math.pi * step / 20)) for step in range(10, 21)])


def test_a_schedule_resumes_under_weights_only():
    first, second = (build_lr_scheduler(schedule("cosine"), sgd(), range(5), 1) for _ in range(2))
    follow(first, 4)
    torch.save(first.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert follow(second, 4) == follow(first, 4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (schedule("cosin"), "lr_schedule: .*Did you mean 'cosine'"),
        (schedule("constant", num_warmup_step=3), "Did you mean 'num_warmup_steps'"),
        (dict(lr_schedule="constant", lr_schedule_arg={}), "Did you mean 'lr_schedule_args'"),
        (schedule("cosine_decay_to_constant"), "at least 1, got 0.5"),
        (schedule("cosine_decay_to_constant", num_decay=1000), "num_decay is a share"),
        (dict(lr_schedule="cosine"), "num_epochs"),
        ({}, "no lr_schedule"),
    ],
)
def test_schedule_mistakes(config, message):
    with pytest.raises(ConfigError, match=message):
        build_lr_scheduler(config, sgd(), range(5), 0.5)


def wsd_lrs(steps, saved=None, **args):
    """The lrs of a run of 20 steps, and its scheduler's state after them."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    config = dict(lr_schedule="warmup_stable_decay", lr_schedule_args=args, num_epochs=1)
    scheduler, lrs = build_lr_scheduler(config, optimizer, range(20)), []
    if saved:
        scheduler.load_state_dict(saved)
    for _ in range(steps):
        lrs += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return lrs, scheduler.state_dict()


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (dict(num_warmup_steps=2), [0, 0.5, *[1] * 17, 0.5, 0, 0]),
        (dict(num_decay_steps=4, min_lr_ratio=0.2), [*[1] * 17, 0.8, 0.6, 0.4, 0.2, 0.2]),
        (dict(decay_start="16"), [*[1] * 17, 0.75, 0.5, 0.25, 0, 0]),
        (dict(decay_start=2, num_decay_steps=2), [1, 1, 1, 0.5, 0, 0]),
        (dict(decay_start="resume"), [1] * 22),
    ],
)
def test_warm_up_stable_decay(args, expected):
    assert wsd_lrs(len(expected), **args)[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (dict(decay_start="resume"), [1, 0.8, 0.6, 0.4, 0.2, 0]),
        (dict(decay_start="resume", num_decay_steps=4), [1, 0.75, 0.5, 0.25, 0, 0]),
        (
            dict(num_decay_steps=12),
            [1, 0.8, 0.6, 0.4, 0.2, 0],
        ),  # its start has passed, and the lr must not drop
        (dict(num_decay_steps=2), [1, 1, 1, 1, 0.5, 0]),
    ],
)
def test_a_cool_down_starts_at_any_checkpoint_and_goes_on_at_later_ones(args, expected):
    _, saved = wsd_lrs(15, decay_start="resume")
    lrs = []
    for _ in range(3):
        more, saved = wsd_lrs(2, saved, **args)
        lrs += more
    assert lrs == pytest.approx(expected)


@pytest.mark.parametrize("start", ["resume", -1, 15])
def test_a_cool_down_takes_its_whole_length_from_a_lower_lr(start):
    saved = wsd_lrs(15, decay_start=0, num_decay_steps=1, min_lr_ratio=0.2)[1]
    del saved["cool_down"]  # as a cosine's checkpoint
    lrs, saved = wsd_lrs(2, saved, decay_start=start, num_decay_steps=4)
    lrs += wsd_lrs(3, saved, decay_start=start, num_decay_steps=4)[0]
    assert lrs == pytest.approx([0.2, 0.15, 0.1, 0.05, 0])
