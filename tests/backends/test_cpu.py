"""The CPU kernels in someone else's process: threads, forks, memory and the disk cache."""

import ctypes
import importlib
import itertools
import os
import shutil
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import pytest
import torch
from support.optimizer_cases import (
    BF16,
    BY_NAME,
    CASES,
    CPU,
    DTYPES,
    FP32,
    FUSED,
    REFERENCE,
    Run,
    assert_moved_alike,
    assert_same_bits,
    sampled,
)

import mmopt_plugin
from mmopt_plugin.backends.cpu import disk_cache
from mmopt_plugin.backends.cpu import threads as cpu_threads

ON_THE_CPU = FUSED[:1]
PACKAGE = Path(mmopt_plugin.__file__).parent
LARGE = [(1300, 260), (300_001,), (7,)]  # several tiles each, and the last tile short


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@sampled("case, dtype", itertools.product(CASES, [FP32, BF16]), ON_THE_CPU)
@pytest.mark.usefixtures("fp32_products")
def test_any_number_of_threads_gives_the_same_bits(case, dtype, backend, threads):
    runs = []
    for count in (1, 2, 5):
        threads(count)
        runs.append(Run(case, backend, LARGE, dtype).steps(2))
        assert torch.get_num_threads() == count
    for run in runs[1:]:
        assert_same_bits(run.params, runs[0].params)
        assert_same_bits(run.state_tensors(), runs[0].state_tensors())
    expected = Run(case, REFERENCE, LARGE, dtype).steps(2)
    assert_moved_alike(runs[0].params, expected.params, expected.start, 2e-2)


@pytest.mark.parametrize("use_openmp", [True, False])
def test_work_runs_on_threads_at_once_and_is_waited_for(use_openmp, threads, monkeypatch):
    if not use_openmp:
        monkeypatch.setattr(cpu_threads, "_openmp", None)
    threads(3)
    together, ended = threading.Barrier(3, timeout=60), []

    @ctypes.CFUNCTYPE(None, ctypes.c_ssize_t)
    def work(argument):
        together.wait()
        ended.append(argument)

    cpu_threads.run_on_threads(work, 7, 3)
    assert ended == [7, 7, 7]


@sampled("case, dtype", itertools.product(CASES, DTYPES), ON_THE_CPU)
def test_every_short_row_length(case, dtype, backend):
    shapes = [(17, columns) for columns in (*range(1, 10), 15, 16, 20, 24)]
    actual, expected = (Run(case, each, shapes, dtype).steps(2) for each in (backend, REFERENCE))
    tolerance = 1e-3 if dtype == torch.float32 else 2e-2
    assert_moved_alike(actual.params, expected.params, expected.start, tolerance)


def bytes_in_torch(action):
    with torch.profiler.profile(profile_memory=True) as profile:
        action()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


def peak_bytes_in_numpy_and_python(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


# Muon's products need temporaries, which its own tests bound.
@sampled(
    "name, dtype", itertools.product(sorted(BY_NAME.keys() - {"CautiousMuon"}), [FP32, BF16]), ON_THE_CPU
)
def test_a_step_allocates_no_full_size_temporary(name, dtype, backend):
    run = Run(BY_NAME[name], backend, LARGE[:1], dtype).steps(1)
    assert bytes_in_torch(run.optimizer.step) < 1000
    assert peak_bytes_in_numpy_and_python(run.optimizer.step) < run.params[0].numel() / 5


@pytest.mark.parametrize(
    ("measure", "copy_of"),
    [(bytes_in_torch, torch.clone), (peak_bytes_in_numpy_and_python, lambda grad: grad.numpy().copy())],
    ids=["torch", "numpy"],
)
def test_a_temporary_inside_a_step_would_be_seen(measure, copy_of):
    run = Run(BY_NAME["Lion"], CPU, LARGE[:1]).steps(1)
    grad = run.params[0].grad
    assert measure(lambda: run.optimizer.step(lambda: copy_of(grad).sum())) >= grad.nbytes


@sampled("case", CASES, ON_THE_CPU)
def test_kernels_touch_nothing_beside_their_tensors(case, backend):
    arena = torch.full((3, 9 * 41 + 64), float("nan"))
    param, grad = (row[32:-32].view(9, 41).fill_(1.0) for row in arena[:2])
    run = Run(case, backend, params=[param])
    param.grad = grad
    run.optimizer.step()
    assert run.optimizer.nonfinite_count == 0 and (param < 1).all()
    assert arena.isnan().sum() == arena.numel() - 2 * param.numel()


def _step_in_a_worker(_):
    torch.set_num_threads(2)
    param = torch.from_numpy(
        torch.zeros(1).numpy().repeat(1 << 20)
    )  # torch's own threads do not survive a fork
    param.grad = torch.from_numpy(param.numpy() + 1)
    optimizer = mmopt_plugin.PytorchLARS([param], lr=1.0)
    optimizer.step()
    return float(param.numpy().max())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_forked_data_workers_run_after_a_step_and_can_step(threads):
    threads(2)
    Run(BY_NAME["LARS"], CPU, LARGE).steps(1)
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=_step_in_a_worker, timeout=60, multiprocessing_context="fork"
    )
    assert list(loader) == [-1.0]


def run_in_a_new_process(script, folder):
    prelude = "import sys; sys.modules.update(mmengine=None, mmcv=None, came_pytorch=None)\n"
    environment = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    command = [sys.executable, "-c", prelude + script]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)


STEP = """
import torch, mmopt_plugin
assert sys.modules.get("numba") is None
param = torch.zeros(3); param.grad = torch.ones(3)
mmopt_plugin.Lion([param], lr=0.5).step()
print(param.tolist())
"""


@pytest.mark.slow
def test_without_numba_auto_warns_and_a_named_back_end_fails():
    script = f"sys.modules['numba'] = None{STEP}mmopt_plugin.Lion([param], backend='cpu').step()"
    result = run_in_a_new_process(script, PACKAGE.parent)
    warning, _, error = result.stderr.partition("Traceback")
    assert "[-0.5, -0.5, -0.5]" in result.stdout and "Numba cannot be imported" in warning
    assert result.returncode and "backend='cpu' cannot run: Numba cannot be imported" in error


@pytest.mark.slow
def test_the_disk_cache_is_used_until_any_kernel_source_changes(tmp_path, monkeypatch):
    def loads_the_kernel():
        result = run_in_a_new_process(STEP, tmp_path)
        assert "[-0.5, -0.5, -0.5]" in result.stdout, result.stderr
        return "data loaded" in result.stdout

    monkeypatch.setenv("NUMBA_DEBUG_CACHE", "1")
    shutil.copytree(PACKAGE, tmp_path / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    assert not loads_the_kernel()
    assert loads_the_kernel()
    with (tmp_path / "mmopt_plugin/backends/cpu/formats.py").open("a") as source:
        source.write("# an upgrade\n")
    assert not loads_the_kernel()


TINY_KERNEL = """
from mmopt_plugin.backends.cpu.pointers import fetch_and_increment

def count(address):
    fetch_and_increment(address)
"""


@pytest.fixture
def comes_from_the_cache(tmp_path, monkeypatch):
    """Compiles and runs a tiny kernel whose cache is in ``tmp_path``, and tells whether that served."""
    monkeypatch.setattr("numba.core.config.CACHE_DIR", "")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "tiny_kernel.py").write_text(TINY_KERNEL)
    function = importlib.import_module("tiny_kernel").count
    disk_cache._say_once.cache_clear()

    def compile_and_run():
        compiled, counter = disk_cache.compile_function(function), ctypes.c_int64(6)
        compiled.ctypes(ctypes.addressof(counter))
        assert counter.value == 7
        return compiled.cache_hits > 0

    yield compile_and_run
    del sys.modules["tiny_kernel"]


def test_an_install_with_nowhere_to_write_still_compiles(comes_from_the_cache, tmp_path, monkeypatch, caplog):
    """A file in each cache folder's place stops root too, where permissions would not."""
    blocked = tmp_path / "__pycache__"
    shutil.rmtree(blocked, ignore_errors=True)
    blocked.touch()
    monkeypatch.setenv("HOME", str(blocked))
    monkeypatch.setenv("XDG_CACHE_HOME", str(blocked))
    assert not comes_from_the_cache()
    assert "No folder" in caplog.text and "NUMBA_CACHE_DIR" in caplog.text


def _truncate(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def _zero_the_middle(file):
    with file.open("r+b") as opened:
        opened.seek(file.stat().st_size // 3)
        opened.write(bytes(min(4096, file.stat().st_size // 3)))


def _make_unreadable(file):
    """A folder in its place stops root too, where permissions would not."""
    file.unlink()
    file.mkdir()


@pytest.mark.parametrize(
    ("damage", "suffix"), [(_truncate, "nbi"), (_truncate, "nbc"), (_zero_the_middle, "nbc")]
)
def test_a_damaged_disk_cache_only_costs_a_compilation(
    damage, suffix, comes_from_the_cache, tmp_path, caplog
):
    comes_from_the_cache()
    damage(*tmp_path.rglob(f"*.{suffix}"))
    assert not comes_from_the_cache() and "is damaged" in caplog.text
    assert comes_from_the_cache()


def test_so_does_one_that_cannot_be_read(comes_from_the_cache, tmp_path, caplog):
    comes_from_the_cache()
    _make_unreadable(*tmp_path.rglob("*.nbc"))
    assert not comes_from_the_cache() and "cannot be read" in caplog.text


def test_so_does_a_full_disk(comes_from_the_cache, caplog):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        assert not comes_from_the_cache()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot be saved" in caplog.text
