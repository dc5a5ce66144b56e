"""The dry run's plan against what torch really holds, and the recipes for one card."""

import re

import pytest
import torch
from support.recipes import LORA_RECIPES, RECIPES
from support.training import ROOT, arguments, refusal

from mmopt_plugin.trainer.cli import main
from mmopt_plugin.trainer.config.config_file import read_config
from mmopt_plugin.trainer.config.settings import parse_config
from mmopt_plugin.trainer.config.shipped import find_config
from mmopt_plugin.trainer.data.batches import Batch
from mmopt_plugin.trainer.loop.update import autocast
from mmopt_plugin.trainer.memory import Footprint
from mmopt_plugin.trainer.models.objectives import DiffusionModel, FlowMatching
from mmopt_plugin.trainer.models.precision import advice_on_divergence
from mmopt_plugin.trainer.models.trainable import prepare
from mmopt_plugin.trainer.models.transformers import build_transformer
from mmopt_plugin.trainer.optimization import Optimization
from mmopt_plugin.trainer.tasks.task import Sizes
from mmopt_plugin.trainer.training_run import build_state


def config_of(name, **options):
    return parse_config(read_config(find_config(name), {"work_dir": "unused", **options}))


def peak_of(function):
    """By the allocator's own records."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        function()
    changes = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in changes]).cumsum(0).max())


@pytest.mark.parametrize(
    "name", ["digits/sana_adamw.py", pytest.param("digits/pixart_came.py", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"grad_checkpointing": True},
        {"lora": dict(rank=2)},
        {"mixed_precision": "bf16", "grad_checkpointing": True},
        {"lora": dict(rank=2), "weight_dtype": "bf16", "mixed_precision": "bf16"},
    ],
    ids=str,
)
def test_the_estimate_of_activations_is_near_the_allocators_peak(name, options):
    config = config_of(name, **options, train_batch_size=12, **{"model.num_layers": 4})
    transformer = prepare(build_transformer(config.model), config)
    build_state(transformer, Optimization(config, 1))
    latents = torch.randn(12, 1, 16, 16)
    batch = Batch(latents, latents.flip(0), torch.rand(12), torch.randn(12, 8, 16), torch.ones(12, 8))

    def forward_and_backward():
        with autocast(config):
            loss = DiffusionModel(transformer, FlowMatching())(batch)
        loss.backward()

    parts = Footprint(transformer, Sizes(16, 8), 0, config, 1).parts()
    ratio = (parts["activations"] + parts["gradients"]) / peak_of(forward_and_backward)
    assert 0.8 < ratio < 1.4
    assert parts["weights"] == sum(p.nbytes for p in transformer.parameters())
    assert parts["gradients"] == sum(p.grad.nbytes for p in transformer.parameters() if p.grad is not None)


def plan_of(capsys, tmp_path, cfg, size, options=None):
    assert main(arguments(tmp_path, options, "--dry-run", "--device-memory", size, cfg=cfg)) == 0
    return capsys.readouterr().out


def test_the_advice_makes_the_run_fit(tmp_path, capsys):
    output = plan_of(capsys, tmp_path, RECIPES["sana"], "8GB", {"ema_rate": 0.999})
    assert re.search(
        r"weights +6.42 GB\n +gradients +6.42 GB\n +optimizer state +1.64 GB\n +average +6.42", output
    )
    assert "max_steps" not in output and "The run ends at num_epochs=100." in output
    advice = output.partition("does not fit")[2].partition("At other times")[0]
    options = dict(re.findall(r"(\w+)=(\w+)", advice))
    assert options["step_in_backward"] == "True" and "lora" not in advice and "another checkpoint" in advice
    options["load_from"] = "Efficient-Large-Model/Sana_1600M_1024px_BF16_diffusers"
    output = plan_of(capsys, tmp_path, RECIPES["sana"], "8GB", options)
    assert "That fits" in output and re.findall(r"[\d.]+ GB", advice)[-1] in output


def test_muons_temporaries_are_planned_and_a_small_batch_is_remarked_on(tmp_path, capsys):
    options = {"optimizer": dict(_delete_=True, type="CautiousMuon", lr=1e-3), "step_in_backward": True}

    def plan(samples):
        return plan_of(
            capsys, tmp_path, "digits/sana_adamw.py", "8GB", {**options, "train_batch_size": samples}
        )

    output = plan(1)
    assert re.search(r"Muon's iteration +[\d.]+ [kM]B", output)
    enough = int(re.findall(r"gradient_accumulation_steps is (\d+)\. For small", output)[0])
    assert "For small batches" in plan(enough - 1) and "For small batches" not in plan(enough)
    assert "Muon" not in plan_of(capsys, tmp_path, "digits/sana_adamw.py", "8GB", {"train_batch_size": 1})


@pytest.mark.parametrize("name", LORA_RECIPES.values())
@pytest.mark.parametrize("kind", ["lora", "full"])
@pytest.mark.slow
def test_the_recipes_for_one_card(name, kind, tmp_path, capsys):
    name = name.replace("lora", kind)
    output = plan_of(capsys, tmp_path, name, "12GB")
    (total,) = re.findall(r"total +(.*)", output)
    row = next(
        line
        for line in (ROOT / "docs/fine-tuning.md").read_text("utf-8").splitlines()
        if f"| `{name}`" in line
    )
    assert "That fits" in output and f"| {total} |" in row, total
    config = config_of(name)
    assert config.lr_schedule_args["num_warmup_steps"] <= config.max_steps / 20 and config.num_epochs is None
    assert ("BF16" in config.load_from) == ("bf16" in (config.weight_dtype, config.mixed_precision))


@pytest.mark.parametrize("key", ["learning_rate", "max_grad_norm", "resume_from"])
def test_another_trainers_key_is_refused_if_it_would_change_the_run(key, tmp_path, capsys):
    base = find_config("digits/sana_adamw.py")
    (path := tmp_path / "a.yaml").write_text(f"_base_: {base}\nshared: &n 4\nmax_steps: *n\n{key}: 1\n")
    assert f"Unknown key {key!r}" in refusal(capsys, tmp_path, None, "--dry-run", cfg=path)


def test_bf16_is_not_advised_for_a_checkpoint_that_fails_in_it(tmp_path, capsys):
    assert "do not run in bf16" in advice_on_divergence(config_of(RECIPES["sana"]), is_sana=True)
    options = {"mixed_precision": "bf16", "model.num_layers": 1}
    assert "do not run in bf16" in refusal(capsys, tmp_path, options, "--dry-run", cfg=RECIPES["sana"])


@pytest.mark.parametrize(
    ("name", "text", "project"),
    [
        ("a.py", "data = dict(type='InternalDataMSSigma')\nmodel = 'PixArtMS_XL_2'\nlora_rank = 4", "PixArt"),
        ("a.yaml", "data: {data_dir: [toy]}\nmodel: {model: SanaMS_1600M_P1_D20}\ntrain: {seed: 1}", "Sana"),
    ],
)
def test_their_own_configs_are_recognised(name, text, project, tmp_path, capsys):
    (tmp_path / name).write_text(text)
    message = refusal(capsys, tmp_path, cfg=tmp_path / name)
    assert (
        f"{project}'s own train.py" in message and "mmopt_plugin" in message and "optimizer.type" in message
    )
    assert find_config(re.findall(r"--cfg (\S+)", message)[0]).exists()
