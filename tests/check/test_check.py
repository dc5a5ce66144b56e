"""``python -m mmopt_plugin check`` tells the truth about working, missing and broken kernels."""

import itertools
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.optimizer_cases import BF16, FP32, FUSED, sampled

import mmopt_plugin
from mmopt_plugin.backends import choice
from mmopt_plugin.check import agreement, speed, timing
from mmopt_plugin.check.cli import main
from mmopt_plugin.engine import first_use
from mmopt_plugin.optimizers import OPTIMIZERS

LION = ["check", "--device", "cpu", "--optimizers", "Lion", "--dtypes", "fp32"]
OPTIONAL = "mmengine mmcv came_pytorch yaml json5 charset_normalizer pydantic addict tools"


def cells(text, name):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    return [row[1:] for row in rows if row[:1] == [name]]


@pytest.fixture
def small_card(monkeypatch):
    monkeypatch.setattr(speed, "shapes_for", lambda device: speed.shapes_within(0, 1))
    monkeypatch.setattr(speed, "muon_shapes", lambda device: [(64, 64), (160, 64)])


@sampled(
    "name, dtype",
    itertools.product(OPTIMIZERS, [FP32, BF16]),
    [FUSED[0], FUSED[2]],
    simulated=["Lion", "LARS"],
)
def test_every_class_agrees(name, dtype, backend):
    finding = agreement.compare(name, dtype, backend.device)
    assert finding.backend == backend.name and finding.verdict.startswith("agrees"), finding


def test_the_report_and_its_markdown(tmp_path, capsys, small_card):
    assert main([*LION, "--markdown", str(tmp_path / "report.md")]) == 0
    text = capsys.readouterr().out
    assert (tmp_path / "report.md").read_text(encoding="utf-8") == text
    assert f"torch {torch.__version__}" in text
    checked, timed = cells(text, "Lion")
    assert checked[:2] == ["fp32", "cpu"] and checked[2].startswith("agrees")
    assert (timed[0], timed[4]) == ("cpu", "4.00") and float(timed[2]) > 0 < float(timed[3])
    assert cells(text, "torch's fused AdamW") and cells(text, "came-pytorch")


@pytest.mark.slow
def test_a_broken_kernel_fails_a_copy_of_the_package_that_has_only_its_core_dependencies(tmp_path):
    package = tmp_path / "mmopt_plugin"
    shutil.copytree(Path(mmopt_plugin.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    kernel = package / "backends/cpu/elementwise.py"
    source = kernel.read_text(encoding="utf-8")
    assert "values < 0, -1.0" in source
    kernel.write_text(source.replace("values < 0, -1.0", "values < 0, -0.95"), encoding="utf-8")
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({OPTIONAL.split()}))"
    )
    result = subprocess.run(
        [sys.executable, "-m", "mmopt_plugin", *LION, "--optimizers", "Lion", "AdamW", "--seconds", "inf"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "FAILED: Lion in fp32." in result.stdout, result.stderr
    assert cells(result.stdout, "Lion")[0][2].startswith("DISAGREES")
    assert cells(result.stdout, "AdamW")[0][2].startswith("agrees")
    assert cells(result.stdout, "came-pytorch")[0][0] == "not installed"


def no_compiler(*args, **kwargs):
    raise RuntimeError("Failed to find C compiler.\nPlease | specify")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("launch", "status", "reason"),
    [(lambda *args, **kwargs: None, 1, "disagrees"), (no_compiler, 0, "install gcc")],
)
def test_a_fall_back_at_first_use_fails_only_if_the_kernel_was_wrong(
    launch, status, reason, monkeypatch, capsys
):
    if choice.import_failure("triton") or not choice.load("triton").runs_on(torch.device("cpu")):
        pytest.skip("needs Triton's interpreter")
    monkeypatch.setitem(choice.BY_DEVICE, "cpu", "triton")
    monkeypatch.setattr(first_use, "_failures", {})
    monkeypatch.setattr(choice.load("triton"), "launch", launch)
    assert main([*LION, "--no-timing"]) == status
    (row,) = cells(capsys.readouterr().out.replace(r"\|", ""), "Lion")
    assert row[1] == "reference" and reason in row[3]


def test_a_class_that_cannot_step_fails_and_the_verdict_still_comes(monkeypatch, capsys, small_card):
    monkeypatch.setattr(OPTIMIZERS["Lion"], "step", no_compiler)
    assert main(LION) == 1
    text = capsys.readouterr().out
    assert "The timing stopped early" in text and "FAILED: Lion in fp32." in text


def test_rows_past_the_time_limit_are_not_passed_off_as_checked(capsys):
    assert main([*LION, "--no-timing", "--seconds", "1e-12"]) == 0
    text = capsys.readouterr().out
    assert cells(text, "Lion")[0][2] == "not checked" and "1 rows were not checked" in text


@pytest.mark.parametrize(
    "options", [["--markdown", "no/such/folder.md"], ["--seconds", "nan"], ["--optimizers", "Loin"]]
)
def test_bad_options_are_refused_before_any_work(options, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*LION, *options])
    printed = capsys.readouterr()
    assert not printed.out and options[0] in printed.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("where", "factor", "passes"),
    [
        ((0, slice(20)), -1, True),  # a few flipped signs
        (7, 0, False),  # a row that is left out
        ((..., -1), 0, False),
        (..., 1.02, False),
        ((3, 3), 100, False),
        ((3, 3), math.nan, False),
    ],
)
def test_flips_are_forgiven_and_faults_are_not(where, factor, passes):
    expected = torch.randn(261, 1100, generator=torch.Generator().manual_seed(0)).sign()
    moved = expected.clone()
    moved[where] *= factor
    assert (agreement.difference(moved, expected) <= agreement.TOLERANCE) == passes


def test_standing_still_proves_nothing():
    assert agreement.difference(torch.zeros(9), torch.zeros(9)) > agreement.TOLERANCE


@pytest.mark.parametrize("gigabytes", [0.1, 0.5, 2, 8, 80])
def test_the_timing_fits_the_free_memory(gigabytes, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (gigabytes * 1e9, 80e9))
    count = sum(map(math.prod, speed.shapes_for("cuda")))
    assert gigabytes * 1e9 / 10 < 32 * count < gigabytes * 1e9


def test_a_gpu_is_waited_for_on_both_sides_of_a_step(monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: events.append("wait"))
    timing.seconds(lambda: events.append("step"), "cuda")
    assert events == ["wait", "step", "wait"]


def test_muon_is_timed_with_both_iterations(capsys, small_card):
    assert main([*LION, "--optimizers", "CautiousMuon"]) == 0
    text = capsys.readouterr().out
    assert float(cells(text, "CautiousMuon")[1][0]) > 0 and float(cells(text, "with ns_steps=5")[0][0]) > 0


@pytest.mark.gpu
def test_the_report_of_a_card_has_all_that_we_need(tmp_path, monkeypatch, small_card):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(speed, "_REPEATS", 1)
    monkeypatch.setattr(speed, "_MUON_REPEATS", 1)
    options = "--optimizers CautiousCAME CautiousMuon --dtypes bf16 --seconds inf"
    assert main(["check", "--markdown", *options.split()]) == 0
    text = (tmp_path / "mmopt_check.md").read_text(encoding="utf-8")
    (_, backend, verdict, _), (timed_backend, *figures) = cells(text, "CautiousCAME")
    assert backend == timed_backend == "triton" and verdict.startswith("agrees")
    *times, state, peak, peak_in_backward = map(float, figures)
    assert min(times) > 0 and 1 < state < 4 and 4 + state <= peak and 2 + state <= peak_in_backward
    assert float(cells(text, "CautiousMuon")[1][1]) > 0 and cells(text, "torch's Muon")[0][1] == "1.00"
