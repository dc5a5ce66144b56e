import collections
import dataclasses
import gc
import importlib.util
import os
import random
from pathlib import Path

import pytest

# Nothing above imports torch, since the simulated devices must come before it.


def pytest_addoption(parser):
    parser.addoption("--simulated-cuda", action="store_true", help="run the gpu tests on simulated devices")
    parser.addoption("--spread", type=int, metavar="N", help="run N cases of each test of compiled kernels")


def pytest_configure(config):
    if config.option.simulated_cuda:
        importlib.import_module("support.simulated_cuda")
    elif not _has_cuda():
        os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported


def _has_cuda():
    return importlib.import_module("torch").cuda.is_available()


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` must run where only torch, Triton, NumPy and pytest are installed."""
    if config.option.markexpr == "gpu" and collection_path.parent == Path(__file__).parent:
        needs_only_torch = collection_path.name in ("optimizers", "engine", "backends", "state", "check")
        return None if needs_only_torch or importlib.util.find_spec("diffusers") else True
    return None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Each variant of a kernel takes seconds to compile, so ``--spread`` draws a fixed sample of cases.

    The tests of ``check`` stay whole, so every class is compiled, and so do those of the trainer.
    """
    if config.option.spread is None:
        return
    cases = collections.defaultdict(list)
    for item in items:
        function, _, case = item.nodeid.partition("[")
        if item.path.parent.name in ("optimizers", "engine", "backends", "state") and "reference" not in case:
            cases[function].append(item)
    left_out = set()
    for function, group in cases.items():
        random.Random(function).shuffle(group)
        left_out.update(group[config.option.spread :])
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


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
