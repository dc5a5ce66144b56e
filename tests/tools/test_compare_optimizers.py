"""tools/compare_optimizers.py: that it is fair to the peers, and at a tiny size that it works."""

import copy
import dataclasses
import gzip
import math
import string
import struct

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from transformers import BertConfig, BertForMaskedLM, BertTokenizer

from tools import compare_optimizers
from tools.comparison.contests import CONTESTS, hold
from tools.comparison.entrants import ENTRANTS, Stepper
from tools.comparison.pretrained import DigitClassification, MaskedWords
from tools.comparison.runs import Outcome, Run, train
from tools.comparison.tasks import DigitDiffusion
from tools.comparison.tuning import best_of, search_decay, search_length, search_lr, steps_to_reach
from tools.comparison.vit import PretrainedViT

pytestmark = pytest.mark.usefixtures("no_cpu_kernels")
TIMM_NAMES = {
    "self_attn.in_proj_": "attn.qkv.",
    "self_attn.out_proj": "attn.proj",
    "linear": "mlp.fc",
}


@pytest.fixture(scope="module")
def tiny_bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    words += [f"##{letter}" for letter in string.ascii_lowercase]
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(folder)
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    BertForMaskedLM(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
    return str(folder)


def torch_block():
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(128, 2, 512, 0.0, "gelu", 1e-6, batch_first=True, norm_first=True)


@pytest.fixture(scope="module")
def tiny_vit(tmp_path_factory):
    """torch's own block, under timm's names."""
    weights = dict(cls_token=torch.zeros(1, 1, 128), pos_embed=torch.zeros(1, 5, 128))
    for name, weight in torch_block().state_dict().items():
        for old, new in TIMM_NAMES.items():
            name = name.replace(old, new)
        weights[f"blocks.0.{name}"] = weight
    outer = {"patch_embed.proj": nn.Conv2d(3, 128, 16), "norm": nn.LayerNorm(128), "head": nn.Linear(128, 7)}
    for name, layer in outer.items():
        weights |= layer.state_dict(prefix=f"{name}.")
    folder = tmp_path_factory.mktemp("vit")
    save_file(weights, folder / "model.safetensors")
    return str(folder)


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Noise in the published format: the pictures zipped, as Debian has them, and the labels unpacked."""
    folder = tmp_path_factory.mktemp("fashion")
    for part in ("train", "t10k"):
        pixels = torch.randint(256, (30, 28, 28), dtype=torch.uint8).numpy().tobytes()
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">4i", 2051, 30, 28, 28) + pixels)
        )
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, 30) + bytes(range(10)) * 3
        )
    return folder


def small_net():
    torch.manual_seed(0)
    blocks = nn.Sequential(*(nn.Sequential(nn.Conv2d(8, 8, 3, groups=groups)) for groups in (1, 8)))
    return nn.ModuleDict(dict(stem=nn.Conv2d(3, 8, 3), blocks=blocks))


def give_gradients(*models):
    for weights in zip(*(model.parameters() for model in models), strict=True):
        gradient = torch.randn(weights[0].shape)
        for weight in weights:
            weight.grad = gradient.clone()


@pytest.mark.parametrize("name", ENTRANTS)
def test_every_entrant_moves_every_weight(name):
    model = small_net()
    stepper = Stepper(ENTRANTS[name], 0.01, model, torch.float32)
    give_gradients(model)
    stepper.step(0.01)
    assert not any(map(torch.equal, model.parameters(), small_net().parameters()))


def test_the_yardstick_steps_as_adamw_does():
    model, expected = small_net(), small_net()
    stepper = Stepper(ENTRANTS["AdamW"], 1.0, model, torch.float32)
    adamw = torch.optim.AdamW(expected.parameters(), lr=1e-3, weight_decay=0)
    for _ in range(30):
        give_gradients(model, expected)
        stepper.step(1e-3)
        adamw.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)
    assert stepper.bytes_per_parameter() == pytest.approx(8, abs=0.05)


def test_torchs_muon_takes_hidden_convolutions_as_matrices_and_fp32_changes_only_its_rounding():
    model = small_net()
    weight = model.blocks[0][0].weight
    start = weight.detach().flatten(1).clone()
    expected = nn.Parameter(start.clone())
    stepper = Stepper(ENTRANTS["torch-Muon"], 1.0, model, torch.float32)
    assert [len(optimizer.param_groups[0]["params"]) for optimizer in stepper.optimizers] == [1, 5]
    muon = torch.optim.Muon([expected], lr=0.1, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        give_gradients(model)
        expected.grad = weight.grad.flatten(1).clone()
        stepper.step(0.1)
        muon.step()
    assert 0 < (weight.flatten(1) - expected).norm() < 0.05 * (expected - start).norm()


def test_bf16_weights_lose_a_small_step():
    model = small_net().bfloat16().float()
    start = copy.deepcopy(model)
    stepper = Stepper(ENTRANTS["AdamW"], 1.0, model, torch.bfloat16)
    give_gradients(model)
    stepper.step(1e-9)
    assert all(map(torch.equal, model.parameters(), start.parameters()))


def test_the_vit_computes_as_torchs_own_block(tiny_vit):
    tokens = torch.randn(2, 5, 128)
    torch.testing.assert_close(PretrainedViT(tiny_vit).blocks(tokens), torch_block()(tokens))


def test_held_out_data_is_never_trained_on(tiny_bert, tiny_vit, pictures):
    for task in (
        DigitDiffusion(),
        dataclasses.replace(CONTESTS["sana"].task, folder=pictures),
        MaskedWords(tiny_bert),
        DigitClassification(tiny_vit),
    ):
        batches = task.training_batch(2000, torch.Generator()), task.held_out_batch()
        trained, held_out = ({row.numpy().tobytes() for row in batch[0]} for batch in batches)
        assert not trained & held_out


def test_missing_pictures_name_the_package_and_the_flag(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"dataset-fashion-mnist.*--fashion-mnist"):
        dataclasses.replace(CONTESTS["sana"].task, folder=tmp_path).held_out_batch()


@pytest.mark.parametrize(("optimum", "tried"), [(0, [0, 0.1]), (0.3, [0, 0.1, 0.3, 0.9])])
def test_the_decay_grows_for_as_long_as_that_helps(optimum, tried):
    grid = search_decay(lambda decay: abs(decay - optimum), start=0.1)
    assert (list(grid), best_of(grid)) == (tried, optimum)


def test_a_model_that_has_not_moved_has_forgotten_nothing(tiny_vit):
    task = DigitClassification(tiny_vit, lora=True)
    unmoved, moved = (train(task, 4, Run("AdamW", 3, lr)) for lr in (0.0, 0.1))
    assert abs(unmoved.unrelated_loss) < 1e-6 < moved.unrelated_loss
    # AdamW moves a weight by about the lr in a step, and the schedule's three shares add up to 2.
    assert moved.furthest_move == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("optimum", [1 / 16, 1 / 2, 1, 2, 32])
def test_the_best_lr_is_never_at_the_edge(optimum):
    grid = search_lr(lambda lr: math.log(lr / optimum) ** 2, start=1.0)
    assert min(grid) < best_of(grid) == optimum < max(grid)


def test_a_search_that_finds_no_best_lr_says_so():
    with pytest.raises(RuntimeError, match="still at the edge"):
        search_lr(lambda lr: math.inf, start=1.0)


@pytest.mark.parametrize(
    ("needed", "found", "lengths"),
    [
        (300, 300, [240, 360]),
        (200, 200, [160, 240, 360]),
        (400, 400, [360, 540]),
        (600, math.inf, [360, 540]),
    ],
)
def test_the_steps_to_a_loss_lie_between_two_runs(needed, found, lengths):
    losses = search_length(lambda steps: -math.log(steps), 360, [-math.log(needed)])
    assert list(losses) == lengths
    assert steps_to_reach(losses, -math.log(needed)) == pytest.approx(found)


@pytest.mark.parametrize("better", ["AdamW", "AdamW-beta2-0.95"])
def test_the_better_adamw_is_the_yardstick_and_the_tuning_seed_is_not_reported(better):
    class Folder:
        def __getitem__(self, run):
            return Outcome(math.log(run.lr / 1e-3) ** 2 + run.seed + (run.entrant != better))

    results = hold(CONTESTS["language"], Folder(), ["CautiousMuon"])
    assert list(results) == [better, "CautiousMuon"]
    assert [outcome.loss for outcome in results[better].outcomes] == [1, 2]


@pytest.mark.slow
def test_the_comparison_runs_and_continues_from_its_finished_runs(tmp_path, tiny_bert, pictures, monkeypatch):
    # Runs this short have no best lr to find.
    monkeypatch.setattr("tools.comparison.contests.search_lr", lambda loss_at, lr: {lr: loss_at(lr)})
    monkeypatch.setattr(
        "tools.comparison.contests.search_decay", lambda loss_at, decay: {decay: loss_at(decay)}
    )
    monkeypatch.setattr("tools.comparison.fashion._HELD_OUT", 8)
    monkeypatch.setattr("tools.comparison.fashion._SAMPLING_STEPS", 2)
    tasks = {"language": dataclasses.replace(CONTESTS["language"].task, layers=1, length=8)}
    tasks |= {"sana": dataclasses.replace(CONTESTS["sana"].task, layers=1), "bert": MaskedWords(tiny_bert)}
    for name, task in tasks.items():
        changes = dict(task=task, steps=4, batch_size=2, entrants=("CautiousCAME", "AdamW8bit"))
        monkeypatch.setitem(CONTESTS, name, dataclasses.replace(CONTESTS[name], **changes))
    report = compare_optimizers.compare(tmp_path, list(tasks), None, pictures)
    assert report.count("| CautiousCAME |") == 3 + 1
    assert "| AdamW8bit, bfloat16 |" in report
    assert "diverged" not in report
    assert "| steps to Sana-CAME's loss | operations, over Sana-CAME's |" in report
    assert {Image.open(tmp_path / f"{name}.png").format for name in ("loss_curves", "fashion_samples")} == {
        "PNG"
    }

    lost, *kept = tmp_path.glob("runs/*/*.json")
    times = [path.stat().st_mtime_ns for path in kept]
    lost.unlink()
    assert compare_optimizers.compare(tmp_path, list(tasks), None, pictures) == report
    assert (tmp_path / "results.md").read_text(encoding="utf-8") == report
    assert lost.exists()
    assert [path.stat().st_mtime_ns for path in kept] == times
