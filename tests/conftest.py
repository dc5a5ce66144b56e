import collections
import dataclasses
import functools
import gc
import importlib.util
import os
import random
from pathlib import Path

import pytest

# Nothing above imports torch, since the simulated devices must come before it.

TESTS = Path(__file__).parent
# xdist hands out whole files, in order. Those that take long go first, so that no worker ends alone.
LONGEST_FIRST = [
    "state/test_sharding.py",
    "tools",
    "trainer",
    "optimizers/test_equations.py",
    "docs",
    "openmmlab",
]
# Nothing in these depends on the version of torch or of a host, or else they need the newest.
NOT_IN_LEGACY = ["trainer", "tools", "backends", "check", "state/test_sharding.py", "test_simulation.py"]
# These have tests that run in no other environment, so the legacy run keeps their slow ones too.
NEED_MMCV_1 = ["building/test_mmcv.py", "docs/test_pixart_and_sana.py", "test_log.py", "test_registry.py"]


def pytest_addoption(parser):
    parser.addoption("--simulated-cuda", action="store_true", help="run the gpu tests on simulated devices")
    parser.addoption(
        "--spread", type=int, metavar="N", help="skip exhaustive cases, and run N of each test in backends/"
    )
    parser.addoption("--legacy", action="store_true", help="run what old torch and mmcv 1.x can change")


def pytest_configure(config):
    only_starts_workers = config.getoption("numprocesses", None) and not hasattr(config, "workerinput")
    if config.option.simulated_cuda:
        importlib.import_module("support.simulated_cuda")
    elif not only_starts_workers and not _has_cuda():
        os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported


def _has_cuda():
    return importlib.import_module("torch").cuda.is_available()


def _is_in(path, places):
    return any(path.is_relative_to(TESTS / place) for place in places)


def pytest_ignore_collect(collection_path, config):
    if config.option.legacy and _is_in(collection_path, NOT_IN_LEGACY):
        return True
    # `pytest -m gpu` must run where only torch, Triton, NumPy and pytest are installed.
    if config.option.markexpr == "gpu" and collection_path.parent == TESTS:
        needs_only_torch = collection_path.name in ("optimizers", "engine", "backends", "state", "check")
        return None if needs_only_torch or importlib.util.find_spec("diffusers") else True
    return None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    left_out = set()
    if config.option.spread is not None:
        left_out.update(_outside_the_sample(items, config.option.spread))
    if config.option.legacy:
        slow = [item for item in items if item.get_closest_marker("slow")]
        left_out.update(item for item in slow if not _is_in(item.path, NEED_MMCV_1))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    if hasattr(config, "workerinput"):
        order = functools.cache(lambda path: [not _is_in(path, [place]) for place in LONGEST_FIRST])
        items.sort(key=lambda item: order(item.path))


def _outside_the_sample(items, spread):
    """Each variant of a GPU kernel takes seconds to compile, so ``--spread`` keeps a fixed sample of cases.

    A test chooses its own by marking the others ``exhaustive``. In backends/, some are drawn from the rest.
    """
    cases = collections.defaultdict(list)
    for item in items:
        function, _, case = item.nodeid.partition("[")
        if item.get_closest_marker("exhaustive"):
            yield item
        elif item.path.parent.name == "backends" and "reference" not in case:
            cases[function].append(item)
    for function, group in cases.items():
        random.Random(function).shuffle(group)
        yield from group[spread:]


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings would report what is frozen as leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_cuda():
        pytest.skip("needs a CUDA device, or --simulated-cuda")


@pytest.fixture(autouse=True)
def _isolated_mmengine():
    if importlib.util.find_spec("mmengine") is None:
        yield
        return
    with importlib.import_module("support.mmengine_globals").isolation():
        yield


@pytest.fixture
def fp32_products(monkeypatch):
    """In bf16, Muon's iteration turns a last bit into percents, which would hide a fault of a kernel."""
    fp32 = importlib.import_module("torch").float32
    monkeypatch.setattr("mmopt_plugin.backends.newton_schulz.product_dtype", lambda device: fp32)


@pytest.fixture
def no_cpu_kernels(monkeypatch):
    """Sends ``backend="auto"`` to the reference, for a test of code that names no back end."""
    monkeypatch.delitem(importlib.import_module("mmopt_plugin.backends.choice").BY_DEVICE, "cpu")


@pytest.fixture
def card(request):
    """For a gpu test that counts waits or launches, or limits memory: ``support.simulated_cuda``."""
    if not request.config.option.simulated_cuda:
        pytest.skip("needs --simulated-cuda")
    card = importlib.import_module("support.simulated_cuda")
    gc.collect()
    card.reset()
    yield card
    card.reset()


@pytest.fixture(autouse=True)
def _no_faulty_kernel(request):
    """On simulated devices, any test fails for a race, or for an access out of bounds or misaligned."""
    yield
    if request.config.option.simulated_cuda:
        report = importlib.import_module("support.simulated_cuda").kernels
        is_clean, findings = report.clean, str(report)
        report.clear()
        assert is_clean, findings


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make millions of lasting objects, which the collector would walk again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def _quicker_garbage_collection():
    """The trainer collects several times in a run, and walking what is imported takes half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _quicker_triton_interpreter():
    """Most of its time goes to patching Triton's whole language again on every call of a helper, and to
    overflow checks whose results it discards.
    """
    if os.environ.get("TRITON_INTERPRET") != "1" or importlib.util.find_spec("triton") is None:
        yield
        return
    from triton.runtime import interpreter

    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once_per_launch(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)
        return None

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", patch_once_per_launch)
        patch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        builder = interpreter.interpreter_builder
        if not builder.options.debug:
            patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        yield
