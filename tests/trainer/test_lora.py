"""LoRA, frozen parts, and runs that start from others. The loaders of diffusers and peft are the oracle."""

import re
import shutil

import diffusers
import numpy as np
import peft
import pytest
import torch
from PIL import Image
from support import tiny_pipelines
from support.manual import example
from support.recipes import LORA_RECIPES, PIPELINES, RECIPES, both, generate, quick, task_of
from support.training import (
    SHORT,
    assert_same_run,
    checkpoint,
    exported,
    fork,
    launch,
    reference_path,
    refusal,
    relative_distance,
    summary,
    train_to_share,
    train_unfused,
)

from mmopt_plugin.trainer.cli import main

SANA = LORA_RECIPES["sana"]
EVERYTHING = {
    "lora": dict(rank=4, alpha=12),
    "data.random_flip": True,
    "data.validation_share": 0.25,
    "ema_rate": 0.9,
    "max_steps": 6,
    "save_model_steps": 3,
    "eval_steps": 2,
}
FROZEN_KEYS = {key: dict(requires_grad=False) for key in ("blocks.0", "_embed.")}


def output_of(transformer):
    generator = torch.Generator().manual_seed(0)
    latent, text = torch.randn(1, 4, 8, 8, generator=generator), torch.randn(1, 3, 32, generator=generator)
    with torch.no_grad():
        return transformer.eval()(latent, encoder_hidden_states=text, timestep=torch.tensor([500])).sample


def loaded_as_documented(kind, pipeline, work_dir):
    code = example("sana-lora" if kind == "sana" else "pixart-lora")
    (line,) = [line for line in code.splitlines() if "run/lora" in line]
    names = dict(pipeline=PIPELINES[kind].from_pretrained(pipeline), PeftModel=peft.PeftModel)
    exec(line.replace("run/lora", (work_dir / "lora").as_posix()), names)
    return names["pipeline"]


@both
def test_the_loaded_lora_is_the_model_that_trained(kind, pipelines, photos, tmp_path):
    options = quick(pipelines[kind], photos, lora=dict(rank=4, alpha=12), validation_prompts=["a cat"])
    options |= {"optimizer.lr": 1e-2, "eval_sampling_steps": 2, "data.aspect_buckets": False}
    result = train_unfused(tmp_path, options, cfg=LORA_RECIPES[kind])

    base = PIPELINES[kind].from_pretrained(pipelines[kind])
    untuned = generate(base, "a cat")
    assert result["frozen_parameters"] == base.transformer.num_parameters()
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=4, lora_alpha=12, target_modules=targets), base.transformer
    )
    assert not base.transformer.load_state_dict(checkpoint(tmp_path, 2)["state_dict"], strict=False)[1]
    tuned = loaded_as_documented(kind, pipelines[kind], tmp_path)
    torch.testing.assert_close(
        output_of(tuned.transformer), output_of(base.transformer), rtol=1e-4, atol=1e-5
    )

    picture = generate(tuned, "a cat").astype(int)
    assert np.abs(picture - untuned).max() > 5
    assert np.abs(picture - np.asarray(Image.open(tmp_path / "samples/step_000002_0.png"))).max() <= 1
    assert not (tmp_path / "transformer").exists()


@pytest.mark.parametrize("kind", ["sana", pytest.param("pixart", marks=pytest.mark.slow)])
def test_a_lora_on_a_bf16_base_saves_only_itself_and_resumes_exactly(kind, pipelines, photos, tmp_path):
    options = quick(pipelines[kind], photos, **EVERYTHING, weight_dtype="bf16", validation_prompts=["a"])
    options |= {"lora.dropout": 0.1, "mixed_precision": "bf16" if kind == "sana" else "no"}
    whole = train_unfused(tmp_path / "whole", {**options, "eval_sampling_steps": 4}, cfg=LORA_RECIPES[kind])
    resumed = train_unfused(
        fork(tmp_path / "whole", 3, tmp_path / "resumed"), options, "--resume", cfg=LORA_RECIPES[kind]
    )
    assert resumed == whole and len(whole["buckets"]) > 1
    assert_same_run(tmp_path / "whole", tmp_path / "resumed", 6)

    last = checkpoint(tmp_path / "whole", 6)
    weights, optimizer = last["state_dict"], last["optimizer"]
    assert all("lora_" in name and weight.dtype == torch.float32 for name, weight in weights.items())
    assert weights.keys() == last["ema_state_dict"].keys() == optimizer["state"].keys()
    assert {name for group in optimizer["param_groups"] for name in group["params"]} == weights.keys()
    assert whole["parameters"] == sum(weight.numel() for weight in weights.values())
    assert whole["state_bytes"] == pytest.approx(8 * whole["parameters"], rel=0.01)


def write_stripes(root, count):
    root.mkdir()
    random = np.random.default_rng(count)
    for index in range(count):
        stripes = np.repeat(random.integers(0, 256, (4, 1, 3), dtype=np.uint8), 8, axis=0).repeat(32, axis=1)
        Image.fromarray(stripes).save(root / f"{index}.png")
    return root


@pytest.mark.slow
def test_a_lora_learns_what_its_base_does_not_know(pipelines, tmp_path):
    """The base is trained on black pictures, so that it is a working denoiser of something else."""
    (black := tmp_path / "black").mkdir()
    Image.new("RGB", (32, 32)).save(black / "0.png")
    shared = {
        "data.default_caption": "a",
        "train_batch_size": 8,
        "grad_checkpointing": False,
        "max_steps": 120,
    }
    first = quick(pipelines["sana"], black, **shared, lora=None, **{"optimizer.lr": 5e-3})
    base = train_unfused(tmp_path / "base", first, cfg=SANA)
    assert base["final_loss"] < base["first_loss"] / 3

    stripes = write_stripes(tmp_path / "stripes", 20)
    options = quick(
        tmp_path / "base", stripes, **shared, **{"data.validation_share": 0.2, "optimizer.lr": 5e-3}
    )
    losses = train_unfused(tmp_path / "lora", options, cfg=SANA)["validation_losses"]
    assert list(losses) == ["0", "100", "120"] and losses["120"] < 0.8 * losses["0"]


@pytest.fixture(scope="module")
def earlier(pipelines, tmp_path_factory):
    """A folder with a full fine-tuning, and a LoRA on top of it."""
    root = tmp_path_factory.mktemp("earlier")
    photos = tiny_pipelines.write_photos(root / "photos")
    train_to_share(root / "full", quick(pipelines["sana"], photos) | reference_path(), cfg=RECIPES["sana"])
    options = quick(root / "full", photos, **{"optimizer.lr": 1e-2, "lora.alpha": 4})
    train_to_share(root / "lora", options, cfg=SANA)
    return root


@pytest.fixture
def start_of(photos, tmp_path):
    def output_at_the_start(load_from, **options):
        return output_of(task_of("sana", load_from, photos, tmp_path, **options)[1].initial_transformer())

    return output_at_the_start


def test_a_run_starts_from_a_full_fine_tuning(earlier, start_of):
    transformer = diffusers.SanaTransformer2DModel.from_pretrained(earlier / "full/transformer")
    torch.testing.assert_close(start_of(earlier / "full"), output_of(transformer))


@pytest.mark.parametrize("lora", [None, dict(rank=16, alpha=2)], ids=["merged", "trained further"])
def test_a_run_starts_from_a_lora(lora, earlier, start_of, pipelines):
    transformer = diffusers.SanaTransformer2DModel.from_pretrained(earlier / "full/transformer")
    pipeline = diffusers.SanaPipeline.from_pretrained(pipelines["sana"], transformer=transformer)
    pipeline.load_lora_weights(earlier / "lora/lora", weight_name="pytorch_lora_weights.safetensors")
    start = start_of(earlier / "lora", lora=lora)
    torch.testing.assert_close(start, output_of(transformer), rtol=1e-4, atol=1e-5)


def test_a_run_starts_from_one_that_the_first_release_left(earlier, start_of, pipelines, tmp_path):
    full = shutil.copytree(earlier / "full", tmp_path / "full")
    (full / "base_model.json").unlink()
    torch.testing.assert_close(start_of(full), start_of(full, lora=dict(rank=2)))
    assert not torch.equal(start_of(full), start_of(pipelines["sana"]))


def test_a_lora_continues_only_in_its_own_shape(earlier, photos, tmp_path, capsys):
    lora = shutil.copytree(earlier / "lora", tmp_path / "lora")
    assert "rank (16)" in refusal(capsys, tmp_path / "run", quick(lora, photos, **{"lora.rank": 2}), cfg=SANA)
    assert "lora is" in refusal(capsys, lora, quick(earlier / "full", photos), "--resume", cfg=SANA)


def test_a_lora_goes_on_only_on_the_weights_that_it_started_on(earlier, pipelines, photos, tmp_path, capsys):
    base, lora = shutil.copytree(earlier / "full", tmp_path / "base"), tmp_path / "lora"
    train_unfused(lora, options := quick(base, photos), cfg=SANA)
    train_unfused(base, quick(pipelines["sana"], photos, max_steps=3), "--resume", cfg=RECIPES["sana"])
    for message in (
        refusal(capsys, lora, options | dict(max_steps=3), "--resume", cfg=SANA),
        refusal(capsys, lora, options, "--export", "2", "--format", "merged", cfg=SANA),
        refusal(capsys, tmp_path / "next", quick(lora, photos), cfg=SANA),
    ):
        assert f"weights of {base / 'transformer'} have changed" in message

    options |= dict(max_steps=3, load_transformer_from=earlier / "full", weight_dtype="bf16")
    assert train_unfused(lora, options, "--resume", cfg=SANA)["steps"] == 3


def test_an_unfinished_run_must_be_exported_first(earlier, photos, tmp_path, capsys):
    unfinished = fork(earlier / "full", 2, tmp_path / "unfinished")
    assert "--export" in refusal(capsys, tmp_path / "run", quick(unfinished, photos), cfg=SANA)


@pytest.mark.parametrize("lora", [dict(rank=2), pytest.param(None, marks=pytest.mark.slow)])
def test_any_checkpoint_is_exported(lora, pipelines, photos, tmp_path, capsys):
    run, options = (
        tmp_path / "run",
        quick(pipelines["sana"], photos, lora=lora, save_model_steps=1, ema_rate=0.9),
    )
    train_unfused(run, options, cfg=SANA)
    train_unfused(tmp_path / "short", {**options, "max_steps": 1}, cfg=SANA)
    last = exported(run)

    assert main(["--cfg", str(run / "sana_1600m_1024px_lora.py"), "--export", "1"]) == 0
    torch.testing.assert_close(exported(run / "exports/step_1"), exported(tmp_path / "short"), rtol=0, atol=0)
    torch.testing.assert_close(exported(run), last, rtol=0, atol=0)
    task_of("sana", run / "exports/step_1", photos, tmp_path)[1].initial_transformer()
    assert ": 1, 2." in refusal(capsys, run, options, "--export", "7", cfg=SANA)
    assert "load_from" in refusal(capsys, run, None, "--export", "1", cfg=SANA)


@both
@pytest.mark.slow
def test_a_pipeline_of_fp16_files_loads(kind, pipelines, photos, tmp_path, capsys):
    half = tmp_path / "half"
    pipeline = PIPELINES[kind].from_pretrained(pipelines[kind]).to(torch.float16)
    pipeline.save_pretrained(half, variant="fp16")
    loss = train_unfused(tmp_path / "a", quick(half, photos), cfg=RECIPES[kind])["first_loss"]
    plain = train_unfused(tmp_path / "b", quick(pipelines[kind], photos), cfg=RECIPES[kind])["first_loss"]
    assert loss != plain and loss == pytest.approx(plain, rel=0.01)

    shutil.copytree(pipelines[kind], half, dirs_exist_ok=True)
    for variant, expected in ((None, plain), ("fp16", loss)):
        options = quick(half, photos, variant=variant, **{"data.cache_dir": tmp_path / "cache"})
        assert train_unfused(tmp_path / str(variant), options, cfg=RECIPES[kind])["first_loss"] == expected
    assert "*.bf16" in refusal(capsys, tmp_path / "c", quick(half, photos, variant="bf16"), cfg=RECIPES[kind])


@pytest.mark.parametrize(
    "way",
    [
        {"freeze": "[transformer_blocks.0, *_embed]"},
        pytest.param({"optimizer.paramwise_cfg.custom_keys": FROZEN_KEYS}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("error:.*(flat buffers|matches no parameter)")
def test_frozen_parts_keep_every_bit_and_get_no_state(way, tmp_path, capsys):
    whole = tmp_path / "whole"
    result = train_unfused(whole, {**SHORT, **way})
    early, last = checkpoint(whole, 3)["state_dict"], checkpoint(whole, 6)
    frozen = {name for name in early if re.match(r"transformer_blocks\.0|patch_embed|time_embed", name)}
    assert all(torch.equal(early[name], exported(whole)[name]) for name in frozen)
    assert not torch.equal(early["proj_out.weight"], last["state_dict"]["proj_out.weight"])
    assert last["optimizer"]["state"].keys() == last["ema_state_dict"].keys() == early.keys() - frozen
    assert result["frozen_parameters"] == sum(early[name].numel() for name in frozen)

    train_unfused(fork(whole, 3, tmp_path / "resumed"), {**SHORT, **way}, "--resume")
    assert_same_run(whole, tmp_path / "resumed", 6)
    assert "freeze differs" in refusal(capsys, whole, SHORT, "--resume")
    train_unfused(
        whole, {**SHORT, **way, "max_steps": 7, "freeze": "[transformer_blocks, *_embed]"}, "--resume"
    )
    assert not any("blocks" in name for name in checkpoint(whole, 7)["optimizer"]["state"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lora_rank": 4}, ["lora_rank", "lora.rank=16"]),
        ({"lora": dict(_delete_=True, alpha=4)}, ["has no lora.rank"]),
        ({"lora.r": 4}, ["'rank'"]),
        ({"lora.rank": 0}, ["lora.rank", "at least 1"]),
        ({"lora.target_modules": "[to_q, to_kk]"}, ["lora.target_modules", "'to_k'"]),
        ({"lora.target_modules": "attn1"}, ["lora.target_modules", "linear layer"]),
        ({"freeze": "atn1"}, ["freeze", "'attn1'"]),
        ({"freeze": "*"}, ["nothing would train"]),
        ({"eval_steps": 5}, ["eval_steps", "validation_share"]),
        ({"data.validation_share": 10}, ["data.validation_share", "at least 0 and below 1"]),
        ({"data.aspect_bucket": True}, ["'aspect_buckets'"]),
    ],
)
def test_a_bad_setting_is_named(options, words, pipelines, photos, tmp_path, capsys):
    message = refusal(capsys, tmp_path / "run", quick(pipelines["sana"], photos, **options), cfg=SANA)
    assert all(word in message for word in words), message
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("use_fsdp", [False, True], ids=["ddp", "fsdp"])
def test_two_processes_train_a_lora_on_buckets_as_one(use_fsdp, pipelines, photos, tmp_path):
    one, two, options = tmp_path / "one", tmp_path / "two", quick(pipelines["sana"], photos, **EVERYTHING)
    expected = train_unfused(one, options, cfg=SANA)
    options |= dict(train_batch_size=2, use_fsdp=use_fsdp)
    watched = {**options, "validation_prompts": ["a"], "eval_sampling_steps": 4}
    result = launch(two, watched, cfg=SANA, processes=2)
    assert result.returncode == 0, result.stdout
    assert (two / "samples/step_000004_0.png").exists() and len(expected["buckets"]) > 1
    assert summary(two)["validation_losses"] == pytest.approx(expected["validation_losses"], rel=1e-4)
    torch.testing.assert_close(checkpoint(two, 6)["losses"], checkpoint(one, 6)["losses"], rtol=1e-4, atol=0)
    for key in ("state_dict", "ema_state_dict"):
        assert (
            relative_distance(checkpoint(two, 6)[key], checkpoint(one, 6)[key], checkpoint(one, 3)[key])
            < 0.02
        )

    result = launch(fork(two, 3, tmp_path / "resumed"), options, "--resume", cfg=SANA, processes=2)
    assert result.returncode == 0, result.stdout
    assert_same_run(two, tmp_path / "resumed", 6)
