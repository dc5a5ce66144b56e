"""tools/compare_optimizers.py: that it is fair to the peers, and at a tiny size that it works."""

import copy
import dataclasses
import math
import string
import subprocess
import sys

import pytest
import torch
from PIL import Image
from support.training import ROOT
from torch import nn
from transformers import BertConfig, BertForMaskedLM, BertTokenizer

from tools import compare_optimizers
from tools.comparison.entrants import ENTRANTS, Stepper
from tools.comparison.runs import Outcome, Run
from tools.comparison.tasks import BertFineTuning, DigitDiffusion
from tools.comparison.tuning import tune


@pytest.fixture(scope="module")
def tiny_bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    words += [f"##{letter}" for letter in string.ascii_lowercase]
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(folder)
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    BertForMaskedLM(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
    return str(folder)


def small_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3, groups=8))


def give_gradients(*models):
    for weights in zip(*(model.parameters() for model in models), strict=True):
        gradient = torch.randn(weights[0].shape).bfloat16()
        for weight in weights:
            weight.grad = gradient.to(weight.dtype, copy=True)


@pytest.mark.parametrize("name", ENTRANTS)
def test_every_entrant_moves_every_weight(name):
    model = small_net()
    stepper = Stepper(ENTRANTS[name], 0.01, model, outer=[model[0]])
    give_gradients(model)
    stepper.step(0.01)
    assert not any(map(torch.equal, model.parameters(), small_net().parameters()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "changes"), [("AdamW", {}), ("cautious-AdamW", dict(cautious=False))])
def test_the_peers_step_as_fp32_adamw_does(name, changes, dtype):
    entrant = dataclasses.replace(ENTRANTS[name], options=ENTRANTS[name].options | changes)
    model = small_net().to(dtype)
    expected = copy.deepcopy(model).float()
    stepper = Stepper(entrant, 1.0, model, outer=[])
    adamw = torch.optim.AdamW(expected.parameters(), lr=1e-3, weight_decay=0)
    for _ in range(30):
        give_gradients(model, expected)
        stepper.step(1e-3)
        adamw.step()
    torch.testing.assert_close(model.state_dict(), expected.to(dtype).state_dict(), rtol=0, atol=1e-5)
    assert stepper.bytes_per_parameter() == pytest.approx(8, abs=0.05)


def test_muon_takes_hidden_convolutions_as_matrices():
    model = small_net()
    muon, adamw = Stepper(ENTRANTS["Muon"], 0.01, model, outer=[model[0]]).optimizers
    assert [weight.shape for weight in muon.param_groups[0]["params"]] == [(8, 72)]
    assert len(adamw.param_groups[0]["params"]) == 5


def test_embeddings_can_have_a_group_of_their_own():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 3, bias=False))
    (optimizer,) = Stepper(ENTRANTS["CautiousCAME-plain-embeddings"], 0.01, model, outer=[]).optimizers
    groups = {group["params"][0].shape: group["cautious"] for group in optimizer.param_groups}
    assert groups == {(10, 4): False, (3, 4): True}


def test_held_out_data_is_never_trained_on(tiny_bert):
    for task in (DigitDiffusion(), BertFineTuning(tiny_bert)):
        trained = task.training_batch(5000, torch.Generator())[0].flatten(1).tolist()
        held_out = task.held_out_batch()[0].flatten(1).tolist()
        assert not set(map(tuple, trained)) & set(map(tuple, held_out))


@pytest.mark.parametrize(
    ("optimum", "found", "at_edge"),
    [(1 / 16, 1 / 8, True), (1 / 4, 1 / 4, False), (1, 1, False), (2, 2, False), (8, 4, True)],
)
def test_the_search_spends_its_tries_and_admits_a_best_at_the_edge(optimum, found, at_edge):
    class Parabola:
        def outcomes(self, stage, runs, seeds):
            return {name: [Outcome(math.log(run.lr / optimum) ** 2)] * seeds for name, run in runs.items()}

    start = Run(DigitDiffusion(), 16, ENTRANTS["AdamW"], lr=1.0)
    (tuned,) = tune(Parabola(), "", {"AdamW": start}, tries=4, seeds=3).values()
    assert (len(tuned.grid), tuned.best.lr, tuned.at_edge) == (4, found, at_edge)


@pytest.mark.slow
def test_the_comparison_runs_and_continues_from_its_finished_runs(tmp_path, tiny_bert):
    options = ["--work-dir", str(tmp_path), "--pretrained", tiny_bert, "--optimizers", "CautiousCAME"]
    options += ["--steps", "16", "--lrs", "1", "--seeds", "1", "--larger-batches"]
    command = [sys.executable, ROOT / "tools/compare_optimizers.py", *options, "--workers", "2"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=800)
    assert result.returncode == 0, result.stderr
    report = (tmp_path / "results.md").read_text(encoding="utf-8")
    assert report.count("| CautiousCAME |") == 4 + 1
    assert "| batch 64, linear scaling |" in report
    assert "diverged" not in report
    assert len([Image.open(path) for path in tmp_path.glob("*.png")]) == 3

    lost, *kept = tmp_path.glob("runs/*.json")
    times = [path.stat().st_mtime_ns for path in kept]
    lost.unlink()
    threads = torch.get_num_threads()
    try:
        compare_optimizers.main([*options, "--workers", "1"])
    finally:
        torch.set_num_threads(threads)
    assert (tmp_path / "results.md").read_text(encoding="utf-8") == report
    assert lost.exists()
    assert [path.stat().st_mtime_ns for path in kept] == times
