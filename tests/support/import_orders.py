"""What each order of imports must lead to. Every scenario runs in a fork that has imported no host yet."""

import contextlib
import importlib
import importlib.util
import io
import logging
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from support.processes import Workers

TAKEN = ("Lion", "Lion8bit", "LARS", "LARS8bit", "LARS32bit", "PytorchLARS")


def has(package):
    return importlib.util.find_spec(package) is not None


def hide(*packages):
    sys.modules.update(dict.fromkeys(packages))


def import_plugin():
    """The plugin, its log lines and its warnings."""
    with contextlib.redirect_stderr(io.StringIO()) as log, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import mmopt_plugin
    lines = [line for line in log.getvalue().splitlines() if line.startswith("mmopt_plugin:")]
    return mmopt_plugin, lines, [str(w.message) for w in caught if "mmopt_plugin" in str(w.message)]


def check_names_are_ours(plugin):
    import came_pytorch
    import lion_pytorch
    from mmengine.registry import OPTIMIZERS

    for name in plugin.optimizers.OPTIMIZERS:
        assert OPTIMIZERS.get(f"mmopt_plugin.{name}") is getattr(plugin, name)
        assert (OPTIMIZERS.get(name) is getattr(plugin, name)) == (name not in ("AdamW", "AdamW8bit"))
    assert OPTIMIZERS.get("AdamW") is torch.optim.AdamW
    assert OPTIMIZERS.get("AdamW8bitWrapper") is plugin.AdamW8bit
    assert OPTIMIZERS.get("CAMEUpstream") is came_pytorch.CAME
    assert OPTIMIZERS.get("lion_pytorch_Lion") is lion_pytorch.Lion
    if has("bitsandbytes"):
        import bitsandbytes

        for name in TAKEN:
            assert OPTIMIZERS.get(f"bnb_{name}") is getattr(bitsandbytes.optim, name)


def check_builds(plugin):
    expected = {
        "Lion": plugin.Lion,
        "mmopt_plugin.CAME": plugin.CAME,
        "SGD": torch.optim.SGD,
        "AdamW": torch.optim.AdamW,
    }
    expected.update({"mmopt_plugin.AdamW": plugin.AdamW, "AdamW8bitWrapper": plugin.AdamW8bit})
    for name, cls in expected.items():
        cfg = dict(type=name, lr="1e-4", constructor="ParamwiseConstructor")
        assert type(plugin.build_optimizer(torch.nn.Linear(2, 2), cfg)) is cls


def plugin_first():
    plugin, lines, warned = import_plugin()
    importlib.import_module("mmengine.optim")
    check_names_are_ours(plugin)
    assert not lines and not warned


def mmengine_first():
    importlib.import_module("mmengine.optim")
    plugin, lines, warned = import_plugin()
    check_names_are_ours(plugin)
    assert not lines and not warned


def importing_patches_nothing():
    from mmengine import Config, registry
    from mmengine.optim.scheduler.momentum_scheduler import MomentumSchedulerMixin

    def watched():
        classes = [dict(vars(cls)) for cls in (Config, MomentumSchedulerMixin, torch.optim.Optimizer)]
        return *classes, registry.OPTIMIZERS.build_func, logging.getLogRecordFactory()

    registry.OPTIMIZERS.register_module(name="CAMEWrapper", module=type("Theirs", (torch.optim.SGD,), {}))
    before = watched()
    import_plugin()
    assert watched() == before


def second_import():
    importlib.reload(import_plugin()[0])
    for name in [name for name in sys.modules if name.startswith("mmopt_plugin")]:
        del sys.modules[name]
    plugin, lines, warned = import_plugin()
    check_names_are_ours(plugin)
    check_builds(plugin)
    assert not lines and not warned


def scoped_name_needs_no_import():
    from mmengine.optim import build_optim_wrapper

    cfg = dict(optimizer=dict(type="mmopt_plugin.Lion"), constructor="mmopt_plugin.ParamwiseConstructor")
    optimizer = build_optim_wrapper(torch.nn.Linear(2, 2), cfg).optimizer
    assert type(optimizer) is sys.modules["mmopt_plugin"].Lion


def users_names_stay_theirs():
    from mmengine.registry import OPTIMIZERS

    class Theirs(torch.optim.SGD):
        pass

    OPTIMIZERS.register_module(name=["CAMEWrapper", "Lion"], module=Theirs)
    plugin, _, warned = import_plugin()
    for name in ("CAMEWrapper", "Lion"):
        assert OPTIMIZERS.get(name) is Theirs
        assert OPTIMIZERS.get(f"mmopt_plugin.{name}") is getattr(plugin, name)
        assert type(plugin.build_optimizer(torch.nn.Linear(2, 2), dict(type=name, lr=1))) is Theirs
        assert sum(f"'mmopt_plugin.{name}'" in message for message in warned) == 1


def no_host():
    hide("mmengine", "mmcv")
    plugin, _, warned = import_plugin()
    assert not {"numba", "triton", "diffusers", "sklearn"} & set(sys.modules)
    check_builds(plugin)
    assert all(hasattr(plugin, name) for name in plugin.__all__) and not warned
    assert set(plugin.optimizers.OPTIMIZERS) < set(plugin.__all__)


def opencv_cannot_load():
    """As on a server without a desktop, after a plain `pip install`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
        sys.path.insert(0, folder)
        plugin, _, warned = import_plugin()
        assert warned and all("pip install opencv-python-headless" in message for message in warned)
        assert type(plugin.build_optimizer(torch.nn.Linear(2, 2), dict(type="Lion"))) is plugin.Lion

        Path(folder, "runner.py").write_text("model = train_dataloader = train_cfg = optim_wrapper = dict()")
        main = importlib.import_module("mmopt_plugin.trainer.cli").main
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            assert main(["--cfg", f"{folder}/runner.py", "--work-dir", folder]) == 1
    assert printed.getvalue().startswith("error: libGL") and "opencv-python-headless" in printed.getvalue()


def mmengine_alone():
    hide("mmcv")
    plugin, _, warned = import_plugin()
    check_names_are_ours(plugin)
    check_builds(plugin)
    assert not warned


def mmcv_alone():
    hide("mmengine")
    plugin, _, warned = import_plugin()
    check_builds(plugin)
    from mmcv.runner import build_optimizer

    cfg = dict(type="CAMEWrapper", lr=1e-4, constructor="MyOptimizerConstructor")
    assert type(build_optimizer(torch.nn.Linear(2, 2), cfg)) is plugin.CAMEWrapper and not warned


def users_names_stay_theirs_in_mmcv():
    from mmcv.runner import OPTIMIZERS, build_optimizer

    @OPTIMIZERS.register_module()
    class CAMEWrapper(torch.optim.SGD):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    plugin, _, warned = import_plugin()
    for build in (build_optimizer, plugin.build_optimizer):
        for name, cls in (("CAMEWrapper", CAMEWrapper), ("mmopt_plugin.CAMEWrapper", plugin.CAMEWrapper)):
            assert type(build(torch.nn.Linear(2, 2), dict(type=name, lr=1))) is cls
    assert len(warned) == 1 and "'mmopt_plugin.CAMEWrapper'" in warned[0]


def a_collision_reaches_the_log_that_a_runner_opens_later():
    from mmengine.logging import MMLogger
    from mmengine.registry import OPTIMIZERS

    OPTIMIZERS.register_module(name="CAMEWrapper", module=type("Theirs", (torch.optim.SGD,), {}))
    check_collision_reaches(lambda path: MMLogger.get_instance("run", log_file=path))


def a_collision_reaches_the_log_that_pixart_opens_later():
    from mmcv.runner import OPTIMIZERS
    from mmcv.utils import get_logger

    OPTIMIZERS.register_module(name="CAMEWrapper", module=type("Theirs", (torch.optim.SGD,), {}))
    check_collision_reaches(lambda path: get_logger("PixArt", log_file=path))


def check_collision_reaches(open_log):
    """With warnings off."""
    terminal = io.StringIO()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stderr(terminal), contextlib.redirect_stdout(terminal):
            plugin = importlib.import_module("mmopt_plugin")
            open_log(f"{folder}/train.log")
            for _ in range(2):
                plugin.build_optimizer(torch.nn.Linear(2, 2), dict(type="CAMEWrapper", lr=1))
        written = Path(folder, "train.log").read_text()
    assert written.count("'mmopt_plugin.CAMEWrapper'") == 1, written
    assert terminal.getvalue().count("'mmopt_plugin.CAMEWrapper'") == 1, terminal.getvalue()


def import_what_the_hosts_will():
    """Once, rather than in each fork. None of these touches a registry."""
    for package in ("torch._dynamo", "torch.distributed.fsdp", "lion_pytorch", "bitsandbytes"):
        if has(package):
            importlib.import_module(package)
    if has("transformers"):
        importlib.import_module("transformers.optimization")


def in_a_fork(name):
    if name != "no_host":
        import_what_the_hosts_will()
    with Workers(method="fork") as fork:
        fork.run(globals()[name])
