"""The CPU kernels as guests in someone else's process: threads, forks, memory and the disk cache."""

import ctypes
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
    BY_NAME,
    DTYPES,
    REFERENCE,
    Backend,
    Run,
    assert_moved_alike,
    assert_same_bits,
    every_case,
)

import mmopt_plugin
from mmopt_plugin.backends.cpu import threads as cpu_threads

CPU = Backend("cpu")
LARGE = [(1300, 260), (300_001,), (7,)]  # several tiles each, and the last tile short


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@every_case
@pytest.mark.usefixtures("fp32_products")
def test_any_number_of_threads_gives_the_same_bits(case, threads):
    runs = []
    for count in (1, 2, 5):
        threads(count)
        runs.append(Run(case, CPU, LARGE, torch.bfloat16).steps(2))
        assert torch.get_num_threads() == count
    for run in runs[1:]:
        assert_same_bits(run.params, runs[0].params)
        assert_same_bits(run.state_tensors(), runs[0].state_tensors())
    expected = Run(case, REFERENCE, LARGE, torch.bfloat16).steps(2)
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


@every_case
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_short_row_length(case, dtype):
    shapes = [(17, columns) for columns in (*range(1, 10), 15, 16, 20, 24)]
    actual, expected = (Run(case, backend, shapes, dtype).steps(2) for backend in (CPU, REFERENCE))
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
@pytest.mark.parametrize("case", [name for name in BY_NAME if "Muon" not in name])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_step_allocates_no_full_size_temporary(case, dtype):
    run = Run(BY_NAME[case], CPU, LARGE[:1], dtype).steps(1)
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


@every_case
def test_kernels_touch_nothing_beside_their_tensors(case):
    arena = torch.full((3, 9 * 41 + 64), float("nan"))
    param, grad = (row[32:-32].view(9, 41).fill_(1.0) for row in arena[:2])
    run = Run(case, CPU, params=[param])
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


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_forked_data_workers_run_after_a_step_and_can_step(threads):
    threads(2)
    Run(BY_NAME["LARS"], CPU, LARGE).steps(1)
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=_step_in_a_worker, timeout=60, multiprocessing_context="fork"
    )
    assert list(loader) == [-1.0]


def step_in_a_new_process(folder, prelude="", **environment):
    script = f"""
import sys; sys.modules.update(mmengine=None, mmcv=None, came_pytorch=None); {prelude}
import torch, mmopt_plugin
assert sys.modules.get("numba") is None
param = torch.zeros(3); param.grad = torch.ones(3)
mmopt_plugin.Lion([param], lr=0.5, backend={environment.pop("backend", "auto")!r}).step()
print(param.tolist())
"""
    environment = {**{k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"}, **environment}
    return subprocess.run(
        [sys.executable, "-c", script],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
    )


def copy_of_the_package(folder):
    package = Path(mmopt_plugin.__file__).parent
    shutil.copytree(package, folder / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    return folder


def output_of_a_step(folder, prelude="", **environment):
    result = step_in_a_new_process(folder, prelude, NUMBA_DEBUG_CACHE="1", **environment)
    assert "[-0.5, -0.5, -0.5]" in result.stdout, result.stderr
    return result.stdout + result.stderr


@pytest.fixture
def install(tmp_path):
    return copy_of_the_package(tmp_path)


@pytest.fixture(scope="module")
def stepped_once(tmp_path_factory):
    folder = copy_of_the_package(tmp_path_factory.mktemp("install"))
    assert "data loaded" not in output_of_a_step(folder)
    return folder


@pytest.fixture
def cached(stepped_once, tmp_path):
    """An install whose disk cache holds the kernel."""
    return shutil.copytree(stepped_once, tmp_path / "install")


@pytest.mark.slow
def test_the_disk_cache_is_used_until_any_kernel_source_changes(cached):
    assert "data loaded" in output_of_a_step(cached)
    with (cached / "mmopt_plugin/backends/cpu/formats.py").open("a") as source:
        source.write("# an upgrade\n")
    assert "data loaded" not in output_of_a_step(cached)


@pytest.mark.slow
def test_an_install_with_nowhere_to_write_still_steps(install):
    """A file in each cache folder's place stops root too, where permissions would not."""
    blocked = install / "mmopt_plugin/backends/cpu/__pycache__"
    blocked.touch()
    assert "NUMBA_CACHE_DIR" in output_of_a_step(install, HOME=str(blocked), XDG_CACHE_HOME=str(blocked))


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "suffix"), [(_truncate, "nbi"), (_truncate, "nbc"), (_zero_the_middle, "nbc")]
)
def test_a_damaged_disk_cache_only_costs_a_compilation(damage, suffix, cached):
    damage(*cached.rglob(f"*.{suffix}"))
    assert "is damaged" in output_of_a_step(cached)
    assert "data loaded" in output_of_a_step(cached)


@pytest.mark.slow
def test_so_does_one_that_cannot_be_read(cached):
    _make_unreadable(*cached.rglob("*.nbc"))
    assert "cannot be read" in output_of_a_step(cached)


@pytest.mark.slow
def test_so_does_a_full_disk(install):
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    assert "cannot be saved" in output_of_a_step(install, full_disk)


def test_without_numba_auto_warns(install):
    assert "Numba cannot be imported" in output_of_a_step(install, "sys.modules['numba'] = None")


def test_without_numba_a_named_back_end_fails(install):
    named = step_in_a_new_process(install, "sys.modules['numba'] = None", backend="cpu")
    assert named.returncode and "backend='cpu' cannot run: Numba cannot be imported" in named.stderr
