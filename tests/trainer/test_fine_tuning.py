"""Fine-tuning small pipelines of the real classes on real photographs. diffusers is the oracle."""

import inspect
import json
import os
import shutil
import warnings
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from support import tiny_pipelines
from support.recipes import PIPELINES, RECIPES, both, generate, quick, small, task_of
from support.training import (
    arguments,
    assert_same_run,
    checkpoint,
    fork,
    launch,
    reference_path,
    refusal,
    train_unfused,
)

from mmopt_plugin.trainer.cli import main
from mmopt_plugin.trainer.data.batches import Progress, UpdateBatches, validation_batch
from mmopt_plugin.trainer.models.transformers import predict


@both
@pytest.mark.slow
def test_a_recipe_fine_tunes_resumes_exactly_and_generates(kind, pipelines, photos, tmp_path):
    whole, cfg = tmp_path / "whole", RECIPES[kind]
    options = small(
        pipelines[kind], photos, max_steps=60, save_model_steps=54, validation_prompts="[a cat, $5]"
    )
    train_unfused(whole, options, cfg=cfg)
    losses = checkpoint(whole, 60)["losses"]
    assert losses[-10:].mean() < 0.75 * losses[:5].mean()
    assert Image.open(whole / "samples.png").width > 400

    train_unfused(fork(whole, 54, tmp_path / "resumed"), options, "--resume", cfg=cfg)
    assert_same_run(whole, tmp_path / "resumed", 60)

    original = PIPELINES[kind].from_pretrained(pipelines[kind])
    transformer = type(original.transformer).from_pretrained(whole / "transformer")
    tuned = PIPELINES[kind].from_pretrained(pipelines[kind], transformer=transformer)
    image = generate(tuned, "a cat")
    assert image.shape == (32, 32, 3) and image.std() > 0
    assert not np.array_equal(image, generate(original, "a cat"))


@both
def test_cached_features_are_those_that_the_pipeline_generates_with(kind, pipelines, photos, tmp_path):
    _, task = task_of(kind, pipelines[kind], photos, tmp_path)
    latent, _ = task.examples()[0]
    pipeline = PIPELINES[kind].from_pretrained(pipelines[kind])

    samples = task.decode(task.denoise(pipeline.transformer))
    assert samples.captions[0] == "an astronaut" and len(samples.images) == 4
    assert np.abs(samples.images[0].astype(int) - generate(pipeline, "an astronaut")).max() <= 1

    photo = Image.open(photos / "astronaut.JPG").resize((32, 32), Image.BICUBIC)
    with torch.no_grad():
        encoded = pipeline.vae.encode(pipeline.image_processor.preprocess(photo))
    expected = encoded.latent if kind == "sana" else encoded.latent_dist.mean
    torch.testing.assert_close(latent, expected[0] * pipeline.vae.config.scaling_factor, rtol=1e-4, atol=1e-4)


@both
def test_the_objective_is_the_schedulers(kind, pipelines, photos, tmp_path):
    config, task = task_of(kind, pipelines[kind], photos, tmp_path, train_batch_size=1000)
    examples = task.examples()
    (batch,) = UpdateBatches(examples, config, Progress())[0]
    noisy, timesteps, target = task.objective()(batch)

    if kind == "pixart":
        scheduler = diffusers.DDPMScheduler.from_pretrained(pipelines[kind] / "scheduler")
        torch.testing.assert_close(noisy, scheduler.add_noise(batch.latents, batch.noise, timesteps))
        assert torch.equal(target, batch.noise)
        assert timesteps.float().median() == pytest.approx(500, abs=50)
    else:
        # One Euler step along the target from this timestep must land on the clean latent.
        torch.testing.assert_close(noisy - timesteps.view(-1, 1, 1, 1) / 1000 * target, batch.latents)
        torch.testing.assert_close(target, batch.noise - batch.latents)
        assert timesteps.median() == pytest.approx(750, abs=25)  # a shift of 3 moves σ = 1/2 to 3/4
    dropped = [
        torch.equal(text[mask.bool()], examples.empty_text)
        for text, mask in zip(batch.text, batch.text_mask, strict=True)
    ]
    assert sum(dropped) == pytest.approx(100, abs=30)


def test_the_noise_levels_follow_the_config(pipelines, photos, tmp_path):
    levels = dict(flow_shift=6, logit_mean=-1, logit_std=0.5)
    config, task = task_of("sana", pipelines["sana"], photos, tmp_path, train_batch_size=1000, **levels)
    (batch,) = UpdateBatches(task.examples(), config, Progress())[0]
    logits = (task.objective()(batch).timesteps / 1000).logit() - np.log(6)  # a shift multiplies the odds
    assert (logits.mean().item(), logits.std().item()) == pytest.approx((-1, 0.5), abs=0.05)

    pipeline = PIPELINES["sana"].from_pretrained(pipelines["sana"])
    sample = task.decode(task.denoise(pipeline.transformer)[:1]).images[0].astype(int)
    assert np.abs(sample - generate(pipeline, "an astronaut")).max() > 1
    pipeline.scheduler.register_to_config(flow_shift=6)
    assert np.abs(sample - generate(pipeline, "an astronaut")).max() <= 1


@pytest.mark.parametrize("digits", [False, True], ids=["sana", "digits"])
@pytest.mark.slow
def test_each_key_of_the_noise_levels_reaches_the_loss(digits, pipelines, photos, tmp_path):
    options = {"max_steps": 1} if digits else quick(pipelines["sana"], photos, max_steps=1)
    cfg = "digits/sana_adamw.py" if digits else RECIPES["sana"]
    own_shift = 1 if digits else 3
    # The first two give the same levels.
    ways = [{}, dict(flow_shift=own_shift / np.e**2, logit_mean=2), dict(logit_std=3)]
    losses = [
        train_unfused(tmp_path / str(i), options | way, cfg=cfg)["first_loss"] for i, way in enumerate(ways)
    ]
    assert losses[1] == pytest.approx(losses[0], rel=1e-4) and losses[2] != pytest.approx(losses[0], rel=1e-4)


@pytest.mark.parametrize("name", ["delta", "PixArt-Alpha-DMD-XL-2-512x512"])
def test_a_distilled_model_is_refused(name, photos, tmp_path, capsys):
    pipeline = tiny_pipelines.pixart()
    if name == "delta":
        pipeline.scheduler = diffusers.LCMScheduler()
    pipeline.save_pretrained(tmp_path / name)
    message = refusal(capsys, tmp_path / "run", quick(tmp_path / name, photos), cfg=RECIPES["pixart"])
    assert "distillation" in message and not (tmp_path / "run").exists()


def test_a_shift_for_pixart_gets_a_warning(pipelines, photos, tmp_path):
    with pytest.warns(UserWarning, match="flow_shift.*do nothing"):
        task_of("pixart", pipelines["pixart"], photos, tmp_path, flow_shift=3)[1].objective()


@both
def test_the_captions_that_are_cut_are_counted(kind, pipelines, photos, tmp_path):
    """Two captions that differ in their last token become one exactly if they are cut."""
    for length in range(21, 26):
        for last in "yz":
            shutil.copy(photos / "camera.png", photos / f"x{length}{last}.png")
            (photos / f"x{length}{last}.txt").write_text("a" * (length - 1) + last)
    for _ in ("cold", "warm"):
        with pytest.warns(UserWarning, match="captions are cut") as caught:
            examples = task_of(kind, pipelines[kind], photos, tmp_path)[1].examples()
        is_cut = [torch.equal(examples[i][1], examples[i + 1][1]) for i in range(4, 14, 2)]
        assert 0 < sum(is_cut) < 5
        (message,) = [str(warning.message) for warning in caught if "are cut" in str(warning.message)]
        assert (
            message.startswith(f"{2 * sum(is_cut)} of 14 ") and f"x{21 + is_cut.index(True)}y.png" in message
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*are cut")
        task_of(kind, pipelines[kind], photos, tmp_path, model_max_length=27)[1].examples()


def test_a_held_out_picture_keeps_its_caption_and_its_noise(pipelines, photos, tmp_path):
    def held_out(**more):
        options = {"data.validation_root": photos / "pets/../pets", **more}
        examples = task_of("sana", pipelines["sana"], photos, tmp_path, **options)[1].examples()
        (index,) = examples.held_out
        return len(examples), validation_batch(examples, index, seed=0)

    count, batch = held_out()
    shutil.copy(photos / "camera.png", photos / "another.png")
    (photos / "pets/a cat.txt").unlink()
    (photos / "metadata.csv").write_text("file_name,text\npets/a cat.png,a cat looks up\n")
    later_count, later_batch = held_out(**{"data.default_caption": "a photo"})
    assert (count, later_count) == (3, 4)
    torch.testing.assert_close(later_batch, batch, rtol=0, atol=0)


def test_a_picture_copied_into_the_validation_root_is_not_trained_on(pipelines, photos, tmp_path, caplog):
    caplog.set_level("INFO", "mmopt_plugin")
    options = {"data.validation_root": shutil.copytree(photos / "pets", tmp_path / "held out")}
    examples = task_of("sana", pipelines["sana"], photos, tmp_path, **options)[1].examples()
    assert (len(examples), examples.held_out) == (3, [3])
    assert not any(torch.equal(examples[index][0], examples[3][0]) for index in range(3))
    assert not examples.split.trained & examples.split.held_out and "pets/a cat.png" in caplog.text


def test_a_warm_cache_opens_no_picture_and_drops_leftovers(pipelines, photos, tmp_path, monkeypatch):
    def first_latent():
        return task_of("pixart", pipelines["pixart"], photos, tmp_path)[1].examples()[0][0]

    Image.new("RGB", (32, 32), "red").save(picture := photos / "a.bmp")
    (photos / "a.txt").write_text("a colour")
    red, opened, read_bytes, open_image = first_latent(), [], Path.read_bytes, Image.open
    for kind in ("images", "captions"):
        Path(f"{next(tmp_path.glob(f'cache/{kind}/*/*'))}.0123abcd.partial").touch()
    monkeypatch.setattr(Path, "read_bytes", lambda path: opened.append(path) or read_bytes(path))
    monkeypatch.setattr(Image, "open", lambda path: opened.append(path) or open_image(path))
    assert torch.equal(first_latent(), red)
    assert {path.suffix for path in opened if photos in path.parents} == {".txt"}
    assert not list(tmp_path.rglob("*.partial"))

    before = picture.stat()
    Image.new("RGB", (32, 32), "blue").save(picture)
    os.utime(picture, ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and date
    blue = first_latent()
    next(tmp_path.glob("cache/images/*.json")).write_text('{"cut": ')
    assert not torch.equal(blue, red) and torch.equal(first_latent(), blue)


@both
@pytest.mark.slow
def test_grad_checkpointing_recomputes_the_same_run(kind, pipelines, photos, tmp_path):
    calls = []

    def count(module, _):
        calls.append(type(module).__name__.endswith("TransformerBlock"))

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        for on, passes in ((False, 2), (True, 4)):
            calls.clear()
            options = small(pipelines[kind], photos, grad_checkpointing=on, validation_prompts=[])
            train_unfused(tmp_path / str(on), {**options, "mixed_precision": "fp16"}, cfg=RECIPES[kind])
            assert sum(calls) == passes
    assert_same_run(tmp_path / "False", tmp_path / "True", 2)
    assert checkpoint(tmp_path / "True", 2)["losses"].isfinite().all()


def test_only_what_changed_is_encoded_again(pipelines, photos, tmp_path):
    pipeline = shutil.copytree(pipelines["pixart"], tmp_path / "pipeline")
    seen = set()

    def newly_encoded(**more):
        task_of("pixart", pipeline, photos, tmp_path, **more)[1].examples()
        files = {(path, path.stat().st_mtime_ns) for path in tmp_path.glob("cache/*/*/*")} - seen
        seen.update(files)
        return [sum(path.parts[-3] == kind for path, _ in files) for kind in ("images", "captions")]

    assert newly_encoded() == [4, 5]
    assert newly_encoded() == [0, 0]
    (photos / "camera.txt").write_text("a photographer")
    assert newly_encoded() == [0, 1]
    Image.open(photos / "camera.png").rotate(90).save(photos / "camera.png")
    assert newly_encoded() == [1, 0]
    assert newly_encoded(image_size=48) == [4, 0]
    assert newly_encoded(model_max_length=8) == [0, 5]
    vae = diffusers.AutoencoderKL.from_pretrained(pipeline / "vae")
    vae.register_to_config(scaling_factor=0.25)
    vae.save_config(pipeline / "vae")
    assert newly_encoded() == [4, 0]


def test_a_transform_pipeline_as_yaml_gives_it(pipelines, photos, tmp_path):
    steps = [dict(type="Resize", scale=[48, 16]), dict(type="Pad", size_divisor="8")]
    tasks = [
        task_of("pixart", pipelines["pixart"], photos, tmp_path / name, **{"data.pipeline": steps})[1]
        for name in "ab"
    ]
    first, second = ([task.examples()[index][0] for index in range(4)] for task in tasks)
    assert first[0].shape == (4, 4, 12)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"load_from": "/no/such/folder"}, ["load_from", "/no/such/folder"]),
        ({"load_from": "."}, ["load_from", "model_index.json"]),
        ({"model.type": "SanaTransformer2DModel", "model.sample_size": 8}, ["model.type", "PixArt"]),
        ({"data.root": "/no/such/folder"}, ["data.root"]),
        ({"data.roots": "x"}, ["data", "'root'"]),
        ({"image_size": 36}, ["image_size", "multiple of 8"]),
        ({"data.pipeline": [dict(type="CentreCrop")]}, ["data.pipeline", "'CenterCrop'"]),
        ({"data.pipeline": [dict(type="Resize", size=8)]}, ["data.pipeline", "size"]),
        ({"data.pipeline": [dict(type="Resize", scale=12)]}, ["camera.png", "multiples of 8"]),
        ({"data.pipeline": [dict(type="Normalize", mean=[0.0] * 3, std=[1.0] * 3)]}, ["uint8"]),
        ({"data.pipeline": [dict(type="Pad", size_divisor=8)]}, ["one size"]),
        ({"data.pipeline": [dict(type="RandomFlip", prob="5e-1")]}, ["random transform", "random_flip"]),
        ({"data.caption_encoding": "klingon"}, ["data.caption_encoding", "unknown"]),
        ({"data.caption_suffixes": "_VILA"}, ["data.caption_suffixes", "_VILA.json"]),
    ],
)
def test_a_bad_setting_is_named(options, words, pipelines, photos, tmp_path, capsys):
    options = {**small(pipelines["pixart"], photos), **options}
    message = refusal(capsys, tmp_path / "run", options, cfg=RECIPES["pixart"])
    assert all(word in message for word in words), message


def test_bad_files_are_named_before_training(pipelines, photos, tmp_path, capsys):
    pipeline = shutil.copytree(pipelines["sana"], tmp_path / "pipeline")
    (pipeline / "vae/diffusion_pytorch_model.safetensors").write_bytes(b"version https://git-lfs")
    message = refusal(capsys, tmp_path / "run", small(pipeline, photos), cfg=RECIPES["sana"])
    assert "load_from" in message and "cannot load the vae" in message

    (photos / "camera.png").write_bytes((photos / "camera.png").read_bytes()[:300])
    (photos / "café.txt").unlink()
    message = refusal(capsys, tmp_path / "run", small(pipeline, photos), cfg=RECIPES["sana"])
    assert "camera.png" in message and "café.webp" in message
    assert not (tmp_path / "run").exists()


def test_a_dry_run_describes_the_pipeline_rather_than_the_recipes_model(pipelines, photos, tmp_path, capsys):
    assert main(arguments(tmp_path, small(pipelines["sana"], photos), "--dry-run", cfg=RECIPES["sana"])) == 0
    weights = load_file(pipelines["sana"] / "transformer/diffusion_pytorch_model.safetensors")
    assert f"for {sum(weight.numel() for weight in weights.values()):,} parameters" in capsys.readouterr().out


def test_an_early_pixart_alpha_pipeline_by_its_hub_name(pipelines, photos, tmp_path, monkeypatch):
    """From the hub's cache, offline. Those pipelines call their transformer a Transformer2DModel."""
    repository, revision = tmp_path / "hub/models--someone--pixart", "0" * 40
    snapshot = shutil.copytree(pipelines["pixart"], repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    for path in (snapshot / "model_index.json", snapshot / "transformer/config.json"):
        text = path.read_text().replace("PixArtTransformer2DModel", "Transformer2DModel")
        path.write_text(text.replace("PixArtSigmaPipeline", "PixArtAlphaPipeline"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    train_unfused(tmp_path / "run", small("someone/pixart", photos), cfg="pixart/pixart_alpha_512px_adamw.py")
    saved = json.loads((tmp_path / "run/transformer/config.json").read_text())
    assert (saved["_class_name"], saved["num_layers"]) == ("PixArtTransformer2DModel", 1)
    assert (tmp_path / "run/samples.png").exists()


def test_pixart_alpha_at_1024px_is_told_the_image_size():
    transformer = tiny_pipelines.pixart(use_additional_conditions=True).transformer
    noisy, text, timesteps = torch.randn(2, 4, 8, 16), torch.randn(2, 3, 32), torch.tensor([10, 900])
    conditions = dict(resolution=torch.tensor([[64.0, 128.0]] * 2), aspect_ratio=torch.tensor([[0.5]] * 2))
    expected = transformer(noisy, text, timesteps, conditions).sample.chunk(2, dim=1)[0]
    torch.testing.assert_close(predict(transformer, noisy, timesteps, text, torch.ones(2, 3)), expected)


@pytest.mark.slow
def test_two_processes_share_the_encoding_and_fine_tune_with_fsdp(pipelines, photos, tmp_path):
    options, cfg = small(pipelines["sana"], photos, max_steps=4), RECIPES["sana"]
    train_unfused(tmp_path / "one", options, cfg=cfg)
    sharded = {**options, "train_batch_size": 2, "use_fsdp": True, "num_workers": 1, **reference_path(cfg)}
    result = launch(tmp_path / "two", sharded, cfg=cfg, processes=2)
    assert result.returncode == 0, result.stdout
    two, one = (checkpoint(tmp_path / name, 4)["losses"] for name in ("two", "one"))
    torch.testing.assert_close(two, one, rtol=1e-3, atol=0)
    assert (tmp_path / "two/samples.png").exists()


@pytest.mark.slow
def test_pixart_with_a_real_t5(photos, tmp_path):
    """Downloads google-t5/t5-small."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    encoder = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small")
    tiny_pipelines.pixart(tokenizer, encoder).save_pretrained(tmp_path / "pipeline")
    train_unfused(tmp_path / "run", small(tmp_path / "pipeline", photos, max_steps=60), cfg=RECIPES["pixart"])
    losses = checkpoint(tmp_path / "run", 60)["losses"]
    assert losses[-10:].mean() < 0.75 * losses[:5].mean()

    transformer = diffusers.PixArtTransformer2DModel.from_pretrained(tmp_path / "run/transformer")
    pipeline = diffusers.PixArtSigmaPipeline.from_pretrained(tmp_path / "pipeline", transformer=transformer)
    assert not np.array_equal(generate(pipeline, "a cat"), generate(pipeline, "an astronaut"))


@pytest.mark.parametrize(("kind", "side"), [("sana", "right"), ("pixart", "right"), ("pixart", "left")])
def test_captions_get_the_pipelines_features_without_their_padding(kind, side, photos, tmp_path):
    pipeline = getattr(tiny_pipelines, kind)()
    pipeline.tokenizer.padding_side = pipeline.tokenizer.init_kwargs["padding_side"] = side
    pipeline.save_pretrained(tmp_path / "pipeline")
    tokens = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding) and module.embedding_dim == tiny_pipelines.TEXT_WIDTH:
            tokens.extend(inputs[0].flatten().tolist())

    (photos / "camera.txt").write_text(too_long := "a man with a camera " * 3)
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        examples = task_of(kind, tmp_path / "pipeline", photos, tmp_path)[1].examples()
    assert tokens and pipeline.tokenizer.pad_token_id not in tokens

    options = dict(max_sequence_length=24)
    if kind == "sana":
        default = inspect.signature(pipeline.__call__).parameters["complex_human_instruction"].default
        options["complex_human_instruction"] = default
    for index, caption in [(0, "an astronaut"), (2, too_long)]:
        features, mask, empty, empty_mask = pipeline.encode_prompt(caption, **options)
        torch.testing.assert_close(examples[index][1], features[mask.bool()])
    torch.testing.assert_close(examples.empty_text, empty[empty_mask.bool()])
