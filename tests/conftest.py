import dataclasses
import gc
import importlib.util
import os
from pathlib import Path

import pytest
import torch

if importlib.util.find_spec("mmengine"):
    from support.mmengine_globals import isolated_globals  # noqa: F401 (an autouse fixture)

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` must run where only torch, Triton, NumPy and pytest are installed."""
    if config.option.markexpr == "gpu" and collection_path.parent == Path(__file__).parent:
        needs_only_torch = collection_path.name in ("optimizers", "engine", "backends", "state", "check")
        return None if needs_only_torch or importlib.util.find_spec("diffusers") else True
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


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
