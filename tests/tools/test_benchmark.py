"""tools/benchmark.py: each subcommand runs at a small size, and what it counts is right."""

import os
import subprocess
import sys

import pytest
import torch
from support.processes import ROOT

from mmopt_plugin.check import timing
from tools import benchmark
from tools.benchmarks import host, muon, reference, speed


def table(text):
    rows = [
        [cell.strip(" `") for cell in line.split("|")[1:-1]] for line in text.splitlines() if "| " in line
    ]
    return [dict(zip(rows[0], cells, strict=True)) for cells in rows[1:]]


def in_a_new_process(*arguments):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "tools/benchmark.py", *arguments]
    return table(subprocess.check_output(command, env=environment, text=True, timeout=800))


@pytest.mark.parametrize(
    ("command", "clock", "expected"),
    [
        (
            "--optimizers Lion --models lora --blocks 1 --device cpu",
            dict(stream=1, adamw=2, fp32=6, bf16=3),
            {"time": ["1.00×", "3.00×", "3.00×"], "bf16 / fp32": ["", "0.50×", ""]},  # AdamW, ours, the peer
        ),
        (
            "channels-last --optimizers Lion",
            dict(plain=2, last=6),
            {"contiguous, ms": ["2.0"] * 2, "channels_last / contiguous": ["3.00×"] * 2},
        ),
        pytest.param(
            "muon --models lora",
            {"ours": 6, "torch's Muon": 12},
            {"over torch's Muon": ["", "", "0.50×", "1.00×"]},  # after the two peers that are not installed
            marks=pytest.mark.slow,
        ),
        (
            "scaling --optimizers Lion",
            dict(whole=6, blocks=2),
            {"time per parameter, whole model / four blocks": ["3.00×"]},
        ),
        (
            "backward --optimizers Lion --max-grad-norm 1",
            dict(plain=2, hooks=3),
            {"plain, ms": ["2.0"] * 2, "in backward / plain": ["1.50×"] * 2},
        ),
        (
            "tiny --optimizers Lion",
            dict(adamw=1, steady=2, tenth=3, half=8),
            {"/ fused AdamW in one group": ["2.00×"], "50% missing / steady": ["4.00×"]},
        ),
        (
            "reference",
            {"came-pytorch, fp32": 4, "lion-pytorch, fp32": 2, "Lion, bf16": 3},
            {"time": [f"{ratio:.2f}×" for ratio in (1, 0.25, 1, 0.5, 0.25, 1, 0.25, 1, 0.5, 3)]},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_timing_reports_the_ratios_of_its_steps(command, clock, expected, monkeypatch, capsys):
    """Each step runs once, and counts as taking the milliseconds in ``clock``, or else one."""

    def interleave(steps, rounds, device, prepare=lambda name: None):
        for name, step in steps.items():
            prepare(name)
            step()
        return {name: [clock.get(name, 1) / 1000] for name in steps}

    monkeypatch.setattr(timing, "interleave", interleave)
    for module in (speed, host, reference):
        monkeypatch.setattr(module, "shapes_of", lambda *_, **__: [(8, 4, 3, 3), (9, 40), (7,)])
    benchmark.main(command.split())
    found = table(capsys.readouterr().out)
    assert {column: [row[column] for row in found] for column in expected} == expected


def test_settings_reach_the_optimizer(capsys):
    benchmark.main(["sharding", "--optimizers", "CautiousCAME", "--ranks", "1", "--set", "optim_bits=32"])
    (row,) = table(capsys.readouterr().out)
    assert float(row["state on 1 ranks, MB"]) == pytest.approx(4 * 1604, rel=0.02)


def test_gradients_arrive_last_first_and_are_not_copied():
    params, grads, order = [torch.ones(3, requires_grad=True) for _ in range(3)], torch.eye(3).unbind(), []
    for index, param in enumerate(params):
        param.register_post_accumulate_grad_hook(lambda _, index=index: order.append(index))
    timing.backward_pass(params, grads)()
    assert order == [2, 1, 0] and [p.grad.data_ptr() for p in params] == [g.data_ptr() for g in grads]


@pytest.mark.slow
@pytest.mark.parametrize("bits", [8, 4])
def test_launches_on_all_of_sana_are_few_wide_and_shallow(bits):
    pytest.importorskip("triton")
    options = "--optimizers", "CautiousCAME", "--rounds", "1", "--set", f"optim_bits={bits}"
    plain, hooked = in_a_new_process("launches", *options)
    assert 0 < int(plain["kernel launches"]) <= 80 < int(hooked["kernel launches"]) <= 700
    for row in (plain, hooked):
        assert float(row["weights in launches of 1,000 programs or more"].rstrip("%")) >= 90
        assert 0 < int(row["of a thin tensor"]) <= 16 and int(row["deepest program, chunks"]) <= 256


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_memory_of_a_whole_step_is_near_the_sum_of_its_tensors():
    (row,) = in_a_new_process("memory", "--optimizers", "Lion", "--blocks", "3", "--no-peers")
    assert 8 <= float(row["plain step"]) < 9.5 and 6 <= float(row["in backward"]) < float(row["plain step"])


@pytest.mark.slow
def test_the_plan_is_held_against_a_measured_peak():
    options = ["--cfg-options", "model.num_layers=1", "image_size=64"]
    command = [sys.executable, ROOT / "tools/benchmark.py", "plan", "--case", "in-backward", *options]
    assert subprocess.check_output(command, text=True, timeout=800).count("times the plan") == 2


@pytest.mark.slow
def test_eight_gpus_bring_muons_44_percent_under_4(monkeypatch, capsys):
    monkeypatch.setattr(muon, "RECIPES", dict(list(muon.RECIPES.items())[:1]))
    benchmark.main(["muon-ddp"])
    (sana,) = table(capsys.readouterr().out)
    assert sana["torch's iteration"] == "44.1%" and float(sana["shared by 8"][:-1]) <= 4
