"""Our names in the hosts' registries. The scenarios themselves are in import_orders.py."""

import pytest
from mmengine.optim import build_optim_wrapper
from mmengine.registry import OPTIMIZERS, DefaultScope
from support import import_orders, toy
from support.processes import Workers
from torch import nn

import mmopt_plugin
from mmopt_plugin.building.hosts import is_installed
from mmopt_plugin.trainer.runner.runner_settings import convert_optimizer_settings

SCENARIOS = [
    "no_host",
    "plugin_first",
    "mmengine_first",
    "importing_patches_nothing",
    "second_import",
    "scoped_name_needs_no_import",
    "users_names_stay_theirs",
    "opencv_cannot_load",
    "a_collision_reaches_the_log_that_a_runner_opens_later",
]
WITH_MMCV_1 = [
    "mmengine_alone",
    "mmcv_alone",
    "users_names_stay_theirs_in_mmcv",
    "a_collision_reaches_the_log_that_pixart_opens_later",
]
SCENARIOS += WITH_MMCV_1 * is_installed("mmcv")


@pytest.fixture(scope="module")
def fresh_interpreter():
    with Workers(method="spawn") as worker:
        yield worker


@pytest.mark.parametrize(
    "scenario", [pytest.param(name, marks=[pytest.mark.slow] * (name != "no_host")) for name in SCENARIOS]
)
def test_an_order_of_imports(scenario, fresh_interpreter):
    assert fresh_interpreter.run(import_orders.in_a_fork, scenario) == [None]


def test_another_projects_registry_keeps_its_own_names():
    assert list(toy.OPTIMIZERS.module_dict) == ["LARS"]
    expected = {"LARS": toy.LARS, "mmopt_plugin.LARS": mmopt_plugin.LARS, "Lion": mmopt_plugin.Lion}
    with DefaultScope.overwrite_default_scope(toy.SCOPE):
        for name, cls in expected.items():
            assert type(mmopt_plugin.build_optimizer(nn.Linear(2, 2), dict(type=name, lr=0.1))) is cls


@pytest.mark.parametrize(
    "build",
    [
        mmopt_plugin.build_optimizer,
        lambda model, cfg: convert_optimizer_settings(dict(optimizer=cfg)),
        lambda model, cfg: build_optim_wrapper(
            model, dict(optimizer=cfg, constructor="ParamwiseConstructor")
        ),
        lambda model, cfg: mmopt_plugin.build_optimizer(
            model, dict(cfg, constructor="DefaultOptimWrapperConstructor")
        ),
    ],
)
@pytest.mark.parametrize(("name", "lines"), [("Lion", 1), ("mmopt_plugin.Lion", 0), ("CAME", 0), ("SGD", 0)])
def test_a_taken_name_is_explained_when_a_config_asks_for_it(build, name, lines, caplog):
    with DefaultScope.overwrite_default_scope(toy.SCOPE):
        build(nn.Linear(2, 2), dict(type=name, lr=0.1))
    assert sum("'lion_pytorch_Lion'" in message for message in caplog.messages) == lines


def test_taking_one_of_our_names_later_needs_force():
    with pytest.raises(KeyError, match="already registered"):
        OPTIMIZERS.register_module(name="CAMEWrapper", module=toy.LARS)
